"""Reads the heads of nearly all HTTP/1.1 messages with one pattern each, to the same result as mitmproxy's parser.

A *plain* head is whole, strictly well-formed and ASCII. Its body has one stated length or there is none, and it keeps
its connection open. Any other head is left to mitmproxy.
"""

import re
import time

from mitmproxy import http

from egressproxy.mitm.shortcuts import unchecked_headers
from egressproxy.net.sockets import MAX_HEAD

_OTHERS = (
    rb"(?:(?!(?i:content-length|transfer-encoding|connection):)[A-Za-z0-9_-]++: [!-~][ -~]*+(?<! )\r\n"
    rb"|(?i:connection: keep-alive)\r\n)*+"
)
_FIELDS = rb"(%s(?:(?i:content-length): (0|[1-9][0-9]{0,17})\r\n%s)?)\r\n" % (_OTHERS, _OTHERS)
_REQUEST = re.compile(rb"(GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS) (/[!-~]*+) HTTP/1\.1\r\n" + _FIELDS)
_RESPONSE = re.compile(rb"HTTP/1\.1 ([2-5][0-9][0-9]) ([!-~][ -~]*+)\r\n" + _FIELDS)
_FIELD = re.compile(rb"([^:]++): ([^\r]++)\r\n")
_NO_BODY = (b"204", b"304")


def request(data: bytes) -> tuple[http.Request, int, int] | None:
    """The request that `data` begins with, the size of its head and that of its body."""
    if not (found := _REQUEST.match(data, 0, MAX_HEAD)):
        return None
    method, path, fields, length = found.groups()
    read = http.Request("", 0, method, b"", b"", path, b"HTTP/1.1", _headers(fields), None, None, time.time(), None)
    return read, found.end(), int(length or 0)


def response(data: bytes, method: bytes) -> tuple[http.Response, int, int] | None:
    """As `request`, for the answer to one with this method."""
    if not (found := _response(data)) or method.upper() == b"CONNECT":
        return None
    status, reason, fields, length = found.groups()
    read = http.Response(b"HTTP/1.1", int(status), reason, _headers(fields), None, None, time.time(), None)
    return read, found.end(), 0 if status in _NO_BODY or method.upper() == b"HEAD" else int(length)


def is_head(data: bytes) -> bool:
    found = _response(data) or _REQUEST.match(data)
    return found is not None and found.end() == len(data)


def is_unchanged(headers: http.Headers) -> bool:
    """Whether these are still the fields of a plain head, which need no other check of their form."""
    return vars(headers).get("plain_fields") is headers.fields


def _response(data: bytes) -> re.Match[bytes] | None:
    found = _RESPONSE.match(data, 0, MAX_HEAD)
    return found if found and (found[4] or found[1] in _NO_BODY) else None


def _headers(fields: bytes) -> http.Headers:
    headers = unchecked_headers(_FIELD.findall(fields))
    vars(headers)["plain_fields"] = headers.fields
    return headers
