"""`egressproxy mcp` between a client and a stdio server."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.agents.conftest import POLICY
from tests.support.proxy import EGRESSPROXY

MCP = ["mcp", "--tool", "mcp__demo__*"]
SERVER = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]


def get(number, url, **meta):
    params = {"name": "get", "arguments": {"url": url}, "_meta": meta}
    return {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}


@contextmanager
def wrapped(proxy, session, server=SERVER):
    argv = [*EGRESSPROXY, *MCP, "--session", session, "--", *server]
    with subprocess.Popen(argv, env=proxy.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(message):
            print(json.dumps(message), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        process.ask = ask
        yield process


def who(record):
    return record["tool"], record["call_id"], record["attribution"], record["verdict"]


def test_each_call_has_the_clients_id_and_the_servers_rules(proxy, origin):
    with wrapped(proxy, "ids") as server:
        answer = server.ask(get(1, origin.url("tracker.test"), **{"claudecode/toolUseId": "toolu_1"}))
        assert answer == {"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": "hello"}]}}
        assert "failed: 403" in str(server.ask(get("1", origin.url("shell.test"), callId="call_2")))
        server.ask(get(3, origin.url("tracker.test")))
    assert server.returncode == 0
    first, second, third = proxy.records(session="ids")
    assert who(first) == ("mcp__demo__*", "toolu_1", "window", "allow")
    assert who(second) == ("mcp__demo__*", "call_2", "window", "block")
    assert third["call_id"].startswith("local-")


def test_overlapping_calls_are_candidates_until_one_is_cancelled(proxy, origin):
    url = origin.url("tracker.test")
    # The server never sees the first call, so it stays open.
    deaf = ["sh", "-c", 'grep --line-buffered -v id_slow | "$@"', "sh", *SERVER]
    with wrapped(proxy, "overlap", deaf) as server:
        print(json.dumps(get(1, url, callId="id_slow")), file=server.stdin)
        server.ask(get(2, url, callId="id_b"))
        print(json.dumps({"method": "notifications/cancelled", "params": {"requestId": 1}}), file=server.stdin)
        server.ask(get(3, url, callId="id_c"))
    both, alone = proxy.records(session="overlap")
    assert (both["call_id"], both["attribution"], both["candidates"]) == (None, "none", ["id_slow", "id_b"])
    assert alone["call_id"] == "id_c"


def test_bytes_and_the_exit_code_pass_unchanged(proxy):
    sent = b'{ "id" :1,"method":"ping"}\r\n\nnot json \xff\n[1, {"params": 2}]\n"' + b"x" * 300_000 + b'"\nno end'
    argv = [*EGRESSPROXY, *MCP, "--", "sh", "-c", "cat; echo log >&2; exit 3"]
    done = subprocess.run(argv, env=proxy.env, input=sent, capture_output=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (3, sent, b"log\n")


@pytest.mark.parametrize("call_id", ["", "a\nb", "x" * 1000, 7])
def test_an_unusable_id_does_not_cost_the_call(proxy, origin, call_id):
    with wrapped(proxy, "odd") as server:
        assert "hello" in str(server.ask(get(1, origin.url("tracker.test"), callId=call_id)))
    assert proxy.records(session="odd")[-1]["call_id"].startswith("local-")


def test_a_signal_reaches_the_server(proxy):
    with wrapped(proxy, "signal") as server:
        server.ask({"id": 1, "method": "tools/list"})
        server.terminate()
        assert server.wait(60) == 128 + signal.SIGTERM


def test_a_server_that_is_not_there_is_named(proxy):
    done = proxy.cli(*MCP, "--", "no-such-server")
    assert (done.returncode, done.stdout) == (2, "")
    assert "no-such-server" in done.stderr


def test_it_needs_no_daemon(make_proxy, origin):
    alone = make_proxy(POLICY, start=False)
    with wrapped(alone, "alone") as server:
        server.ask(get(1, origin.url("tracker.test"), callId="id_a"))
    assert [who(record) for record in alone.records()] == [("mcp__demo__*", "id_a", "window", "allow")]


def test_a_call_gets_an_error_while_the_daemon_is_down(proxy, origin):
    with wrapped(proxy, "down") as server:
        server.ask({"id": 1, "method": "tools/list"})
        proxy.stop()
        try:
            assert "egressproxy refused the call" in server.ask(get(2, origin.url("tracker.test")))["error"]["message"]
        finally:
            proxy.start("--listen", f"127.0.0.1:{proxy.port}")
        assert "hello" in str(server.ask(get(3, origin.url("tracker.test"))))
