#!/bin/sh
# pypiserver, a Python package index, and a current pip.
set -eu
"$PYTHON" -m venv "$1"
"$1/bin/python" -m pip install --quiet --disable-pip-version-check pypiserver==2.4.3 pip==26.3.1
