#!/bin/sh
# Other people's validators for the export formats: the HAR schema, the OCSF schema and the OTLP protobufs.
set -eu
"$PYTHON" -m pip install --quiet --upgrade --target "$1/python" \
  ocsf-json-schema==1.2.0 jsonschema==4.26.0 opentelemetry-proto==1.46.2 protobuf==7.37.1
npm install --silent --no-audit --no-fund --ignore-scripts --no-package-lock --prefix "$1" har-validator@5.1.5
