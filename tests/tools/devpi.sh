#!/bin/sh
# devpi, a Python package index with a layout of its own.
set -eu
"$PYTHON" -m venv "$1"
"$1/bin/python" -m pip install --quiet --disable-pip-version-check devpi-server==6.22.0
