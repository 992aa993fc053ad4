"""What egressproxy/mitm relies on in mitmproxy, h11 and h2, beyond their public API. Run this first after an upgrade.

Each test drives the real upstream code, and names the behaviour that must hold.
"""

import ast
import asyncio
import inspect
import itertools
import re
import ssl
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import h2.config
import h2.connection
import h2.events
import h2.settings
import pytest
from hyperframe.frame import DataFrame, GoAwayFrame
from hypothesis import given
from hypothesis import strategies as st
from mitmproxy import http, options
from mitmproxy.addons.block import Block
from mitmproxy.addons.clientplayback import ReplayHandler
from mitmproxy.addons.proxyserver import Proxyserver
from mitmproxy.connection import Client, ConnectionState, Server
from mitmproxy.net.http import http1
from mitmproxy.proxy import commands, events, mode_servers
from mitmproxy.proxy import server as proxy_server
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layers.http import _events as ev
from mitmproxy.proxy.layers.http import _hooks, _http1, _http2
from mitmproxy.proxy.layers.http._base import ReceiveHttp
from mitmproxy.proxy.layers.tls import get_client_hello, parse_client_hello
from mitmproxy.proxy.mode_specs import ProxyMode

import egressproxy
from egressproxy.exchange.exchange import attach, exchange_of
from egressproxy.mitm import codecs, flows
from egressproxy.mitm.http_socket import _joined
from egressproxy.net.sockets import MAX_HEAD

PUBLIC = {"mitmproxy": {"addonmanager", "connection", "ctx", "exceptions", "flow", "hooks", "http", "options"}}
PUBLIC_MODULES = {f"mitmproxy.{name}" for name in ("addonmanager", "connection", "flow", "http", "websocket")}
COVERED = {
    "h11._readers": {"ChunkedReader", "ContentLengthReader"},
    "mitmproxy.net.http": {"http1"},
    "mitmproxy.net.http.http1": {"read"},
    "mitmproxy.net.http.validate": {"validate_headers"},
    "mitmproxy.proxy": {"commands", "events", "mode_servers", "server"},
    "mitmproxy.proxy.context": {"Context"},
    "mitmproxy.proxy.layers.http": {"_events", "_hooks", "_http1", "_http2", "_http_h2"},
    "mitmproxy.proxy.layers.http._base": {"HttpEvent", "ReceiveHttp"},
    "mitmproxy.proxy.layers.http._events": {
        "ErrorCode",
        "RequestData",
        "RequestEndOfMessage",
        "RequestHeaders",
        "RequestProtocolError",
        "ResponseData",
        "ResponseEndOfMessage",
        "ResponseHeaders",
        "ResponseProtocolError",
    },
    "mitmproxy.proxy.layers.tls": {"get_client_hello", "parse_client_hello"},
}
GET = b"GET /a HTTP/1.1\r\nHost: a.test\r\n\r\n"
CHUNKED = b"POST / HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\n\r\n"
HEAD = [(":method", "GET"), (":scheme", "https"), (":authority", "a.test"), (":path", "/a")]


class Driver:
    """A state machine, driven as `HttpSocket` drives it."""

    def __init__(self, kind):
        client, server = Client(peername=("127.0.0.1", 1), sockname=("127.0.0.1", 2)), Server(address=None)
        client.state = server.state = ConnectionState.OPEN
        self.codec, self.output, self.closed = kind(codecs.context(client, server)), b"", False
        self.handle(events.Start())

    def handle(self, event):
        reports = []
        for command in list(self.codec._handle_event(event)):
            if isinstance(command, commands.SendData):
                self.output += command.data
            elif isinstance(command, commands.CloseConnection):
                self.closed = True
            elif not isinstance(command, commands.Log):
                assert isinstance(command, ReceiveHttp | codecs.Unreadable), "HttpSocket would ignore this command"
                reports.append(command.event if isinstance(command, ReceiveHttp) else command)
        return reports

    def feed(self, data):
        return self.handle(events.DataReceived(self.codec.conn, data))

    def take(self):
        output, self.output = self.output, b""
        return output


