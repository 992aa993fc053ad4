"""What is allowed must simply work: every protocol, byte for byte, without delay and without being kept."""

import asyncio
import os
import socket
import ssl
import subprocess
import threading
import time

import aiohttp
import pytest
import requests
from aiohttp import web

from tests.support import wire
from tests.support.memory import resident
from tests.support.origin import ORIGIN_CA, one_event
from tests.support.proxy import free_port, wait_for
from tests.support.raw_server import RawServer, replying

MEGABYTE = bytes(2**20)


@pytest.fixture(scope="module")
def proxy(make_proxy):
    return make_proxy("""
    tools:
      default: {allow: ["a.test:*", "b.test:*"]}
      Bash: {allow: ["a.test:*"]}
    limits: {connect_timeout: 3s}
    """)


async def mirror_body(request):
    return web.Response(body=request["body"])


@pytest.mark.parametrize("path", ["/@scope%2fname", "/a//b/./c/../%41;x=1?q=%2F&r=+#f", "/caf\xc3\xa9"])
def test_the_origin_gets_the_exact_path(proxy, path):
    heads = []

    def handle(sock):
        heads.append(sock.recv(65536))
        sock.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")

    with (
        RawServer(handle, tls=ORIGIN_CA.context_for(["a.test"])) as server,
        wire.secure(proxy, f"a.test:{server.port}") as sock,
    ):
        request = f"GET {path} HTTP/1.1\r\nHost: a.test:{server.port}\r\nx-MiXed: 1\r\n\r\n"
        assert wire.ask(sock, request).status == 204
    assert heads == [request.encode("latin-1")]


@pytest.mark.parametrize("tls", [True, False])
def test_the_proxy_credential_never_reaches_the_origin(proxy, origin, untouched, tls):
    proxy.request("Bash", origin.url(tls=tls))
    assert not [name for name in origin.requests[0].headers if name.startswith("proxy-")]


@pytest.mark.parametrize("size", [0, 1, 256 * 1024, 256 * 1024 + 1, 5 * 2**20])
@pytest.mark.parametrize("flags", [("--http1.1",), ("--http2",), ("--http1.1", "-H", "Transfer-Encoding: chunked")])
def test_bodies_arrive_whole_in_both_directions(proxy, origin, size, flags):
    origin.routes["/mirror"] = mirror_body
    (proxy.work / "sent").write_bytes(data := os.urandom(size))
    variables = {"https_proxy": proxy.url, "CURL_CA_BUNDLE": proxy.ca}
    # After a 100, curl never ends an empty chunked body.
    expect = ("-H", "Expect: 100-continue") if size else ()
    curl = ["curl", "-fsS", *flags, "--data-binary", "@sent", *expect, origin.url(path="/mirror")]
    assert subprocess.run(curl, env=proxy.env | variables, cwd=proxy.work, capture_output=True).stdout == data


def test_many_requests_share_one_upstream_connection(proxy, origin, untouched):
    with proxy.session() as http:
        assert [http.get(origin.url()).text for _ in range(20)] == ["hello"] * 20
    assert origin.connections == 1


def test_an_http2_client_reuses_and_multiplies_connections_to_an_http1_origin(proxy, origin, untouched):
    everyone = asyncio.Barrier(12)

    async def together(request):
        await everyone.wait()
        return web.Response(text=request.query["n"])

    origin.routes["/together"] = together
    client = wire.Http2(proxy, f"a.test:{origin.https_port}")
    assert [client.wait(client.send()) for _ in range(10)] == [(200, b"hello")] * 10
    assert origin.connections == 1
    streams = [client.send(f"/together?n={n}") for n in range(12)]
    assert [client.wait(stream) for stream in streams] == [(200, b"%d" % n) for n in range(12)]


def test_an_http2_body_without_a_length_cannot_smuggle_a_request(proxy, origin, untouched):
    inner = b"GET /smuggled HTTP/1.1\r\nHost: evil.test\r\n\r\n"
    client = wire.Http2(proxy, f"a.test:{origin.https_port}")
    assert client.wait(client.send("/outer", "POST", body=inner))[0] == 200
    assert client.wait(client.send("/ HTTP/1.1 /smuggled"))[0] in (400, None)
    assert [(seen.path, seen.body) for seen in origin.requests] == [("/outer", inner)]


