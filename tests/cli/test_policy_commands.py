"""init, check, explain, dns learn and keygen."""

import json

import pytest
import yaml

from tests.support.origin import ORIGIN_CA

POLICY = """
tools:
  Bash:
    allow: ["a.test:*", {url: "https://api.test/v1/", methods: [GET]}, {host: "git.test:22", tunnel: true}]
"""


@pytest.fixture
def user(make_proxy):
    return make_proxy(POLICY, start=False)


def test_init_writes_a_valid_policy_and_never_replaces_one_unasked(user):
    assert user.cli("init", "--offline").returncode == 2
    assert user.cli("init", "--offline", "--force").returncode == 0
    assert "a.test" in user.policy.with_name("policy.yaml.bak").read_text()
    assert user.cli("check").returncode == 0


def test_init_adopts_the_users_network_but_no_credential_and_nothing_from_the_project(user):
    user.policy.unlink()
    (user.home / ".npmrc").write_text("registry=https://me:hunter2@npm.corp.test/repo/\n")
    (user.work / ".npmrc").write_text("registry=https://project.test/\n")
    (user.work / "package.json").write_text("{}")
    env = {
        "HTTPS_PROXY": "http://me:hunter2@proxy.corp.test:3128",
        "NO_PROXY": "localhost,.corp.test",
        "PIP_INDEX_URL": "https://me:hunter2@pypi.corp.test/simple",
        "SSL_CERT_FILE": str(user.policy.with_name("origin-ca.pem")),
    }
    done = user.cli("init", "--offline", env=env)
    text = user.policy.read_text()
    written = yaml.safe_load(text)
    assert written["packages"]["mirrors"]["npm"]["url"] == "https://npm.corp.test/repo/"
    assert written["packages"]["mirrors"]["pypi"]["url"] == "https://pypi.corp.test/simple/"
    assert written["upstream_proxy"]["url"] == "http://proxy.corp.test:3128"
    assert "*.corp.test" in written["upstream_proxy"]["except"]
    assert user.policy.with_name(written["tls"]["upstream_ca"]).read_text() == ORIGIN_CA.pem
    assert "hunter2" not in text + done.stdout + done.stderr and "project.test" not in text


def test_a_policy_in_the_working_directory_is_never_read(user):
    for name in ("policy.yaml", "egressproxy.yaml", ".egressproxy.yaml"):
        (user.work / name).write_text("version: 1\n")
    del user.env["EGRESSPROXY_POLICY"]
    done = user.cli("check")
    assert done.returncode == 2 and "egressproxy init" in done.stderr and str(user.home) in done.stderr


def test_check_names_the_line_and_the_fix_and_warns(user):
    user.write_policy("tools:\n  Bash:\n    alow: [a.test]")
    done = user.cli("check")
    assert done.returncode == 2 and "policy.yaml:3" in done.stderr and "did you mean 'allow'" in done.stderr
    user.write_policy("tools: {Bash: {allow: [a.test]}}\ndeny: ['*']")
    assert "can never apply" in user.cli("check").stdout
    assert (user.cli("check").returncode, user.cli("check", "--strict").returncode) == (0, 1)


@pytest.mark.parametrize(
    ("arguments", "violation"),
    [
        (["https://api.test/v1/x"], None),
        (["tcp://git.test:22"], None),
        (["--method", "post", "https://api.test/v1/x"], "not_allowed"),
        (["https://api.test/v1/../admin"], "not_allowed"),
    ],
)
def test_explain_gives_the_verdict_with_no_network(user, dns, arguments, violation):
    dns.queries.clear()
    done = user.cli("explain", "--tool", "Bash", "--json", *arguments)
    found = json.loads(done.stdout)
    assert (done.returncode, found["violation_type"]) == (1 if violation else 0, violation)
    assert violation or found["rule"] == "policy.yaml:3"
    assert not dns.queries


def test_dns_learn_widens_a_pool_and_leaves_private_addresses_unless_asked(user, dns, tmp_path):
    pool = iter(range(1, 200))
    # Only resolved, never connected to.
    dns.records |= {"pool.test": lambda: [f"8.8.4.{next(pool)}"], "cdn.test": "e1.edge.example"}
    dns.records |= {"e1.edge.example": ["8.8.8.1"]}
    rules = f'tools: {{Bash: {{allow: [pool.test, cdn.test, inside.test]}}}}\ndns:\n  resolvers: ["{dns.address}"]'
    user.write_policy(rules)
    done = user.cli("dns", "learn", "--resolve", "-o", tmp_path / "baseline.yaml")
    learned = yaml.safe_load((tmp_path / "baseline.yaml").read_text())["baseline"]
    assert learned == {"pool.test": ["8.8.4.0/24"], "cdn.test": ["cname:edge.example"]}
    assert "inside.test" in done.stderr and "--allow-private" in done.stderr
    user.write_policy(f"{rules}\n  baseline: {tmp_path / 'baseline.yaml'}")
    again = yaml.safe_load(user.cli("dns", "learn", "--resolve", "--allow-private").stdout)["baseline"]
    assert again == learned | {"inside.test": ["127.0.0.2/32"]}


def test_a_baseline_learned_from_the_trace_admits_what_was_refused(user, dns, origin):
    rules = f'tools: {{Bash: {{allow: ["a.test:*"]}}}}\ndns:\n  resolvers: ["{dns.address}"]'
    user.write_policy(rules)
    assert user.start().request("Bash", origin.url()).json()["violation_type"] == "private_address"
    assert yaml.safe_load(user.cli("dns", "learn").stdout)["baseline"] is None
    user.cli("dns", "learn", "--allow-private", "-o", user.policy.with_name("baseline.yaml"))
    user.set_policy(f"{rules}\n  baseline: baseline.yaml")
    assert user.request("Bash", origin.url()).text == "hello"


def test_keygen_writes_a_private_key_and_never_replaces_one(user):
    assert user.cli("keygen", "team").returncode == 0
    key = (user.work / "team.key").read_bytes()
    assert (user.work / "team.key").stat().st_mode & 0o077 == 0 and (user.work / "team.pub").exists()
    assert user.cli("keygen", "team").returncode == 2
    assert (user.work / "team.key").read_bytes() == key
