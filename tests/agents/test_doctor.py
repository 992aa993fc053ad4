"""`egressproxy doctor`, with real clients, and with clients that are set up to fail each of its checks."""

import json
import shutil

import pytest

from tests.agents.conftest import POLICY


@pytest.fixture
def programs(tmp_path):
    """The whole PATH, so that no agent of this machine is found."""
    folder = tmp_path / "bin"
    folder.mkdir()
    (folder / "env").symlink_to(shutil.which("env"))
    return folder


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o700)


def doctor(proxy, programs, *words):
    env = {"PATH": str(programs), "HOME": str(programs.parent)}
    done = proxy.cli("doctor", "--json", "--root", programs.parent, *words, env=env)
    findings = {}
    for line in map(json.loads, done.stdout.splitlines()):
        findings[line["check"]] = findings.get(line["check"], "") + f"{line['status']}: {line['detail']}\n"
    assert findings, done.stderr
    return done.returncode, findings


def test_it_proves_the_path_the_ca_and_the_identity_and_says_what_is_cooperative(proxy, programs):
    for name in ("curl", "git"):
        (programs / name).symlink_to(shutil.which(name))
    code, findings = doctor(proxy, programs)
    assert code == 0, findings
    for check in ("Python", "curl", "git", "hook"):
        assert findings[check].startswith("ok: goes through the proxy, trusts its CA")
        record = proxy.records(call_id=findings[check].split()[-1])[-1]
        assert (record["host"], record["verdict"]) == ("127.0.0.1", "block")
    assert "can ignore the proxy variables" in findings["cooperative"]


@pytest.mark.parametrize(
    ("body", "finding"),
    [
        ("exec CURL --noproxy '*' \"$@\"", "fail: ignores the proxy variables"),
        ('unset CURL_CA_BUNDLE SSL_CERT_FILE; exec CURL "$@"', "fail: uses the proxy, but does not trust its CA"),
        ('exec CURL --proxy "http://${https_proxy#*@}" "$@"', "fail: left no record under its call"),
    ],
    ids=["direct", "own roots", "no credential"],
)
def test_a_client_that_is_set_up_wrongly_fails(proxy, programs, body, finding):
    script(programs / "curl", body.replace(" CURL ", f" {shutil.which('curl')} "))
    code, findings = doctor(proxy, programs)
    assert code == 1
    assert findings["curl"].startswith(finding)


def test_an_agents_conflict_fails_only_when_that_agent_is_named(proxy, programs):
    script(programs / "claude", "")
    (programs.parent / ".claude").mkdir()
    (programs.parent / ".claude/settings.json").write_text('{"disableAllHooks": true}')
    for words, expected, status in (((), 0, "warn"), (("claude",), 1, "fail")):
        code, findings = doctor(proxy, programs, *words)
        assert code == expected
        assert findings["Claude Code"].startswith(f"{status}: {programs.parent}/.claude/settings.json sets disableAll")


def test_with_no_daemon_it_tests_a_private_proxy_and_finds_a_hook_that_is_gone(make_proxy, programs):
    script(programs / "gemini", "")
    hooks = {"BeforeTool": [{"hooks": [{"command": "/gone/egressproxy-hook gemini"}]}]}
    (programs.parent / ".gemini").mkdir()
    (programs.parent / ".gemini/settings.json").write_text(json.dumps({"hooks": hooks}))
    code, findings = doctor(make_proxy(POLICY + "mode: audit", start=False), programs)
    assert code == 1
    assert "a private one was tested" in findings["proxy"]
    assert "audit mode" in findings["policy"]
    assert findings["hook"].startswith("ok")
    assert "/gone/egressproxy-hook, which is gone" in findings["Gemini CLI"]
