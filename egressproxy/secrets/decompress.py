"""Decompression of a stream in pieces of bounded size, for the codings that HTTP clients use."""

import zlib
from collections.abc import Callable, Iterator
from typing import Protocol

PIECE = 256 * 1024


class Undecodable(Exception):
    """The data is not what its coding says, or the coding is unknown."""


class Decompressor(Protocol):
    def feed(self, data: bytes) -> Iterator[bytes]: ...

    @property
    def complete(self) -> bool:
        """Whether the data so far ends where a stream may end."""


class Inflater:
    """One gzip, zlib or raw deflate stream. What follows its end is left in `unused`."""

    def __init__(self, window: int = zlib.MAX_WBITS | 16) -> None:
        self._zlib = zlib.decompressobj(window)

    @property
    def complete(self) -> bool:
        return self._zlib.eof

    @property
    def unused(self) -> bytes:
        return self._zlib.unused_data

    def feed(self, data: bytes) -> Iterator[bytes]:
        try:
            while not self._zlib.eof and (piece := self._zlib.decompress(data, PIECE)):
                data = self._zlib.unconsumed_tail
                yield piece
        except zlib.error:
            raise Undecodable("damaged gzip or deflate data") from None


class _Zstd:
    def __init__(self) -> None:
        from backports import zstd

        # 8 MiB is the largest window that HTTP's zstd coding allows.
        self._zstd = zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 23})
        self._error = zstd.ZstdError

    @property
    def complete(self) -> bool:
        return self._zstd.eof

    @property
    def unused(self) -> bytes:
        return self._zstd.unused_data

    def feed(self, data: bytes) -> Iterator[bytes]:
        try:
            while not self._zstd.eof and (data or not self._zstd.needs_input):
                yield self._zstd.decompress(data, PIECE)
                data = b""
        except self._error:
            raise Undecodable("damaged zstd data") from None


class _Members:
    """Streams laid end to end, which receivers read as one."""

    def __init__(self, member: Callable[[bytes], Inflater | _Zstd]) -> None:
        self._member = member
        self._current: Inflater | _Zstd | None = None

    @property
    def complete(self) -> bool:
        return self._current is None

    def feed(self, data: bytes) -> Iterator[bytes]:
        while data:
            self._current = self._current or self._member(data)
            yield from self._current.feed(data)
            if not self._current.complete:
                return
            data, self._current = self._current.unused, None
            # An empty piece lets the caller count the work of a member that held nothing.
            yield b""


class _Brotli:
    def __init__(self) -> None:
        import brotli

        self._brotli = brotli.Decompressor()
        self._error = brotli.error

    @property
    def complete(self) -> bool:
        return bool(self._brotli.is_finished())

    def feed(self, data: bytes) -> Iterator[bytes]:
        try:
            while piece := self._brotli.process(data, output_buffer_limit=PIECE):
                data = b""
                yield piece
        except self._error:
            raise Undecodable("damaged brotli data") from None


def codings(content_encoding: str) -> list[str]:
    """The codings to undo, outermost first."""
    names = (name.strip().lower() for name in reversed(content_encoding.split(",")))
    return [name for name in names if name not in ("", "identity", "chunked", "aws-chunked", "utf-8", "utf8")]


def decompressor(coding: str) -> Decompressor:
    match coding:
        case "gzip" | "x-gzip":
            return _Members(lambda _: Inflater())
        case "deflate":
            # Clients disagree on whether deflate has a zlib header, whose low four bits are 8.
            return _Members(lambda data: Inflater(zlib.MAX_WBITS if data[0] & 0x0F == 8 else -zlib.MAX_WBITS))
        case "zstd":
            return _Members(lambda _: _Zstd())
        case "br":
            return _Brotli()
    raise Undecodable("an unknown content encoding")
