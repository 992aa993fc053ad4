#!/bin/sh
# The npm registry's other clients. Both yarns name their program yarn, so tests start each from its own folder.
set -eu
mkdir -p "$1"
npm install --prefix "$1" --no-audit --no-fund --no-package-lock --loglevel=error --ignore-scripts pnpm@10.34.10 yarn@1.22.22 @yarnpkg/cli-dist@4.18.1 bun@1.5.0 --force