def kinds(reports):
    return [type(report) for report in reports]


def request(version=b"HTTP/1.1", *pairs):
    authority = b"a.test" if version == b"HTTP/2.0" else b""
    fields = flows.as_fields(pairs)
    return http.Request("a.test", 443, b"GET", b"https", authority, b"/a", version, fields, None, None, 0, None)


def response(status=200, *pairs):
    return http.Response(b"HTTP/1.1", status, b"OK", flows.as_fields(pairs), None, None, 0, None)


def asking():
    driver = Driver(codecs.Http1Client)
    driver.handle(ev.RequestHeaders(7, request(b"HTTP/1.1", ("Host", "a.test")), True))
    driver.handle(ev.RequestEndOfMessage(7))
    return driver


def h2_peer(driver, *, client_side, **settings):
    peer = h2.connection.H2Connection(h2.config.H2Configuration(client_side, validate_outbound_headers=False))
    peer.initiate_connection()
    peer.update_settings({h2.settings.SettingCodes[name]: value for name, value in settings.items()})
    peer.receive_data(driver.take())
    driver.feed(peer.data_to_send())
    peer.receive_data(driver.take())
    return peer


def test_private_names_are_imported_only_in_mitm_and_each_is_covered_here():
    root, found = Path(egressproxy.__file__).parent, {}
    for path in root.rglob("*.py"):
        if "mitmproxy" not in (text := path.read_text()):
            continue
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                assert not any(name.name.startswith("mitmproxy") for name in node.names), path
            elif isinstance(node, ast.ImportFrom) and node.module.startswith(("mitmproxy", "h11._")):
                names = {name.name for name in node.names} - PUBLIC.get(node.module, set())
                if names and node.module not in PUBLIC_MODULES:
                    assert path.parent.name == "mitm", f"{path} imports {names} from {node.module}"
                    found.setdefault(node.module, set()).update(names)
    assert found == COVERED


@pytest.mark.parametrize(
    ("ours", "overridden"),
    [
        (codecs.Http1Server, {"read_headers", "read_body"}),
        (codecs._Http1, set()),
        (codecs.Http1Client, {"read_headers"}),
        (codecs.Http2Server, {"handle_h2_event"}),
        (codecs.Http2Client, {"handle_h2_event", "provisional_max_concurrency"}),
        (codecs._ChunkedReader, set()),
    ],
)
def test_subclasses_override_what_they_mean_to_and_nothing_else(ours, overridden):
    assert {name for name in vars(ours) if hasattr(ours.__bases__[-1], name) and name[0] != "_"} == overridden


def test_our_context_has_every_attribute_and_option_that_the_state_machines_read():
    client = Client(peername=("127.0.0.1", 1), sockname=("127.0.0.1", 2))
    ours = codecs.context(client, Server(address=None))
    assert vars(ours).keys() == vars(Context(client, options.Options())).keys()
    nodes = [node for module in (_http1, _http2) for node in ast.walk(ast.parse(inspect.getsource(module)))]
    read = {n.attr for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "attr", None) == "options"}
    assert read == vars(ours.options).keys()


def test_there_is_no_kind_of_event_that_a_stream_does_not_know():
    parts = ("Headers", "Data", "Trailers", "EndOfMessage", "ProtocolError")
    known = {side + part for side in ("Request", "Response") for part in parts}
    assert {kind.__name__ for kind in ev.HttpEvent.__subclasses__() if kind.__module__ == ev.__name__} == known


def test_http1_reports_one_request_at_a_time_and_keeps_the_next_unparsed():
    server = Driver(codecs.Http1Server)
    head, end = server.feed(GET + GET)
    assert (head.stream_id, head.end_stream, head.request.data.path) == (1, True, b"/a")
    assert (type(end), server.codec.unparsed()) == (ev.RequestEndOfMessage, len(GET))
    server.handle(ev.ResponseHeaders(1, response(200, ("Transfer-Encoding", "chunked"))))
    server.handle(ev.ResponseData(1, b"hello"))
    head, _ = server.handle(ev.ResponseEndOfMessage(1))
    assert server.take() == b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n0\r\n\r\n"
    assert (head.stream_id, server.codec.unparsed(), server.closed) == (3, 0, False)


