"""The part of a file that a Range header asks for."""

import re

_RANGE = re.compile(r"bytes=\s*(\d{0,19})-(\d{0,19})\s*", re.ASCII | re.IGNORECASE)


def requested_span(header: str | None, size: int) -> range | None:
    """The bytes to send: None for the whole file, and an empty range when none of them exist.

    A server may ignore a Range header, so several ranges or a malformed one get the whole file.
    """
    found = _RANGE.fullmatch(header or "")
    if not found or not any(found.groups()):
        return None
    first, last = found.groups()
    if not first:
        return range(max(size - int(last), 0), size)
    if last and int(last) < int(first):
        return None
    return range(int(first), min(int(last) + 1, size) if last else size)
