#!/bin/sh
# Verdaccio, an npm registry.
set -eu
mkdir -p "$1"
npm install --prefix "$1" --no-audit --no-fund --no-package-lock --loglevel=error --ignore-scripts verdaccio@6.8.0