def test_http1_sends_a_100_and_then_the_final_response_and_honours_close():
    server = Driver(codecs.Http1Server)
    server.feed(GET)
    server.handle(ev.ResponseHeaders(1, response(100)))
    server.handle(ev.ResponseHeaders(1, response(204, ("Connection", "close"))))
    server.handle(ev.ResponseEndOfMessage(1))
    assert server.take() == b"HTTP/1.1 100 OK\r\n\r\nHTTP/1.1 204 OK\r\nConnection: close\r\n\r\n"
    assert server.closed


def test_http1_streams_a_chunked_body_and_drops_its_trailers():
    server = Driver(codecs.Http1Server)
    head, data = server.feed(CHUNKED + b"5\r\nhel")
    assert (head.end_stream, data.data) == (False, b"hel")
    assert kinds(server.feed(b"lo\r\n0\r\nX: y\r\n\r\n")) == [ev.RequestData, ev.RequestEndOfMessage]


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"SSH-2.0-x\r\n", 400),
        (b"GET /a HTTP/1.1\r\nno colon\r\n\r\n", 400),
        (b"GET /a HTTP/1.1\r\nContent-Length: +1\r\n\r\n", 400),
        (b"GET /a HTTP/1.1\r\nX: " + b"x" * MAX_HEAD, 431),
    ],
    ids=["not HTTP", "bad header", "bad length", "too large"],
)
def test_http1_answers_nothing_by_itself_and_reads_no_further(data, status):
    server = Driver(codecs.Http1Server)
    assert [report.status for report in server.feed(data)] == [status]
    assert (server.feed(b"\r\n\r\n" + GET), server.take()) == ([], b"")


def test_http1_does_not_buffer_an_endless_chunk_header():
    server = Driver(codecs.Http1Server)
    *_, answer, error = server.feed(CHUNKED + b"1;" + b"x" * MAX_HEAD)
    assert (answer.status, type(error)) == (400, ev.RequestProtocolError)
    assert server.feed(b"\r\na\r\n0\r\n\r\n" + GET) == []


def test_http1_reports_a_hang_up_while_a_request_waits():
    server = Driver(codecs.Http1Server)
    server.feed(GET)
    assert kinds(server.handle(events.ConnectionClosed(server.codec.conn))) == [ev.RequestProtocolError]


def test_an_http1_upstream_skips_interim_responses_and_is_free_after_the_last_byte():
    client = asking()
    assert client.take() == GET
    head, data = client.feed(b"HTTP/1.1 103 Early\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\na")
    assert (head.stream_id, head.response.status_code, data.data, client.codec.has_room()) == (7, 200, b"a", False)
    assert kinds(client.feed(b"b")) == [ev.ResponseData, ev.ResponseEndOfMessage]
    assert client.codec.has_room() and not client.closed
    assert client.feed(b"HTTP/1.1 200 Unasked\r\n\r\n") == [] and client.closed


@pytest.mark.parametrize(
    ("length", "last"), [(b"Content-Length: 9\r\n", ev.ResponseProtocolError), (b"", ev.ResponseEndOfMessage)]
)
def test_a_close_ends_a_body_only_if_it_had_no_length(length, last):
    client = asking()
    client.feed(b"HTTP/1.1 200 OK\r\n" + length + b"\r\nshort")
    assert kinds(client.handle(events.ConnectionClosed(client.codec.conn))) == [last]


@given(st.integers(1, 60), st.lists(st.integers(1, 30), min_size=1, max_size=8))
def test_a_body_ends_at_its_length_however_it_is_cut(length, cuts):
    server, body, reports = Driver(codecs.Http1Server), (GET * 2)[:length], []
    data = b"POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s%s" % (length, body, GET)
    for size in itertools.cycle(cuts):
        reports += server.feed(data[:size])
        if not (data := data[size:]):
            break
    head, *parts, end = reports
    assert (type(head), b"".join(part.data for part in parts)) == (ev.RequestHeaders, body)
    assert (type(end), server.codec.unparsed()) == (ev.RequestEndOfMessage, len(GET))


