"""Faster equivalents of what mitmproxy and h2 do for every message. Importing this module puts them in place."""

import itertools
import uuid
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from hyperframe.frame import DataFrame
from mitmproxy import flow, http
from mitmproxy.net.http.http1 import read


def unchecked_headers(fields: Iterable[tuple[bytes, bytes]]) -> http.Headers:
    """For fields that are known to be bytes, which mitmproxy would check one by one."""
    headers = http.Headers.__new__(http.Headers)
    headers.fields = tuple(fields)
    return headers


def _get_all(self: http.Headers, name: str | bytes) -> list[str]:
    wanted = (name.encode("utf-8", "surrogateescape") if isinstance(name, str) else name).lower()
    return [value.decode("utf-8", "surrogateescape") for key, value in self.fields if key.lower() == wanted]


def _get(self: http.Headers, name: str | bytes, default: Any = None) -> Any:
    values = _get_all(self, name)
    return ", ".join(values) if values else default


# The parsers look up twenty names a request. mitmproxy calls a function for each field, and raises for each miss.
_headers: Any = http.Headers
_headers.get_all, _headers.get = _get_all, _get
_headers.__contains__ = lambda self, name: bool(_get_all(self, name))
_headers.__bytes__ = lambda self: b"\r\n".join([*map(b": ".join, self.fields), b""])
read.Headers = unchecked_headers  # type: ignore[assignment, attr-defined]
# A debugging aid that `python -O` leaves out too: it checks the Python type of each field, for 8% of a request's time.
http.MessageData.__post_init__ = lambda self: None  # type: ignore[method-assign]
# A flow's id need only be unique, and drawing a random one costs a system call.
_ids = map(f"{str(uuid.uuid4())[:24]}{{:012x}}".format, itertools.count())
flow.uuid = SimpleNamespace(uuid4=_ids.__next__)  # type: ignore[assignment, attr-defined]
# h2 describes each frame for a log that is off, and spells out its whole payload in hexadecimal to do so.
DataFrame._body_repr = lambda self: f"{len(self.data)} bytes"  # type: ignore[method-assign, attr-defined]
