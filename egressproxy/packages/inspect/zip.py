"""A strict zip reader.

pip reads the central directory at the end of the file, while uv streams the local headers from its start. This reader
accepts an archive only if both see the same files: every byte belongs to exactly one listed entry, the two headers of
an entry agree, and each compressed stream ends where its header says. It keeps one number per entry in memory.
"""

import os
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

from egressproxy.packages.inspect.limits import Budget, Malformed, quoted
from egressproxy.packages.inspect.streams import inflate, pieces

_END = struct.Struct("<4s4H2LH")
_LOCATOR64 = struct.Struct("<4sLQL")
_END64 = struct.Struct("<4sQ2H2L4Q")
_CENTRAL = struct.Struct("<4s6H3L5H2L")
_LOCAL = struct.Struct("<4s5H3L2H")
_END_MAGIC = b"PK\x05\x06"
_STORED, _DEFLATED = 0, 8
_ENCRYPTED, _HAS_DESCRIPTOR = 0x41, 0x08
_ZIP64_FIELD, _UNICODE_PATH_FIELD = 0x0001, 0x7075
_IN_ZIP64 = 0xFFFFFFFF


@dataclass(frozen=True)
class Member:
    name: str
    raw_name: bytes
    method: int
    crc: int
    compressed_size: int
    size: int
    offset: int

    @property
    def is_folder(self) -> bool:
        return self.name.endswith("/")