def test_the_methods_that_are_replaced_do_only_what_their_replacements_assume():
    assert _http1.Http1Server._handle_event is _http1.Http1Connection._handle_event
    assert _http1.Http1Client._handle_event is _http1.Http1Connection._handle_event
    source = ast.parse(inspect.getsource(http.MessageData))
    (method,) = (node for node in ast.walk(source) if getattr(node, "name", "") == "__post_init__")
    assert {ast.unparse(node.func) for node in ast.walk(method) if isinstance(node, ast.Call)} == {
        "fields",
        "getattr",
        "typecheck.check_option_type",
    }


def test_after_a_101_bytes_are_reported_as_data_and_never_passed_on_unseen():
    server, client = Driver(codecs.Http1Server), asking()
    server.feed(GET)
    for event in client.feed(b"HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\n\r\n"):
        event.stream_id = 1
        server.handle(event)
    server.take(), client.take()
    assert [(type(e), e.data) for e in server.feed(b"up") + client.feed(b"down")] == [
        (ev.RequestData, b"up"),
        (ev.ResponseData, b"down"),
    ]
    assert server.take() + client.take() == b""


@pytest.mark.parametrize(
    "lines",
    [
        [b"Content-Length: 1", b"Transfer-Encoding: chunked"],
        [b"Content-Length: 1", b"Content-Length: 1"],
        [b"Transfer-Encoding: chunked", b"Transfer-Encoding: chunked"],
        [b"Transfer-Encoding: gzip"],
        [b"Content-Length : 1"],
        [b"X: folded", b" Host: b.test"],
    ],
)
def test_headers_that_the_next_hop_could_read_differently_are_rejected(lines):
    with pytest.raises(ValueError):
        flows.check_framing(http1.read_request_head([b"POST / HTTP/1.1", *lines]))


def test_headers_built_without_their_constructor_are_whole():
    ours, theirs = flows.as_fields([("A", "\xe9"), ("a", "2")]), http.Headers([(b"A", b"\xe9"), (b"a", b"2")])
    assert vars(ours) == vars(theirs) and bytes(ours) == b"A: \xe9\r\na: 2\r\n"


def test_a_flow_carries_its_exchange_and_never_saves_it():
    flow, exchange = http.HTTPFlow(Driver(codecs.Http1Server).codec.conn, Server(address=None), live=True), object()
    flow.request = request()
    attach(flow, exchange)
    assert exchange_of(flow) is exchange and "egressproxy" not in repr(flow.get_state())


def test_flows_have_different_ids_of_the_usual_form():
    ids = {http.HTTPFlow(Driver(codecs.Http1Server).codec.conn, Server(address=None)).id for _ in range(3)}
    assert len(ids) == 3 and all(str(uuid.UUID(each)) == each for each in ids)


def test_http2_shows_what_waits_for_a_window_and_forgets_a_finished_stream():
    server = Driver(codecs.Http2Server)
    peer = h2_peer(server, client_side=True, INITIAL_WINDOW_SIZE=10)
    peer.send_headers(1, HEAD, end_stream=True)
    head, _ = server.feed(peer.data_to_send())
    assert (head.request.data.authority, head.request.data.http_version) == (b"a.test", b"HTTP/2.0")
    server.handle(ev.ResponseHeaders(1, response(200, ("Connection", "close"), ("X", "y"))))
    server.handle(ev.ResponseData(1, b"x" * 100))
    assert peer.receive_data(server.take())[0].headers == [(b":status", b"200"), (b"x", b"y")]
    assert server.codec.unsent() == 90
    peer.increment_flow_control_window(90, 1)
    server.feed(peer.data_to_send())
    assert (server.codec.unsent(), list(server.codec.streams)) == (0, [1])
    server.codec.forget(1)
    assert not server.codec.streams


