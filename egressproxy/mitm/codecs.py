"""mitmproxy's protocol state machines, with limits added and per-stream memory released."""

import re
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

import h2.errors
import h2.events
import h11
from h11._readers import ChunkedReader, ContentLengthReader
from hyperframe.frame import GoAwayFrame, HeadersFrame
from mitmproxy import connection, http
from mitmproxy.net.http import http1
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layers.http import _http1, _http2, _http_h2
from mitmproxy.proxy.layers.http._base import HttpEvent, ReceiveHttp
from mitmproxy.proxy.layers.http._events import (
    ErrorCode,
    RequestData,
    RequestEndOfMessage,
    RequestHeaders,
    RequestProtocolError,
    ResponseData,
    ResponseEndOfMessage,
    ResponseHeaders,
    ResponseProtocolError,
)

from egressproxy.mitm import plain
from egressproxy.net import sloppy
from egressproxy.net.sloppy import MAX_RESPONSE_HEAD
from egressproxy.net.sockets import END_OF_HEAD, MAX_HEAD, HeadTooLarge

Commands = Generator[commands.Command, Any]

MAX_STREAMS = 100
NOT_TAKEN = "it did not take the request"
"""An HTTP/2 origin's word that it has not acted on a request, which is then safe to send again."""
HTTP1_REQUIRED = "it takes this request only over HTTP/1.1"
STARTS_LIKE_HTTP = re.compile(rb"[\r\n]*(?:[A-Za-z][A-Za-z_-]{0,23}(?: [!-~]| ?\Z)|\Z)")
_WHOLE_URL = re.compile(rb"(\S+ [A-Za-z]+://[^/\s]+)(/\S*)( \S+)")
_SIZE_AND_LINE_FEED = re.compile(rb"[0-9A-Fa-f]{1,20}[ \t]*\n")
_QUOTED_BYTES = re.compile(r""":? (?:\[|bytearray\()?b?['"].*""", re.DOTALL)
_FINISHED = ContentLengthReader(0)
# All that the state machines read of mitmproxy's options. None comes from the user.
_OPTIONS = SimpleNamespace(validate_inbound_headers=True, normalize_outbound_headers=True, http2_ping_keepalive=0)


def unquoted(error: str) -> str:
    """A parser's error quotes what it could not read, which may be a secret or part of a body."""
    return _QUOTED_BYTES.sub("", error)


def context(client: connection.Client, server: connection.Server) -> Context:
    made = Context.__new__(Context)
    made.client, made.server, made.options, made.layers = client, server, cast(Any, _OPTIONS), []
    return made


@dataclass
class Unreadable(commands.Command):
    """The client sent something that is not a request."""

    status: int
    reason: str


def _head(buffer: Any, limit: int = MAX_HEAD) -> list[bytes] | None:
    """The lines of a complete head, after any blank ones."""
    while True:
        if len(buffer._data) > limit and not END_OF_HEAD.search(buffer._data, 0, limit):
            raise HeadTooLarge
        lines = buffer.maybe_extract_lines()
        if lines != []:
            return lines and list(map(bytes, lines))


def _request_head(lines: list[bytes]) -> http.Request:
    """mitmproxy refuses a whole URL whose path is not ASCII. Clients send such paths and servers take them."""
    if lines[0].isascii() or not (found := _WHOLE_URL.fullmatch(lines[0])):
        return http1.read_request_head(lines)
    request = http1.read_request_head([found[1] + b"/" + found[3], *lines[1:]])
    request.data.path = found[2]
    return request


class _ChunkedReader(ChunkedReader):
    def __call__(self, buf: Any) -> Any:
        event = super().__call__(buf)
        if event is None and len(buf) > MAX_HEAD:
            raise h11.RemoteProtocolError("a chunk header or trailer is too long")
        # mitmproxy raises on HTTP/1 trailers, so they are dropped.
        return h11.EndOfMessage() if isinstance(event, h11.EndOfMessage) else event


