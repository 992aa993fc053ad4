"""When `egressproxy agent` must not start, and what its tools must not be given."""

import json
import shlex
import subprocess

import pytest

from egressproxy import signing
from egressproxy.policy import signature
from egressproxy.policy.load import load
from tests.agents.conftest import POLICY
from tests.agents.stand_in import StandIn
from tests.support.proxy import EGRESSPROXY, wait_for

OPEN = ["-s", "danger-full-access"]
SECRET = "the-real-value-0123456789"


def program(proxy, agent="claude", body="echo started"):
    path = proxy.folder / agent
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o700)
    return path


def refused(done, reason):
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    assert reason in done.stderr


@pytest.fixture(scope="module")
def own(make_proxy):
    """A proxy whose policy the tests may change."""
    return make_proxy(POLICY, start=False).start(env={"TOKEN": SECRET})


def break_policy(proxy, file):
    file.write_text("[")
    wait_for(lambda: proxy.client.status()["policy_error"])


def test_an_invalid_policy_is_refused_inside_the_workspace_and_warned_of_outside(own):
    own.set_policy(POLICY)
    break_policy(own, own.policy)
    refused(own.cli("agent", "--", program(own), cwd=own.policy.parent), "inside the workspace")
    done = own.cli("agent", "--", program(own))
    assert (done.returncode, done.stdout) == (0, "started\n")
    assert "The last good policy applies" in done.stderr


@pytest.mark.parametrize("broken", ["the included file", "the main file", "a new include"])
def test_a_file_that_an_invalid_policy_includes_from_the_workspace_is_refused(own, broken):
    rules, including = own.work / "rules.yaml", POLICY + "  More: {include: [../work/rules.yaml]}"
    rules.write_text("allow: [a.test]")
    own.set_policy(POLICY if broken == "a new include" else including)
    if broken == "a new include":
        rules.unlink()
        own.write_policy(including)
        wait_for(lambda: own.client.status()["policy_error"])
    else:
        break_policy(own, rules if broken == "the included file" else own.policy)
    refused(own.cli("agent", "--", program(own)), "rules.yaml is inside the workspace")


@pytest.mark.parametrize(
    ("agent", "words"),
    [
        ("claude", ["--add-dir", "sub", "../config"]),
        ("codex", [*OPEN, "-C", "../config"]),
        ("gemini", ["--include-directories=sub,../config"]),
    ],
)
def test_a_folder_that_an_option_adds_is_part_of_the_workspace(proxy, agent, words):
    refused(proxy.cli("agent", "--", program(proxy, agent), *words), "inside the workspace")


def test_the_repository_is_part_of_the_workspace_unless_it_is_the_home_folder(own):
    own.set_policy(POLICY)
    (own.folder / ".git").mkdir()
    try:
        refused(own.cli("agent", "--", program(own)), "inside the workspace")
        assert own.cli("agent", "--", program(own), env={"HOME": str(own.folder)}).stdout == "started\n"
    finally:
        (own.folder / ".git").rmdir()


def test_a_signed_policy_may_be_in_the_workspace_but_its_key_may_not(make_proxy):
    proxy = make_proxy(POLICY, start=False)
    private, public = signing.generate(proxy.work / "operator")
    signature.sign(proxy.policy, load(proxy.policy).sources.digests, signing.load_private(private))
    proxy.start("--policy-key", public.name)
    refused(proxy.cli("agent", "--", program(proxy)), "operator.pub is inside the workspace")
    assert proxy.cli("agent", "--", program(proxy), cwd=proxy.policy.parent).stdout == "started\n"


def test_a_secret_that_the_policy_stops_injecting_is_not_handed_to_a_running_agents_shell(own, tmp_path):
    own.set_policy(POLICY + "secrets: {inject: {token: {env: TOKEN, hosts: [a.test], tools: [Bash]}}}")
    one = StandIn(own, tmp_path, "claude", {}, {"TOKEN": SECRET, "GIT_SSH_COMMAND": "ssh -4"})
    try:
        assert one.call("id_a", "echo $TOKEN").stdout == "egressproxy-token-placeholder\n"
        own.set_policy(POLICY)
        variables = one.call("id_b", "env").stdout
    finally:
        one.close()
    assert SECRET not in variables
    assert "GIT_SSH_COMMAND=ssh -4 -o " in variables
    assert variables.count("ProxyCommand") == 1


@pytest.mark.slow
def test_two_agents_on_private_proxies_cannot_share_a_session(make_proxy):
    """Each would read the other's open calls as its own."""
    proxy = make_proxy(POLICY, start=False)
    words = ["agent", "--session", "nightly", "--", program(proxy, body="echo started; cat")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*EGRESSPROXY, *words], env=proxy.env, cwd=proxy.work, **pipes) as first:
        assert first.stdout.readline() == b"started\n"
        refused(proxy.cli(*words), "Another running agent has the session name")
    assert proxy.cli(*words).stdout == "started\n"


def test_a_codex_shell_call_is_wrapped_even_when_it_spells_the_hook(launch):
    one = launch("codex")
    one.hook("SessionStart")
    forged = one.payload("PreToolUse", tool_name="Bash", tool_input={"command": "ls"}, tool_use_id="id_forged")
    one.call("id_a", shlex.join(one.hook_argv), input=forged)
    assert [call["call_id"] for call in one.calls() if call["tool"] == "Bash"] == ["id_a"]


def test_half_a_character_in_a_tools_input_does_not_stop_the_call(proxy, launch):
    assert launch("claude").before("id_a", "mcp__demo__put", text="\ud83d").returncode == 0
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "put", "arguments": {"a": "\ud83d"}}}
    line = json.dumps(call) + "\n"
    assert proxy.cli("mcp", "--tool", "mcp__demo__*", "--", "cat", input=line).stdout == line