@pytest.mark.parametrize(
    "head",
    [
        "POST {url} HTTP/1.1\r\nContent-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        "POST {url} HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nxx",
        "GET {url} HTTP/1.1\r\nX: 1\r\n Host: evil.test\r\n\r\n",
        "GET {url} HTTP/1.1\r\nHost : evil.test\r\n\r\n",
        "GET {url} HTTP/1.1\r\nno colon\r\n\r\n",
        "GET {url}\r\n\r\n",
        "GET / HTTP/1.1\r\n\r\n",
        "CONNECT\ta.test\r\n\r\n",
        "CONNECT a.test:443 SPDY\r\n\r\n",
        "\x04\x01\x00",
    ],
)
def test_malformed_http_gets_a_400_that_says_why(proxy, origin, untouched, head):
    with wire.dial(proxy.url) as sock:
        response = wire.ask(sock, head.format(url=origin.url(tls=False)))
    assert response.status == 400 and response.problem["detail"]
    untouched()


@pytest.mark.parametrize("line", ["GET http://a.test/ HTTP/1.1", "CONNECT a.test:443 HTTP/1.1"])
def test_headers_past_the_limit_get_a_431(proxy, untouched, line):
    with wire.dial(proxy.url) as sock:
        response = wire.ask(sock, f"{line}\r\nX: {'x' * 70_000}")
    assert response.status == 431 and "64 KiB" in response.problem["detail"]
    untouched()


def test_pipelined_requests_are_each_judged(proxy, origin, untouched):
    urls = [origin.url(host, f"/{n}", tls=False) for n, host in enumerate(["a.test", "evil.test", "b.test"])]
    with wire.dial(proxy.url) as sock:
        heads = [f"GET {url} HTTP/1.1\r\n" for url in urls]
        sock.sendall(f"{heads[0]}\r\n{heads[1]}\r\n{heads[2]}Connection: close\r\n\r\n".encode())
        answers = wire.read_all(sock)
    assert [part[:3] for part in answers.split(b"HTTP/1.1 ")[1:]] == [b"200", b"403", b"200"]
    assert origin.paths == ["/0", "/2"]


@pytest.mark.parametrize(
    "response",
    [
        b"HTTP/1.1 103 Early Hints\r\nLink: </x>\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\nTrailer: 1\r\n\r\n",
        b"HTTP/1.0 200 OK\r\n\r\nok",
    ],
)
def test_less_common_responses_pass(proxy, response):
    with RawServer(lambda sock: (sock.recv(65536), sock.sendall(response))) as server:
        assert proxy.request(None, f"http://a.test:{server.port}/").text == "ok"


@pytest.mark.parametrize("http2", [False, True])
@pytest.mark.parametrize("framing", [b"", b"Content-Length: 5\r\n", b"Transfer-Encoding: chunked\r\n"])
@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("GET", 204), ("GET", 304)])
def test_a_response_with_no_body_leaves_the_connection_usable(proxy, method, status, framing, http2):
    response = b"HTTP/1.1 %d Fine\r\n%s\r\n" % (status, framing)
    with RawServer(replying(response), tls=ORIGIN_CA.context_for(["a.test"])) as server:
        authority = f"a.test:{server.port}"
        if http2:
            client = wire.Http2(proxy, authority)
            assert [client.wait(client.send("/", method)) for _ in range(2)] == [(status, b"")] * 2
        else:
            with wire.secure(proxy, authority) as sock:
                for _ in range(2):
                    sock.sendall(f"{method} / HTTP/1.1\r\nHost: {authority}\r\n\r\n".encode())
                    assert wire.read_head(sock).startswith(f"HTTP/1.1 {status} ")
        assert server.connections == 1


@pytest.mark.parametrize("tls", [True, False])
def test_a_slow_reader_gets_all_of_a_body_whose_origin_has_long_closed(proxy, tls):
    data = os.urandom(6 * 2**20)

    def handle(sock):
        sock.recv(65536)
        sock.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + data)

    with RawServer(handle, tls=ORIGIN_CA.context_for(["a.test"]) if tls else None) as server:
        authority = f"a.test:{server.port}"
        with wire.secure(proxy, authority) if tls else wire.connect(proxy.url, authority) as sock:
            sock.sendall(f"GET / HTTP/1.1\r\nHost: {authority}\r\n\r\n".encode())
            wire.read_head(sock)
            received = bytearray()
            while chunk := sock.recv(16384):
                received += chunk
                time.sleep(0.001)
    assert received == data


