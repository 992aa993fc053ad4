#!/bin/sh
# pnpm 11 and 12 and npm 12, with the newer Node that they need.
set -eu
micromamba create --quiet --yes --prefix "$1/node" --channel conda-forge --override-channels nodejs=24.16.0
npm install --prefix "$1" --no-audit --no-fund --no-package-lock --loglevel=error --ignore-scripts --force \
  pnpm11@npm:pnpm@11.29.1 pnpm12@npm:pnpm@12.30.1 npm12@npm:npm@12.2.3