class Archive:
    def __init__(self, file: BinaryIO, budget: Budget) -> None:
        self._file = file
        self._budget = budget
        self._count, self._directory, self._directory_end = self._read_end()
        budget.entries(self._count)

    def members(self) -> Iterator[Member]:
        """The central directory alone, without checking any content."""
        return (member for _, member in self._listing())

    def read(self, keep: Callable[[Member], int]) -> Iterator[tuple[Member, bytes]]:
        """Check the whole archive, yielding each member with as many of its first bytes as `keep` asks for."""
        order = []
        for position, member in self._listing():
            self._budget.expand(member.size)
            order.append(member.offset << 64 | position)
        order.sort()
        expected = 0
        for index, key in enumerate(order):
            member, _ = self._central_header(key & (1 << 64) - 1)
            if member.offset != expected:
                raise Malformed(f"{quoted(member.name)} overlaps another entry or follows data that is not listed")
            expected = min(order[index + 1] >> 64, self._directory) if index + 1 < len(order) else self._directory
            yield member, self._check(member, expected, min(keep(member), member.size))
        if expected != self._directory:
            raise Malformed("the archive holds data that its directory does not list")

    def _take(self, count: int) -> bytes:
        data = self._file.read(count)
        if len(data) != count:
            raise Malformed("the archive is truncated")
        return data

    def _read_end(self) -> tuple[int, int, int]:
        tail_start = max(0, self._file.seek(0, os.SEEK_END) - _END.size - 0xFFFF)
        self._file.seek(tail_start)
        tail = self._file.read()
        found = tail.rfind(_END_MAGIC, 0, max(0, len(tail) - _END.size + len(_END_MAGIC)))
        if found < 0:
            raise Malformed("the file is truncated or is not a zip archive: it has no central directory")
        _, disk, first_disk, here, count, size, start, comment = _END.unpack_from(tail, found)
        if found + _END.size + comment != len(tail) or _END_MAGIC in tail[found + _END.size :]:
            raise Malformed("more data follows the end of the zip archive, or its comment is cut short")
        if disk not in (0, 0xFFFF) or first_disk not in (0, 0xFFFF) or here != count:
            raise Malformed("the zip archive spans several disks")
        end = tail_start + found
        if end >= _LOCATOR64.size + _END64.size:
            self._file.seek(end - _LOCATOR64.size - _END64.size)
            magic, length, *_, here64, count64, size64, start64 = _END64.unpack(self._take(_END64.size))
            locator, _, pointer, _ = _LOCATOR64.unpack(self._take(_LOCATOR64.size))
            if locator == b"PK\x06\x07":
                end -= _LOCATOR64.size + _END64.size
                if (
                    (magic, length, pointer, here64) != (b"PK\x06\x06", _END64.size - 12, end, count64)
                    or count not in (count64, 0xFFFF)
                    or size not in (size64, _IN_ZIP64)
                    or start not in (start64, _IN_ZIP64)
                ):
                    raise Malformed("the zip archive's two end records disagree")
                count, size, start = count64, size64, start64
        if start + size != end:
            raise Malformed("the central directory is not where the end record says: data was added or removed")
        return count, start, end

    def _listing(self) -> Iterator[tuple[int, Member]]:
        position = self._directory
        for _ in range(self._count):
            member, following = self._central_header(position)
            yield position, member
            position = following
        if position != self._directory_end:
            raise Malformed("the central directory holds another number of entries than the end record says")

    def _central_header(self, position: int) -> tuple[Member, int]:
        self._file.seek(position)
        fields = _CENTRAL.unpack(self._take(_CENTRAL.size))
        magic, _, _, flags, method, _, _, crc, compressed, size, name_size, extra_size, comment, *_, offset = fields
        if magic != b"PK\x01\x02":
            raise Malformed(f"the central directory is corrupt at byte {position:,}")
        raw_name = self._take(name_size)
        name = raw_name.decode("utf-8", "replace")
        if not name or "\0" in name or name_size > self._budget.limits.max_name_bytes:
            raise Malformed(f"the name {quoted(name)} is empty, is too long or holds a NUL byte")
        if flags & _ENCRYPTED or method not in (_STORED, _DEFLATED):
            raise Malformed(f"{quoted(name)} is encrypted, or is compressed with something other than deflate")
        size, compressed, offset = self._with_extra(self._take(extra_size), raw_name, [size, compressed, offset])
        following = position + _CENTRAL.size + name_size + extra_size + comment
        return Member(name, raw_name, method, crc, compressed, size, offset), following

    def _with_extra(self, extra: bytes, raw_name: bytes, numbers: list[int]) -> list[int]:
        """Replace the numbers that did not fit their header with those in its zip64 field."""
        name = quoted(raw_name.decode("utf-8", "replace")) if extra else ""
        offset = count = 0
        wide = None
        while offset + 4 <= len(extra):
            kind, size = struct.unpack_from("<2H", extra, offset)
            data = extra[offset + 4 : offset + 4 + size]
            offset, count = offset + 4 + size, count + 1
            if len(data) != size or count > 32 or (kind == _ZIP64_FIELD and wide is not None):
                raise Malformed(f"{name} has corrupt or repeated extra fields")
            if kind == _UNICODE_PATH_FIELD and data[5:] != raw_name:
                raise Malformed(f"{name} has a second name, which only some clients would use")
            if kind == _ZIP64_FIELD:
                wide = data
        for index, number in enumerate(numbers):
            if number == _IN_ZIP64 and wide is not None:
                if len(wide) < 8:
                    raise Malformed(f"{name} has a zip64 field that is too short")
                numbers[index], wide = int.from_bytes(wide[:8], "little"), wide[8:]
        return numbers

    def _check(self, member: Member, end: int, keep: int) -> bytes:
        name = quoted(member.name)
        self._file.seek(member.offset)
        magic, _, flags, method, _, _, crc, compressed, size, name_size, extra_size = _LOCAL.unpack(
            self._take(_LOCAL.size)
        )
        if (magic, method, flags & _ENCRYPTED) != (b"PK\x03\x04", member.method, 0):
            raise Malformed(f"the two headers of {name} disagree")
        if self._take(name_size) != member.raw_name:
            raise Malformed(f"{name} has another name in its local header, which only some clients would use")
        size, compressed = self._with_extra(self._take(extra_size), member.raw_name, [size, compressed])
        unset = (0,) if flags & _HAS_DESCRIPTOR else ()
        for local, central in (crc, member.crc), (size, member.size), (compressed, member.compressed_size):
            if local not in (central, *unset):
                raise Malformed(f"the two headers of {name} disagree")
        spare = end - member.offset - _LOCAL.size - name_size - extra_size - member.compressed_size
        if spare not in ((12, 16, 20, 24) if flags & _HAS_DESCRIPTOR else (0,)):
            raise Malformed(f"{name} overlaps another entry or is followed by data that is not listed")
        head = self._content(member, keep)
        if spare and self._take(spare) != _descriptor(member, spare):
            raise Malformed(f"the two headers of {name} disagree")
        return head

    def _content(self, member: Member, keep: int) -> bytes:
        if keep:
            self._budget.parse(member.name, keep)
        source = pieces(self._file, member.compressed_size)
        head = bytearray()
        size = crc = 0
        # Some writers mark an empty entry as deflated and store no stream for it.
        for piece in inflate(source, gzip=False) if member.method == _DEFLATED and member.compressed_size else source:
            size += len(piece)
            if size > member.size:
                break
            crc = zlib.crc32(piece, crc)
            head += piece[: keep - len(head)]
        if (size, crc) != (member.size, member.crc):
            raise Malformed(f"{quoted(member.name)} does not match its size or checksum")
        return bytes(head)


def _descriptor(member: Member, length: int) -> bytes | None:
    """The record after a streamed entry, in the one of its four forms that has this length."""
    wide = length >= 20
    if not wide and max(member.size, member.compressed_size) > _IN_ZIP64:
        return None
    body = struct.pack("<L2Q" if wide else "<3L", member.crc, member.compressed_size, member.size)
    return body if len(body) == length else b"PK\x07\x08" + body