def test_the_proxy_and_an_origin_may_both_be_ipv6_addresses(make_proxy):
    proxy = make_proxy('tools: {default: {allow: ["[::1]:*"]}}', "--listen", "[::1]:0")
    ok = replying(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
    with RawServer(ok, "::1") as plain, RawServer(ok, "::1", ORIGIN_CA.context_for(["::1"])) as secure:
        urls = [f"http://[::1]:{plain.port}/", f"https://[::1]:{secure.port}/"]
        curl = ["curl", "-sS", "-x", proxy.url, "--cacert", proxy.ca, *urls]
        assert subprocess.run(curl, env=proxy.env, capture_output=True).stdout == b"okok"
    assert [(record["url"], record["address"]) for record in proxy.records(2)] == [(url, "::1") for url in urls]


def test_a_response_that_is_cut_short_never_looks_complete(proxy):
    cut = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n"
    with (
        RawServer(lambda sock: (sock.recv(65536), sock.sendall(cut))) as server,
        pytest.raises(requests.RequestException),
    ):
        proxy.request("Bash", f"http://a.test:{server.port}/", call_id="cut")
    (record,) = proxy.records(1, call_id="cut")
    assert record["verdict"] == "allow" and "failed" in record["error"]


def test_a_get_survives_an_origin_that_drops_an_idle_connection(proxy):
    def once(sock):
        sock.recv(65536)
        sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
        sock.recv(65536)

    with RawServer(once) as server, proxy.session() as http:
        assert [http.get(f"http://a.test:{server.port}/").text for _ in range(3)] == ["ok"] * 3


def test_an_upstream_failure_is_not_a_block(proxy):
    unknown = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with (
        RawServer(replying(b"junk\r\n\r\n")) as junk,
        RawServer(wire.read_all) as silent,
        RawServer(replying(b""), tls=ORIGIN_CA.context_for(["wrong.test"])) as misnamed,
        RawServer(replying(b""), tls=unknown) as broken,
    ):
        cases = [
            (f"http://a.test:{free_port('127.0.0.2')}/", 502, "Connection refused"),
            (f"http://a.test:{junk.port}/", 502, "not valid HTTP"),
            (f"https://a.test:{misnamed.port}/", 502, "is not trusted"),
            (f"https://a.test:{broken.port}/", 502, "a.test"),
            (f"https://a.test:{silent.port}/", 504, "in time"),
        ]
        for url, status, words in cases:
            response = proxy.request(None, url)
            assert (response.status_code, words in response.json()["detail"]) == (status, True)
            (record,) = proxy.records(id=response.json()["record_id"])
            assert (record["verdict"], record["status"], record["violation_type"]) == ("allow", status, None)


def test_a_server_sent_event_arrives_while_the_stream_is_open(proxy, origin):
    seen = threading.Event()

    origin.routes["/events"] = one_event(b"data: first\n\n", seen, 100)
    with proxy.session() as http:
        assert (
            next(http.get(origin.url(path="/events"), stream=True, timeout=60).iter_content(None)) == b"data: first\n\n"
        )
    seen.set()


@pytest.mark.parametrize("tls", [True, False])
def test_a_websocket_idles_then_carries_more_than_memory_would_hold(proxy, origin, tls):
    async def talk():
        context = ssl.create_default_context(cafile=proxy.ca)
        async with (
            aiohttp.ClientSession() as http,
            http.ws_connect(origin.url(path=f"/ws{tls}", tls=tls), proxy=proxy.url, ssl=context, compress=15) as ws,
        ):
            await asyncio.sleep(1.1)
            await ws.send_str("héllo")
            assert (await ws.receive()).data == "héllo"
            before = resident(proxy.process.pid)
            for _ in range(30):
                await ws.send_bytes(MEGABYTE)
                assert (await ws.receive()).data == MEGABYTE
            assert resident(proxy.process.pid) - before < 25 * 2**20

    asyncio.run(talk())
    (record,) = wait_for(lambda: [r for r in proxy.records() if r["url"].endswith(f"/ws{tls}") and r["status"]])
    assert (record["status"], record["bytes_out"], record["error"]) == (101, 30 * 2**20 + 6, None)


@pytest.mark.parametrize("http2", [False, True])
def test_a_slow_reader_holds_the_origin_back(proxy, http2):
    sent = []

    def flood(sock):
        sock.recv(65536)
        sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % 2**30)
        for _ in range(1024):
            sock.sendall(MEGABYTE)
            sent.append(1)

    with RawServer(flood, tls=ORIGIN_CA.context_for(["a.test"])) as server:
        if http2:
            client = wire.Http2(proxy, f"a.test:{server.port}")
            client.send()
            sock = client.sock
        else:
            sock = wire.secure(proxy, f"a.test:{server.port}")
            sock.sendall(b"GET / HTTP/1.1\r\nHost: a.test:%d\r\n\r\n" % server.port)
        with sock:
            wait_for(lambda: server.connections)
            time.sleep(1)
            assert len(sent) < 64


