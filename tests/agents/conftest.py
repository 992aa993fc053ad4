import pytest

POLICY = """
guard: {require_trust: []}
budgets: BUDGETS
tools:
  agent: {allow: ["model.test:*"]}
  agent-hook: {allow: ["hooks.test:*"]}
  Bash: {allow: ["shell.test:*"]}
  WebFetch: {allow: ["docs.test:*", "cdn.test:*"]}
  "mcp__demo__*": {allow: ["tracker.test:*"]}
"""


@pytest.fixture(scope="module")
def proxy(make_proxy):
    return make_proxy(POLICY)
