"""Hides injected secrets in what a server sends back.

A secret becomes as many asterisks, so Content-Length and binary framing stay valid.
"""

import json
from collections.abc import Iterable
from urllib.parse import quote

from egressproxy.secrets.encodings import base64_cores


def _echoes(value: bytes) -> set[bytes]:
    """The forms in which servers repeat a header: as it is, in JSON, in a URL, in base64 and in hex."""
    in_json = json.dumps(value.decode(errors="replace"))[1:-1].encode()
    cores = list(base64_cores(value))
    return {
        value,
        in_json,
        in_json.replace(b"/", b"\\/"),
        quote(value).encode(),
        quote(value, safe="").encode(),
        value.hex().encode(),
        value.hex().upper().encode(),
        *cores,
        *(core.replace(b"+", b"-").replace(b"/", b"_") for core in cores),
    }


class Mask:
    def __init__(self, values: Iterable[bytes]) -> None:
        self._forms = sorted({form for value in values for form in _echoes(value)}, key=len, reverse=True)

    def apply(self, data: bytes) -> bytes:
        for form in self._forms:
            data = data.replace(form, b"*" * len(form))
        return data

    def split(self, data: bytes) -> tuple[bytes, bytes]:
        """Masked data that may go on, and an ending that may be the start of a secret and must wait for more."""
        data = self.apply(data)
        cut = len(data)
        for form in self._forms:
            start = data.find(form[0], max(0, len(data) - len(form) + 1), cut)
            while start >= 0 and not form.startswith(data[start:]):
                start = data.find(form[0], start + 1, cut)
            if start >= 0:
                cut = start
        return data[:cut], data[cut:]
