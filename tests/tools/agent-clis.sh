#!/bin/sh
# Claude Code, Codex and Gemini CLI, at the versions that the adapters are tested with.
set -eu
[ -e "$1/ready-1" ] && exit 0
mkdir -p "$1"
npm install --prefix "$1" --no-audit --no-fund --no-package-lock --loglevel=error \
  @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3 @google/gemini-cli@0.72.0
touch "$1/ready-1"