def test_http2_resets_a_killed_stream_without_a_page_of_its_own_and_says_goodbye():
    server = Driver(codecs.Http2Server)
    peer = h2_peer(server, client_side=True)
    peer.send_headers(1, HEAD, end_stream=True)
    server.feed(peer.data_to_send())
    server.handle(ev.ResponseProtocolError(1, "ended", ev.ErrorCode.KILL))
    assert kinds(peer.receive_data(server.take())) == [h2.events.StreamReset]
    (goodbye,) = peer.receive_data(server.codec.go_away())
    assert (goodbye.error_code, goodbye.last_stream_id) == (0, 1)


def test_describing_a_data_frame_does_not_read_its_payload():
    assert repr(DataFrame(1, b"x" * 100)).endswith("100 bytes")


def test_pieces_of_a_body_are_joined_only_within_a_stream_and_keep_their_order():
    end = ev.ResponseEndOfMessage(1)
    pieces = [ev.ResponseData(stream, data) for stream, data in ((1, b"a"), (1, b"b"), (3, b"c"), (1, b"d"))]
    assert list(_joined([*pieces, end])) == [ev.ResponseData(1, b"ab"), *pieces[2:], end]


def test_http2_validates_what_it_receives():
    server = Driver(codecs.Http2Server)
    peer = h2_peer(server, client_side=True)
    peer.send_headers(1, [*HEAD, ("host", "b.test")], end_stream=True)
    assert server.feed(peer.data_to_send()) == [] and server.closed


def test_an_http2_upstream_maps_streams_knows_its_room_and_ignores_a_forgotten_stream():
    client = Driver(codecs.Http2Client)
    peer = h2_peer(client, client_side=False, MAX_CONCURRENT_STREAMS=2)
    for number in (41, 43):
        assert client.codec.has_room()
        client.handle(ev.RequestHeaders(number, request(b"HTTP/2.0"), True))
    assert not client.codec.has_room() and not client.codec.stream_queue
    peer.receive_data(client.take())
    client.handle(ev.RequestProtocolError(41, "ended", ev.ErrorCode.CANCEL))
    client.codec.forget(41)
    for number in (1, 3):
        peer.send_headers(number, [(":status", "200")])
        peer.send_data(number, b"x", end_stream=True)
    assert [report.stream_id for report in client.feed(peer.data_to_send())] == [43] * 3
    client.codec.forget(43)
    assert client.codec.has_room() and not client.closed
    assert not any(value for value in vars(client.codec).values() if isinstance(value, dict))


def test_a_graceful_goaway_ends_only_the_streams_that_the_origin_did_not_take():
    client = Driver(codecs.Http2Client)
    peer = h2_peer(client, client_side=False)
    for number in (41, 43):
        client.handle(ev.RequestHeaders(number, request(b"HTTP/2.0"), True))
    peer.receive_data(client.take())
    (untaken,) = client.feed(GoAwayFrame(last_stream_id=1).serialize())
    assert (untaken.stream_id, untaken.message, client.codec.has_room()) == (43, codecs.NOT_TAKEN, False)
    peer.send_headers(1, [(":status", "200")], end_stream=True)
    assert kinds(client.feed(peer.data_to_send())) == [ev.ResponseHeaders, ev.ResponseEndOfMessage]


def test_a_client_hello_is_recognised_only_when_whole_and_shows_its_raw_extensions():
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), outgoing, False, "a.test").do_handshake()
    hello = outgoing.read()
    assert get_client_hello(hello) and not any(get_client_hello(hello[:size]) for size in (1, 5, len(hello) - 1))
    assert [body for kind, body in parse_client_hello(hello).extensions if kind == 0] == [b"\0\x09\0\0\x06a.test"]
    for malformed in (b"\x16\x03\x01\0\x05\x01\0\0\x01x", b"\x16not TLS"):
        with pytest.raises(ValueError):
            parse_client_hello(malformed)


