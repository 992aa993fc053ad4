"""The ways in which a server may read a path.

A path is forwarded byte for byte, and servers disagree on `%2f`, `..`, `;`, `\\` and `//`. So a path has a set of
readings, and is allowed only if all of them are.
"""

import re
from functools import lru_cache
from itertools import product
from urllib.parse import unquote

Segments = tuple[str, ...]

_AMBIGUOUS = re.compile(r"[%\\;#]|//|/\.\.?(?:/|\Z)")
_BOTH = (False, True)
MAX_AMBIGUOUS = 8 * 1024
"""A path can have a hundred readings, each of which costs time and memory in proportion to its length."""
_LONGEST_REMEMBERED = 256


def too_long_to_read(path: str) -> bool:
    if len(path) <= MAX_AMBIGUOUS:
        return False
    path = path.partition("?")[0]
    return len(path) > MAX_AMBIGUOUS and _AMBIGUOUS.search(path) is not None


def readings(path: str) -> tuple[Segments, ...]:
    """Decoded segments under each reading. The query is left out, and so is a trailing slash."""
    path = path.partition("?")[0]
    if not _AMBIGUOUS.search(path):
        return (_trimmed(path.split("/")[1:]),)
    return (_short_readings if len(path) <= _LONGEST_REMEMBERED else _long_readings)(path)


def _all_readings(path: str) -> tuple[Segments, ...]:
    once = unquote(path)
    # Each spelling comes with the number of decodings that are still due when it has been split.
    spellings = {(path, 1), (path.replace("%2e", ".").replace("%2E", "."), 1), (once, 0), (unquote(once), 0)}
    for change in (_without_tail, _with_forward_slashes, _without_parameters):
        spellings |= {(change(text), due) for text, due in spellings}
    found: dict[Segments, None] = {}
    for (text, due), merge, resolve in product(sorted(spellings), _BOTH, _BOTH):
        segments = text.split("/")[1:]
        if merge:
            segments = [segment for segment in segments if segment]
        if resolve:
            segments = _without_dots(segments)
        found[_trimmed([unquote(segment) for segment in segments] if due else segments)] = None
    return tuple(found)


_short_readings = lru_cache(maxsize=64)(_all_readings)
# Several checks ask for the same request's path in a row.
_long_readings = lru_cache(maxsize=1)(_all_readings)


def _without_tail(text: str) -> str:
    return re.split("[#\0]", text, maxsplit=1)[0]


def _with_forward_slashes(text: str) -> str:
    return text.replace("\\", "/")


def _without_parameters(text: str) -> str:
    return re.sub(";[^/]*", "", text)


def _without_dots(segments: list[str]) -> list[str]:
    kept: list[str] = []
    for segment in segments:
        if segment == "..":
            del kept[-1:]
        elif segment != ".":
            kept.append(segment)
    return kept


def _trimmed(segments: list[str]) -> Segments:
    return tuple(segments[:-1] if segments and not segments[-1] else segments)