class _ResponseChunks(_ChunkedReader):
    """Takes a bare line feed for the end of a chunk or of its size, as clients do. The chunks are framed anew."""

    def __call__(self, buf: Any) -> Any:
        data = buf._data
        if self._bytes_to_discard == b"\r\n" and data[:1] == b"\n":
            self._bytes_to_discard = b"\n"
        at_a_size = not (self._bytes_in_chunk or self._reading_trailer)
        # A size with an extension is not mended, since parsers disagree on where that line ends.
        if at_a_size and (size := _SIZE_AND_LINE_FEED.match(data, len(self._bytes_to_discard))):
            data.insert(size.end() - 1, ord("\r"))
        return super().__call__(buf)


class _Http1(_http1.Http1Connection):
    """Spares a message with a `plain` head the parser, the framing and the look-ups that others need."""

    _read_plain = _sent_plain = False

    def _handle_event(self, event: events.Event) -> Iterable[commands.Command]:  # type: ignore[override]
        if type(event) is not events.DataReceived:
            return self._send(event) if hasattr(event, "stream_id") else self.state(event)
        data = event.data
        if not self.buf._data and self.state == self.read_headers and (read := self._plain_head(data)):
            head, start, size = read
            self._read_plain = True
            self.buf += data[start:]
            return [ReceiveHttp(head), *self._begin_body(event, size, _ChunkedReader)]
        if not self.buf._data and self.state == self.read_body:
            # The middle of a body of known length skips the parser's buffer, which would copy it three times.
            reader = self.body_reader
            if type(reader) is ContentLengthReader and 0 < len(data) < reader._remaining:
                assert self.stream_id
                reader._remaining -= len(data)
                return (ReceiveHttp(self.ReceiveData(self.stream_id, data)),)
        return super()._handle_event(event)

    def _plain_head(self, data: bytes) -> tuple[HttpEvent, int, int] | None:
        raise NotImplementedError

    def _send(self, event: Any) -> Iterable[commands.Command]:
        kind = type(event)
        if self._sent_plain and event.stream_id == self.stream_id:
            if kind is ResponseData or kind is RequestData:
                return (commands.SendData(self.conn, event.data),) if event.data else ()
            if kind is ResponseEndOfMessage or kind is RequestEndOfMessage:
                return self._end(is_request=kind is RequestEndOfMessage)
        sent: list[Any] = list(self.send(event))
        if kind is ResponseHeaders or kind is RequestHeaders:
            self._sent_plain = plain.is_head(sent[0].data)
        return sent

    def _begin_body(self, event: events.Event, size: int | None, chunks: type[_ChunkedReader]) -> list[Any]:
        """Most bodies are empty or have come with their head, and need no reader."""
        assert self.request and self.stream_id
        self.state = self.read_body
        if size is None or not 0 <= size <= len(self.buf._data) or self.request.data.method.upper() == b"CONNECT":
            self.body_reader = chunks() if size is None else _http1.make_body_reader(size)
            return list(self.read_body(event))
        self.body_reader = _FINISHED
        body = [ReceiveHttp(self.ReceiveData(self.stream_id, bytes(self.buf._extract(size))))] if size else []
        end = ReceiveHttp(self.ReceiveEndOfMessage(self.stream_id))
        return [*body, end, *self._end(is_request=type(self) is Http1Server)]

    def _end(self, *, is_request: bool) -> Iterable[commands.Command]:
        other_is_done = self.response_done if is_request else self.request_done
        if not (other_is_done and self._read_plain and self._sent_plain):
            return self.mark_done(request=is_request, response=not is_request)
        assert self.stream_id
        self.request_done = self.response_done = self._read_plain = self._sent_plain = False
        self.request = self.response = None
        self.stream_id = self.stream_id + 2 if type(self) is Http1Server else None
        self.state = self.read_headers
        return self.state(events.DataReceived(self.conn, b"")) if self.buf._data else ()