def test_every_mode_of_a_stock_mitmproxy_enters_through_the_method_that_is_taken_over():
    base = mode_servers.ServerInstance
    modes = [kind for kind in vars(mode_servers).values() if inspect.isclass(kind) and issubclass(kind, base)]
    assert len(modes) > 5 and all(kind.handle_stream is base.handle_stream for kind in modes)
    source = inspect.getsource(base.handle_stream)
    assert "ProxyConnectionHandler(" in source
    # An earlier await would let the transport read bytes that the copy of its socket then lacks.
    assert re.findall(r"await (.*)", source) == ["handler.handle_client()"]


def test_a_stock_handler_holds_its_client_where_the_takeover_looks():
    writer = SimpleNamespace(get_extra_info=lambda name, default=None: default or ("127.0.0.1", 1))

    async def handler():
        return mode_servers.ProxyConnectionHandler(None, None, writer, options.Options(), ProxyMode.parse("regular"))

    made = asyncio.run(handler())
    assert made.transports[made.client].writer is writer and made.client.error is None
    assert list(inspect.signature(Block.client_connected).parameters) == ["self", "client"]
    assert not inspect.iscoroutinefunction(Block.client_connected)


def test_a_stock_mitmproxy_opens_connections_only_in_the_method_that_is_taken_over():
    opens = re.compile(r"asyncio\.open_connection\(|open_udp_connection\(")
    own = opens.findall(inspect.getsource(proxy_server.ConnectionHandler.open_connection))
    assert own and own == opens.findall(inspect.getsource(proxy_server))
    for kind in (mode_servers.ProxyConnectionHandler, ReplayHandler):
        assert kind.open_connection is proxy_server.ConnectionHandler.open_connection
    assert inspect.iscoroutinefunction(proxy_server.ConnectionHandler.server_event)
    assert events.OpenConnectionCompleted(commands.OpenConnection(Server(address=None)), "why").reply == "why"


def test_the_stock_listeners_can_be_listed_and_started_again():
    addon = Proxyserver()
    assert (addon.listen_addrs(), addon.is_running) == ([], False)
    assert inspect.iscoroutinefunction(addon.setup_servers) and inspect.iscoroutinefunction(addon.servers.update)


def test_the_hooks_that_show_a_flow_have_the_names_that_addons_implement():
    hooks = _hooks.HttpRequestHeadersHook, _hooks.HttpResponseHook, _hooks.HttpErrorHook
    assert [(hook.name, hook("flow").args()) for hook in hooks] == [
        (name, ["flow"]) for name in ("requestheaders", "response", "error")
    ]


@given(st.lists(st.tuples(st.sampled_from([b"a", b"A", b"\xc3\x89", b"\xff"]), st.binary())), st.sampled_from("aAÉé"))
def test_a_header_is_looked_up_as_mitmproxy_would(fields, name):
    headers = http.Headers(fields)
    theirs = super(http.Headers, headers).get_all(name.encode())
    assert headers.get_all(name) == [value.decode("utf-8", "surrogateescape") for value in theirs]
    assert (name in headers, headers.get(name, 7)) == (bool(theirs), Mapping.get(headers, name, 7))
    assert bytes(headers) == b"".join(b"%s: %s\r\n" % field for field in fields)


@given(st.binary(max_size=5), st.integers(0, 7), st.booleans())
def test_a_body_reads_the_same_whether_or_not_it_comes_with_its_head(data, length, is_request):
    head = (b"PUT / HTTP/1.1" if is_request else b"HTTP/1.1 200 OK") + b"\r\nContent-Length: %d\r\n\r\n" % length
    data = data if is_request else data[:length]

    def read(*pieces):
        driver = Driver(codecs.Http1Server) if is_request else asking()
        reports = [report for piece in pieces if piece for report in driver.feed(piece)]
        body = b"".join(getattr(report, "data", b"") for report in reports)
        return body, kinds(reports)[-1], bytes(driver.codec.buf), driver.codec.state.__name__

    assert read(head + data) == read(head, data)
    assert read(head + data)[::2] == (data[:length], data[length:])
