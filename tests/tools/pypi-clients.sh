#!/bin/sh
# The Python index's other clients.
set -eu
"$PYTHON" -m venv "$1"
"$1/bin/python" -m pip install --quiet --disable-pip-version-check uv==0.13.15 poetry==2.5.3