def test_an_origin_that_does_not_read_holds_an_upload_back(proxy):
    done = threading.Event()
    with RawServer(lambda sock: done.wait(60)) as server, wire.dial(proxy.url) as sock:
        sock.sendall(b"PUT http://a.test:%d/ HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (server.port, 2**30))
        sock.settimeout(1)
        with pytest.raises(socket.timeout):
            for _ in range(64):
                sock.sendall(MEGABYTE)
    done.set()


def test_a_redirect_to_a_refused_host_is_linked_to_its_source(proxy, origin, untouched):
    async def away(request):
        raise web.HTTPFound(origin.url("evil.test", "/landing"))

    origin.routes["/away"] = away
    assert proxy.request("Bash", origin.url(path="/away"), call_id="redirected").status_code == 403
    first, second = proxy.records(2, call_id="redirected")
    assert (first["status"], second["verdict"], second["redirected_from"]) == (302, "block", first["id"])
    assert f"redirected from {first['url']}" in proxy.cli("log", "--blocked", "--call", "redirected").stdout
    assert origin.paths == ["/away"]


@pytest.mark.parametrize("says", [b"", b"Connection: close\r\n"])
@pytest.mark.parametrize("chunked", [False, True])
def test_an_upload_that_is_accepted_before_its_end_arrives_whole(proxy, says, chunked):
    body, arrived = b"a line of a log\n" * 500_000, []

    def accepting_at_once(sock):
        while (stream := sock.makefile("rb")).readline():
            while stream.readline().strip():
                pass
            sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n%s\r\nok" % says)
            pieces = []
            while chunked and (size := int(stream.readline(), 16)):
                pieces.append(stream.read(size + 2)[:-2])
            arrived.append(b"".join(pieces) + stream.readline().strip() if chunked else stream.read(len(body)))

    with RawServer(accepting_at_once) as origin:
        with proxy.session("Bash") as http:
            for _ in range(2):
                answer = http.put(f"http://a.test:{origin.port}/", data=iter([body]) if chunked else body, timeout=60)
                assert answer.text == "ok"
        wait_for(lambda: len(arrived) == 2)
    assert [each == body for each in arrived] == [True, True]
    records = proxy.records(2, call_id=http.call.call_id)
    assert [(each["status"], each["bytes_out"], each["error"]) for each in records] == [(200, len(body), None)] * 2


def test_an_origin_that_accepts_an_upload_and_hangs_up_is_on_record(proxy):
    def leaving(sock):
        sock.recv(65536)
        sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
        answered.wait(60)

    answered = threading.Event()
    with (
        RawServer(leaving) as origin,
        proxy.client.call("Bash") as call,
        wire.connect(call.proxy_url, f"a.test:{origin.port}") as sock,
    ):
        head = f"PUT / HTTP/1.1\r\nHost: a.test:{origin.port}\r\nContent-Length: {len(MEGABYTE)}\r\n\r\n"
        assert wire.ask(sock, head).body == b"ok"
        answered.set()
        (record,) = proxy.records(1, call_id=call.call_id)
        sock.sendall(MEGABYTE)
    assert record["status"] == 200 and "did not take the rest of the body" in record["error"]
