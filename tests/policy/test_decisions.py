import pytest

from egressproxy.policy.decide import decide
from egressproxy.policy.names import Target
from egressproxy.policy.sections.tools import presets

RULES = """
tools:
  Bash:
    allow:
      - a.test
      - B.Test.
      - "*.git.test"
      - "*.cache.test:8443"
      - {url: "https://api.test/v1/", methods: [GET, HEAD]}
      - {url: "https://repo.test/*/*/git-upload-pack$", methods: [POST]}
      - https://org.test/org/*
      - https://lab.test/projects/org%2Frepo/
      - {host: "ssh.test:22", tunnel: true}
      - {host: "half.test:443", tunnel: true}
      - 203.0.113.7
      - "[2001:db8::1]:8080"
      - bücher.test
      - "*.paste.test:*"
  anywhere: {allow: ["*"]}
  "mcp__*": {allow: [any-mcp.test]}
  "mcp__tracker__*": {allow: [tracker.test]}
  mcp__tracker__delete: {allow: []}
  default: {allow: [default.test]}
deny: ["*.paste.test", "https://a.test/admin", "https://half.test/admin"]
"""


@pytest.mark.parametrize(
    ("tool", "method", "url", "line"),
    [
        ("Bash", "GET", "https://A.test./", 5),
        ("Bash", "PUT", "http://a.test/administer", 5),
        ("Bash", "GET", "https://b.test/", 6),
        ("Bash", "GET", "https://my_svc.deep.git.test/", 7),
        ("Bash", "GET", "https://x.cache.test:8443/", 8),
        ("Bash", "GET", "https://api.test/v1", 9),
        ("Bash", "HEAD", "https://api.test/v1/a/../b;c=d?up=../..", 9),
        ("Bash", "GET", "https://api.test/%76%31/@scope%2fname", 9),
        ("Bash", "POST", "https://repo.test/org/name.git/git-upload-pack", 10),
        ("Bash", "GET", "https://org.test/org/name/deeper", 11),
        ("Bash", "GET", "https://lab.test/projects/org%2frepo/issues", 12),
        ("Bash", "CONNECT", "tcp://ssh.test:22", 13),
        ("Bash", "GET", "https://203.0.113.7/", 15),
        ("Bash", "GET", "https://[::ffff:203.0.113.7]/", 15),
        ("Bash", "GET", "http://[2001:DB8:0::1]:8080/", 16),
        ("Bash", "GET", "https://xn--bcher-kva.test/", 17),
        ("mcp__tracker__list", "GET", "https://tracker.test/", 21),
        ("mcp__other__list", "GET", "https://any-mcp.test/", 20),
    ],
)
def test_an_allowed_request_names_its_rule(policy, tool, method, url, line):
    decision = decide(policy(RULES), tool, Target.from_url(url), method)
    assert (decision.allowed, decision.where) == (True, f"policy.yaml:{line}")


@pytest.mark.parametrize(
    ("tool", "method", "url", "violation", "reason"),
    [
        ("Bash", "GET", "https://nota.test/", "not_allowed", "nota.test is not allowed"),
        ("Bash", "GET", "https://a.test.evil.test/", "not_allowed", "is not allowed"),
        ("Bash", "GET", "https://sub.a.test/", "not_allowed", "is not allowed"),
        ("Bash", "GET", "https://a.test:9999/", "not_allowed", "port 9999"),
        ("Bash", "GET", "https://git.test/", "not_allowed", "leaves out the apex"),
        ("Bash", "GET", "https://x.cache.test/", "not_allowed", "port 443"),
        ("Bash", "POST", "https://api.test/v1/x", "not_allowed", "method POST"),
        ("Bash", "WEBSOCKET", "https://api.test/v1/x", "not_allowed", "method WEBSOCKET"),
        ("Bash", "GET", "http://api.test:443/v1/x", "not_allowed", "use https"),
        ("Bash", "GET", "https://api.test/v10", "not_allowed", "path /v10"),
        ("Bash", "GET", "https://api.test/v1/../admin", "not_allowed", "several ways"),
        ("Bash", "GET", "https://api.test/v1/%2e%2e/admin", "not_allowed", "several ways"),
        ("Bash", "GET", "https://api.test/v1/%252e%252e/admin", "not_allowed", "several ways"),
        ("Bash", "GET", "https://api.test/v1/..%2fadmin", "not_allowed", "several ways"),
        ("Bash", "GET", "https://api.test/v1/..;/admin", "not_allowed", "several ways"),
        ("Bash", "GET", "https://api.test/v1/..\\admin", "not_allowed", "several ways"),
        ("Bash", "GET", "https://api.test/v1/a%2fb/../../admin", "not_allowed", "several ways"),
        ("Bash", "GET", "https://api.test/v1//../admin", "not_allowed", "several ways"),
        ("Bash", "GET", "https://api.test/admin/../v1/x", "not_allowed", "several ways"),
        ("Bash", "POST", "https://repo.test/o/n/git-upload-pack/x", "not_allowed", "path"),
        ("Bash", "POST", "https://repo.test/o/n/git-receive-pack?/git-upload-pack", "not_allowed", "path"),
        ("Bash", "GET", "https://x.paste.test:8443/", "denied", "*.paste.test"),
        ("Bash", "GET", "http://a.test//ADMIN/x", "denied", "/admin"),
        ("Bash", "GET", "https://a.test/x/../%61dmin", "denied", "/admin"),
        ("Bash", "CONNECT", "tcp://a.test:443", "protocol_not_allowed", "tunnel"),
        ("Bash", "CONNECT", "tcp://half.test:443", "denied", "/admin"),
        ("anywhere", "GET", "https://203.0.113.7/", "not_allowed", "needs a rule that names it"),
        ("mcp__tracker__list", "GET", "https://any-mcp.test/", "not_allowed", "is not allowed"),
        ("mcp__tracker__delete", "GET", "https://tracker.test/", "not_allowed", "is not allowed"),
        ("Stranger", "GET", "https://default.test/", "not_allowed", "no entry"),
    ],
)
def test_a_refusal_says_why(policy, tool, method, url, violation, reason):
    refusal = decide(policy(RULES), tool, Target.from_url(url), method).refusal
    assert refusal.violation == violation
    assert reason in refusal.detail


@pytest.mark.parametrize(
    ("method", "path", "allowed"),
    [
        ("GET", "/org/name.git/info/refs?service=git-upload-pack", True),
        ("POST", "/org/name.git/git-upload-pack", True),
        ("POST", "/org/name.git/git-receive-pack", False),
        ("POST", "/org/name/issues", False),
    ],
)
def test_the_github_preset_clones_and_does_not_push(policy, method, path, allowed):
    rules = policy("tools: {Bash: {include: [github-read]}}")
    assert decide(rules, "Bash", Target.from_url(f"https://github.com{path}"), method).allowed is allowed


@pytest.mark.parametrize("name", presets())
def test_every_preset_loads_and_says_what_it_could_leak(policy, name):
    assert policy(f"tools: {{Bash: {{include: [{name}]}}}}").tools.find("Bash").allow.rules
    assert "Could still leak:" in presets()[name].read_text()
