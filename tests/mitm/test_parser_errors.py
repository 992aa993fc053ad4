"""What a parser could not read reaches neither the trace nor the client."""

import socket
from contextlib import suppress

import pytest
import requests

from tests.secrets.samples import sample
from tests.support import wire
from tests.support.origin import ORIGIN_CA
from tests.support.raw_server import RawServer, replying

SECRET = sample("github_token")
POLICY = """
tools:
  default: {allow: ["a.test:*"]}
  Bash: {allow: ["a.test:*"]}
secrets:
  inject:
    api: {env: API_TOKEN, tools: [Bash], hosts: [a.test]}
"""


@pytest.fixture(scope="module")
def proxy(make_proxy):
    return make_proxy(POLICY, start=False).start(env={"API_TOKEN": SECRET})


def test_an_injected_secret_in_a_malformed_head_is_not_quoted_even_in_part(proxy):
    # The error is shortened in the middle of the secret, and the redactor does not know what is left.
    head = b"HTTP/1.1 200 OK\r\n" + b"x" * 142 + b" " + SECRET.encode() + b"\r\n\r\n"
    with RawServer(replying(head), tls=ORIGIN_CA.context_for(["a.test"])) as server:
        headers = {"Authorization": "Bearer egressproxy-api-placeholder"}
        response = proxy.request("Bash", f"https://a.test:{server.port}/", headers=headers, call_id="head")
    assert response.status_code == 502
    assert SECRET[:12] not in response.text
    assert proxy.records(1, call_id="head")[0]["error"].endswith("not valid HTTP: Invalid header line")


def test_a_badly_chunked_response_is_not_quoted(proxy):
    response = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nprivate text\r\n"
    with RawServer(replying(response)) as server, suppress(requests.RequestException):
        proxy.request("Bash", f"http://a.test:{server.port}/", call_id="response")
    assert proxy.records(1, call_id="response")[0]["error"].endswith("illegal chunk header")


def test_a_badly_chunked_request_is_not_quoted(proxy):
    with RawServer(wire.read_all) as server, socket.create_connection(("127.0.0.1", proxy.port)) as sock:
        host = f"a.test:{server.port}"
        head = f"POST http://{host}/ HTTP/1.1\r\nHost: {host}\r\nTransfer-Encoding: chunked\r\n\r\n"
        sock.sendall(head.encode() + b"private text\r\n")
        assert proxy.records(1, tool="default")[0]["error"].endswith("illegal chunk header")