class Http1Server(_Http1, _http1.Http1Server):
    def _plain_head(self, data: bytes) -> tuple[HttpEvent, int, int] | None:
        if not (read := plain.request(data)):
            return None
        self.request, start, size = read
        return RequestHeaders(self.stream_id, self.request, size == 0), start, size

    def read_headers(self, event: events.ConnectionEvent) -> Commands:
        self._read_plain = False
        if not isinstance(event, events.DataReceived):
            yield commands.CloseConnection(self.conn)
            return
        try:
            if not STARTS_LIKE_HTTP.match(self.buf._data):
                raise ValueError("these bytes are not HTTP")
            if not (lines := _head(self.buf)):
                return
            self.request = _request_head(lines)
            size = http1.expected_http_body_size(self.request)
        except (ValueError, HeadTooLarge) as error:
            self.state = self.done
            yield Unreadable(431 if isinstance(error, HeadTooLarge) else 400, str(error))
            return
        yield ReceiveHttp(RequestHeaders(self.stream_id, self.request, size == 0))
        yield from self._begin_body(event, size, _ChunkedReader)

    def read_body(self, event: events.Event) -> Commands:
        """mitmproxy closes the connection on a body that it cannot read, and does not say why."""
        found = list(super().read_body(event))
        match found:
            case [*_, commands.CloseConnection(), ReceiveHttp(event=RequestProtocolError(message=message))]:
                if type(event) is events.DataReceived and (self.response is None or self.response.status_code == 100):
                    found[-2], self.state = Unreadable(400, unquoted(message)), self.done
        yield from found

    def forget(self, stream_id: int) -> None:
        pass

    def unsent(self) -> int:
        return 0

    def unparsed(self) -> int:
        return len(self.buf._data)


class Http1Client(_Http1, _http1.Http1Client):
    def _plain_head(self, data: bytes) -> tuple[HttpEvent, int, int] | None:
        if not (self.request and self.stream_id and (read := plain.response(data, self.request.data.method))):
            return None
        self.response, start, size = read
        return ResponseHeaders(self.stream_id, self.response, size == 0), start, size

    def read_headers(self, event: events.ConnectionEvent) -> Commands:
        self._read_plain = False
        if not (isinstance(event, events.DataReceived) and self.request and self.stream_id):
            yield from super().read_headers(event)
            return
        try:
            while True:
                if not (lines := _head(self.buf, MAX_RESPONSE_HEAD)):
                    return
                response = http1.read_response_head(sloppy.response_head(lines, self.request.method == "HEAD"))
                # mitmproxy would take a 100 or 103 for the final response.
                if response.status_code >= 200 or response.status_code == 101:
                    break
            size = http1.expected_http_body_size(self.request, response)
        except (ValueError, HeadTooLarge) as error:
            yield commands.CloseConnection(self.conn)
            message = f"its response is not valid HTTP: {str(error)[:200]}"
            if isinstance(error, HeadTooLarge):
                message = f"its response's head is larger than the limit of {MAX_RESPONSE_HEAD >> 10} KiB"
            yield ReceiveHttp(ResponseProtocolError(self.stream_id, message, ErrorCode.RESPONSE_VALIDATION_FAILED))
            return
        self.response = response
        yield ReceiveHttp(ResponseHeaders(self.stream_id, response, size == 0))
        yield from self._begin_body(event, size, _ResponseChunks)

    def has_room(self) -> bool:
        return self.stream_id is None

    def forget(self, stream_id: int) -> None:
        pass

    def unsent(self) -> int:
        return 0


def _unsent(codec: _http2.Http2Connection) -> int:
    """Bytes that wait for the peer's flow-control window, which mitmproxy would let grow without limit."""
    buffers = codec.h2_conn.stream_buffers
    return sum(len(chunk.data) for queue in buffers.values() for chunk in queue) if buffers else 0


@dataclass
class _Retiring(h2.events.Event):
    last_stream_id: int


