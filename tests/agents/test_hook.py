"""The hook as a process. Every agent runs the tool unless it exits with 2."""

import json
import socket
import subprocess
import sys
import threading

import pytest

import egressproxy_hook
from tests.agents.harness import AGENTS
from tests.support.proxy import BIN

CALL = {
    "hook_event_name": "PreToolUse",
    "session_id": "s",
    "cwd": "/nowhere",
    "tool_name": "Bash",
    "tool_use_id": "id",
    "tool_input": {"command": "ls"},
}
MALFORMED = {
    "empty": b"",
    "cut short": json.dumps(CALL).encode()[:-9],
    "not UTF-8": b'{"a": "\xff\x00"}',
    "a list": b"[]",
    "nested without end": b"[" * 200_000,
    "unknown event": CALL | {"hook_event_name": "PreToolUse2"},
    "no command": CALL | {"tool_input": {}},
    "command is a list": CALL | {"tool_input": {"command": ["ls"]}},
    "input is text": CALL | {"tool_input": "ls"},
    "relative cwd": CALL | {"cwd": "."},
    "escape in the id": CALL | {"tool_use_id": "\x1b[2J"},
    **{f"no {key}": {name: value for name, value in CALL.items() if name != key} for key in CALL},
}


def hook(env, payload, *words, flags=()):
    data = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
    argv = [sys.executable, *flags, "-I", "-S", egressproxy_hook.__file__, *(words or ["claude"])]
    done = subprocess.run(argv, env=env, input=data, capture_output=True, timeout=120)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@pytest.fixture
def down(tmp_path):
    return {"HOME": str(tmp_path)}


@pytest.mark.parametrize("agent", AGENTS)
def test_a_call_that_passes_is_left_to_the_agents_own_rules(proxy, agent):
    assert hook(proxy.env, CALL, agent) == (0, "", "")


def test_the_installed_command_is_the_same_hook(proxy, down):
    for env, code in ((proxy.env, 0), (down, 2)):
        done = subprocess.run([BIN / "egressproxy-hook", "claude"], env=env, input=json.dumps(CALL).encode())
        assert done.returncode == code


def test_a_large_write_passes(proxy):
    write = {"tool_name": "Write", "tool_input": {"file_path": "/nowhere/a.txt", "content": "é\n" * 500_000}}
    assert hook(proxy.env, CALL | write) == (0, "", "")


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_payload_is_refused(proxy, name):
    code, output, reason = hook(proxy.env, MALFORMED[name])
    assert (code, output) == (2, "")
    assert reason.startswith("egressproxy: refused, since the hook's payload")


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("payload", [CALL, CALL | {"hook_event_name": "BeforeTool"}, b"{", b"[]"])
def test_calls_are_refused_while_the_daemon_is_down(down, agent, payload):
    code, output, reason = hook(down, payload, agent)
    assert (code, output) == (2, "")
    assert f"no answer from the proxy at {down['HOME']}/" in reason


@pytest.mark.parametrize("event", ["PostToolUse", "AfterTool", "Stop"])
def test_a_finished_call_keeps_its_result_and_the_agent_can_stop_while_the_daemon_is_down(down, event):
    assert hook(down, CALL | {"hook_event_name": event})[0] == 1


def test_a_wrapped_command_does_not_run_while_the_daemon_is_down(down, tmp_path):
    assert hook(down, b"", "codex", "--wrap", "shell", "/bin/touch", str(tmp_path / "ran"))[0] == 126
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("answer", [b"", b"0", b"0\0\0\0", b"HTTP/1.1 200 OK\r\n\r\n", b"yes\0\0\0end", None])
def test_a_daemon_that_dies_babbles_or_hangs_refuses_the_call(down, tmp_path, monkeypatch, answer):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("s")
        listener.listen()

        def serve():
            with listener.accept()[0] as link, link.makefile("rb") as request:
                request.read()
                link.sendall(answer)

        if answer is not None:
            threading.Thread(target=serve, daemon=True).start()
        patience = 0.1 if answer is None else 60
        program = f"import egressproxy_hook as hook; hook.PATIENCE = {patience}; hook.main()"
        argv = [sys.executable, "-c", program, "claude", "--socket", "s"]
        done = subprocess.run(argv, env=down, input=json.dumps(CALL), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "refused" in done.stderr


@pytest.mark.parametrize("words", [["cursor"], ["claude", "--socket"], ["claude", "--wrap"]])
def test_a_mistyped_hook_command_refuses_the_call(proxy, words):
    assert hook(proxy.env, CALL, *words)[0] == 2


def test_it_finds_a_socket_whose_path_is_too_long_for_an_address(proxy, down, tmp_path):
    (tmp_path / ("x" * 120)).symlink_to(proxy.state.root)
    assert hook(down, CALL, "claude", "--socket", str(tmp_path / ("x" * 120) / "hooks.sock")) == (0, "", "")


def test_it_imports_nothing_from_the_package_and_nothing_slow(proxy):
    code, _, log = hook(proxy.env, CALL, flags=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert code == 0
    assert "_socket" in imported
    assert not imported & {"egressproxy", "json", "socket", "re", "os", "site", "typing"}
