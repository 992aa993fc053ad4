#!/bin/bash
# Every file that two ordinary projects install, for the tests' own mirrors to serve. None of it is run here.
set -euo pipefail
cd "$1"
mkdir -p npm pypi scratch
"$PYTHON" -m pip download --quiet --disable-pip-version-check --only-binary :all: --dest pypi \
  django==6.1.4 pandas==3.1.2 pytest==9.2.0 coverage==7.18.0

cd scratch
echo '{}' > package.json
npm install --ignore-scripts --no-audit --no-fund --loglevel=error --omit-lockfile-registry-resolved \
  vite@8.4.5 typescript@7.1.2 eslint@10.17.0 sharp@0.35.6 better-sqlite3@12.11.1
npm query '*' | node -e '
  const all = JSON.parse(require("fs").readFileSync(0)).filter((node) => node.location && !node.inBundle);
  console.log([...new Set(all.map((node) => `${node.name}@${node.version}`))].join("\n"))' > wanted
xargs npm pack --silent --ignore-scripts --pack-destination ../npm < wanted > /dev/null
mv package.json package-lock.json ..
cd ..
rm -rf scratch