class _Tolerant(_http_h2.BufferedH2Connection):
    def _receive_goaway_frame(self, frame: Any) -> Any:
        """h2 takes any GOAWAY for the end. One with no error means only that no new stream may start."""
        if frame.error_code or not (self.open_outbound_streams or self.open_inbound_streams):
            return super()._receive_goaway_frame(frame)
        return [], [_Retiring(frame.last_stream_id)]

    def _receive_headers_frame(self, frame: Any) -> Any:
        frames, found = super()._receive_headers_frame(frame)
        if found and type(found[0]) is h2.events.ResponseReceived and found[0].headers[0][1] in (b"204", b"304"):
            # h2 would hold the empty body against a length that describes another response.
            self.streams[frame.stream_id]._expected_content_length = 0
        return frames, found


def _make_tolerant(codec: _http2.Http2Connection, mend: Callable[[Any], list[sloppy.Field]]) -> None:
    connection: Any = codec.h2_conn
    connection.__class__ = _Tolerant
    decode = connection.decoder.decode
    connection.decoder.decode = lambda data, raw: mend(decode(data, raw))
    # The table holds methods that were bound when the connection was made.
    table: dict[Any, Any] = connection._frame_dispatch_table
    table[GoAwayFrame], table[HeadersFrame] = connection._receive_goaway_frame, connection._receive_headers_frame


class Http2Server(_http2.Http2Server):
    unsent = _unsent

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        _make_tolerant(self, sloppy.http2_request_fields)

    def handle_h2_event(self, event: Any) -> Generator[commands.Command, Any, bool]:
        if type(event) is _Retiring:
            return False
        return (yield from super().handle_h2_event(event))

    def waits(self, stream_id: int) -> bool:
        """Whether some of this stream's response waits for the client's window."""
        return bool(self.h2_conn.stream_buffers.get(stream_id))

    def forget(self, stream_id: int) -> None:
        self.streams.pop(stream_id, None)

    def unparsed(self) -> int:
        return 0

    def go_away(self) -> bytes:
        """Names the last request that was seen, so that the client can safely send any later one elsewhere."""
        self.h2_conn.close_connection()
        return self.h2_conn.data_to_send()


class Http2Client(_http2.Http2Client):
    unsent = _unsent
    provisional_max_concurrency = MAX_STREAMS
    _retiring = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        _make_tolerant(self, sloppy.http2_response_fields)
        self.h2_conn.decoder.max_header_list_size = MAX_RESPONSE_HEAD

    def has_room(self) -> bool:
        """Without room, mitmproxy would queue the whole request in memory."""
        limit = min(MAX_STREAMS, self.h2_conn.remote_settings.max_concurrent_streams)
        return not self._retiring and self.h2_conn.open_outbound_streams < limit

    def forget(self, stream_id: int) -> None:
        if (ours := self.our_stream_id.pop(stream_id, None)) is not None:
            del self.their_stream_id[ours]
            self.streams.pop(ours, None)

    def handle_h2_event(self, event: Any) -> Generator[commands.Command, Any, bool]:
        stream_id = getattr(event, "stream_id", None)
        if stream_id and stream_id not in self.their_stream_id:
            if length := getattr(event, "flow_controlled_length", 0):
                self.h2_conn.acknowledge_received_data(length, stream_id)
            return False
        if getattr(event, "error_code", None) == h2.errors.ErrorCodes.HTTP_1_1_REQUIRED:
            if not stream_id:
                yield from self.close_connection(HTTP1_REQUIRED)
                return True
            yield ReceiveHttp(ResponseProtocolError(stream_id, HTTP1_REQUIRED, ErrorCode.HTTP_1_1_REQUIRED))
            return False
        if type(event) is _Retiring:
            self._retiring = True
            untaken = [ours for ours in self.streams if ours > event.last_stream_id]
        elif type(event) is h2.events.StreamReset and event.error_code == h2.errors.ErrorCodes.REFUSED_STREAM:
            untaken = [event.stream_id]
        else:
            return (yield from super().handle_h2_event(event))
        for ours in untaken:
            yield ReceiveHttp(ResponseProtocolError(ours, NOT_TAKEN, ErrorCode.GENERIC_SERVER_ERROR))
        return False
