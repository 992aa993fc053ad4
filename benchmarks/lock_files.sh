#!/bin/bash
# Fills the folder $1 with real lock files and minified code, for `python -m benchmarks.secrets_accuracy $1`.
# Nothing is installed or run.
set -euo pipefail
mkdir -p "$1" && cd "$1"
for package in react-scripts@5.0.1 @angular/cli@17.3.8 jest@29.7.0 gatsby@5.13.7 vite@5.4.8 webpack@5.95.0; do
  folder="npm-${package//[@\/]/_}"
  mkdir -p "$folder" && echo '{}' > "$folder/package.json"
  (cd "$folder" && npm install --package-lock-only --ignore-scripts --no-audit --loglevel=error "$package")
done
"${PYTHON:-python3}" -m pip download --quiet --no-deps --only-binary :all: --dest . jupyterlab==4.2.5
"${PYTHON:-python3}" -m zipfile -e jupyterlab-*.whl jupyterlab
