#!/bin/bash
# Published artifacts that the package readers and the provenance check are tested on. None is installed.
set -euo pipefail
cd "$1"
download() { "$PYTHON" -m pip download --quiet --disable-pip-version-check --no-deps --dest . "$@"; }

npm pack --silent --ignore-scripts @playwright/cli@0.1.1 sigstore@0.4.0 better-sqlite3@12.11.1 >/dev/null
download --no-binary pypi-attestations pypi-attestations==0.0.19
download --only-binary :all: setuptools==59.6.0 pytest-cov==3.0.0 coverage==7.13.0
download --only-binary :all: setuptools==80.9.0 pytest-cov==6.3.0 coloredlogs==15.0.1 rfc8785==0.1.2 \
  google-cloud-storage==2.9.0 zope.app.wsgi==5.0 opentelemetry-instrumentation==0.48b0
download --only-binary :all: --platform win_amd64 --python-version 3.12 pywin32==311 coverage==7.13.4
