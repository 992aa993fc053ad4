"""A plain head takes a shorter way. It must end where mitmproxy's own parser and state machine would."""

import random
from collections import Counter

import pytest
from mitmproxy.net.http.validate import validate_headers
from mitmproxy.proxy.layers.http import _events as ev

from egressproxy.mitm import codecs, flows, plain
from tests.mitm.test_private_api import Driver, response

USUAL = [b"Host: a.test", b"Accept: */*", b"X-a_1: b: c, d", b"Connection: keep-alive", b"connection: Keep-Alive"]
ODD = [
    *(b"Connection: close", b"CONNECTION: keep-alive, close", b"Connection: Upgrade", b"Transfer-Encoding: chunked"),
    *(b"transfer-encoding: gzip", b"Content-Length: 3", b"content-length: 03", b"Content-Length : 3", b" folded"),
    *(b"Content-Length: +3", b"X:", b"X:y", b"X:  y", b"X: y ", b"X: y\t", b"X: \xe9", b"X: a\rb", b"X: a\nY: b", b"X"),
]
REQUESTS = [b"GET /a?b HTTP/1.1", b"HEAD / HTTP/1.1", b"POST / HTTP/1.1"]
ODD_REQUESTS = [b"GET / HTTP/1.0", b"head / HTTP/1.1", b"GET http://a.test/ HTTP/1.1", b"CONNECT a.test:1 HTTP/1.1"]
RESPONSES = [b"HTTP/1.1 200 OK", b"HTTP/1.1 404 Not Found", b"HTTP/1.1 304 Not Modified", b"HTTP/1.1 204 None"]
ODD_RESPONSES = [b"HTTP/1.0 200 OK", b"HTTP/1.1 200 ", b"HTTP/1.1 101 Go", b"HTTP/1.1 100 Go", b"HTTP/1.1 200 OK "]


def pieces(chance, usual, odd):
    """One message, as it might arrive."""
    body = b"abc"[: chance.randrange(4)]
    fields = chance.sample(USUAL, chance.randrange(4)) + [b"Content-Length: %d" % len(body)] * (chance.random() < 0.9)
    fields += chance.sample(ODD, chance.random() < 0.2)
    chance.shuffle(fields)
    data = bytearray(b"\r\n".join([chance.choice(usual if chance.random() < 0.9 else odd), *fields, b"", body]))
    if chance.random() < 0.1:
        at = chance.randrange(len(data))
        data[at : at + chance.randrange(2)] = bytes(chance.choices(b"\r\n \t:\0\x0b\x7f\xff0", k=chance.randrange(2)))
    cut = chance.choice([0, 0, 0, len(data) - 1, chance.randrange(len(data))])
    return [bytes(piece) for piece in (data[:cut], data[cut:]) if piece]


def described(report):
    message = getattr(report, "request", None) or getattr(report, "response", None)
    if message is None:
        return repr(report)
    if plain.is_unchanged(message.headers):
        validate_headers(message)
    return report.stream_id, report.end_stream, message.get_state() | {"timestamp_start": 0}


def relay(seed):
    """All that both sides report and send for a few exchanges, of which some are pipelined, and the states between."""
    chance, server, client, seen = random.Random(seed), Driver(codecs.Http1Server), Driver(codecs.Http1Client), []

    def pass_on(reports, to):
        for report in reports:
            seen.append(described(report))
            if isinstance(report, codecs.Unreadable | ev.RequestProtocolError | ev.ResponseProtocolError):
                raise EOFError
            if to is server or client.codec.stream_id in (None, report.stream_id):
                pass_on(to.handle(report), client)

    try:
        for _ in range(3):
            for messages, reader, to in (
                ((REQUESTS, ODD_REQUESTS), server, client),
                ((RESPONSES, ODD_RESPONSES), client, server),
            ):
                for piece in pieces(chance, *messages):
                    pass_on(reader.feed(piece + b"GET / HTTP/1.1\r\n\r\n" * (chance.random() < 0.03)), to)
                for side in (server, client):
                    codec = side.codec
                    seen.append((side.take(), side.closed, codec.state.__name__, codec.stream_id, bytes(codec.buf)))
                if server.closed or client.closed:
                    return seen
    except (EOFError, ValueError, AssertionError) as error:
        seen.append(type(error))
    return seen


def test_messages_are_read_sent_and_followed_as_without_the_shorter_way(monkeypatch):
    read, taken = plain._headers, Counter()
    monkeypatch.setattr(plain, "_headers", lambda fields: taken.update(["plain"]) or read(fields))
    shorter = [relay(seed) for seed in range(2000)]
    assert taken["plain"] > 2000
    for name in ("request", "response", "is_head"):
        monkeypatch.setattr(plain, name, lambda *_: None)
    for seed, seen in enumerate(shorter):
        assert seen == relay(seed), seed


def test_a_plain_head_that_an_addon_changes_is_checked_again():
    request, *_ = plain.request(b"POST / HTTP/1.1\r\nContent-Length: 0\r\n\r\n")
    flows.check_framing(request)
    request.headers["Transfer-Encoding"] = "chunked"
    with pytest.raises(ValueError, match="both transfer-encoding and content-length"):
        flows.check_framing(request)


def test_an_answer_of_unknown_length_to_a_plain_request_ends_with_its_connection():
    server = Driver(codecs.Http1Server)
    server.feed(b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n")
    for event in (ev.ResponseHeaders(1, response(200)), ev.ResponseData(1, b"x"), ev.ResponseEndOfMessage(1)):
        server.handle(event)
    assert (server.take(), server.closed) == (b"HTTP/1.1 200 OK\r\n\r\nx", True)
