"""Decompression in small pieces, of exactly one stream."""

import bz2
import lzma
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from egressproxy.packages.inspect.limits import MIB, Malformed

CHUNK = 256 * 1024


def pieces(file: BinaryIO, count: int | None = None) -> Iterator[bytes]:
    """The next `count` bytes of a file, or all that are left."""
    while count is None or count > 0:
        piece = file.read(CHUNK if count is None else min(CHUNK, count))
        if not piece:
            if count is None:
                return
            raise Malformed("the archive is truncated")
        if count is not None:
            count -= len(piece)
        yield piece


def inflate(source: Iterator[bytes], *, gzip: bool) -> Iterator[bytes]:
    inflater = zlib.decompressobj(zlib.MAX_WBITS + 16 if gzip else -zlib.MAX_WBITS)
    while not inflater.eof:
        piece = inflater.unconsumed_tail or next(source, b"")
        try:
            output = inflater.decompress(piece, CHUNK)
        except zlib.error as error:
            raise Malformed(f"the compressed data is corrupt ({error})") from error
        if output:
            yield output
        elif not piece and not inflater.eof:
            raise Malformed("the archive is truncated")
    _expect_end(inflater.unused_data, source, padded=gzip)


def decompress(file: BinaryIO, compression: str) -> Iterator[bytes]:
    """The content of a `gzip`, `bzip2` or `xz` file, or of one with `none`."""
    source = pieces(file)
    if compression == "gzip":
        return inflate(source, gzip=True)
    if compression == "none":
        return source
    return _unpack(
        source, bz2.BZ2Decompressor() if compression == "bzip2" else lzma.LZMADecompressor(memlimit=80 * MIB)
    )


def _unpack(source: Iterator[bytes], unpacker: bz2.BZ2Decompressor | lzma.LZMADecompressor) -> Iterator[bytes]:
    while not unpacker.eof:
        piece = b""
        if unpacker.needs_input and not (piece := next(source, b"")):
            raise Malformed("the archive is truncated")
        try:
            output = unpacker.decompress(piece, CHUNK)
        except (OSError, lzma.LZMAError) as error:
            raise Malformed(f"the compressed data is corrupt ({error})") from error
        if output:
            yield output
    _expect_end(unpacker.unused_data, source, padded=True)


def _expect_end(unused: bytes, source: Iterator[bytes], *, padded: bool) -> None:
    """Some clients stop at the end of the first stream and others read on, so nothing may follow it."""
    filler = b"\0" if padded else b""
    if unused.strip(filler) or any(piece.strip(filler) for piece in source):
        raise Malformed("more data follows the end of the compressed stream, and only some clients would read it")
