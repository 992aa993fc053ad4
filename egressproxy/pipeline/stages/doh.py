"""DNS over HTTPS would let an allowed host resolve, and so carry data to, any name."""

import base64
import re
from urllib.parse import parse_qsl

from egressproxy.pipeline.exchange import Exchange
from egressproxy.pipeline.stage import Stage
from egressproxy.policy.paths import readings
from egressproxy.refusal import Refusal, Violation

_MEDIA_TYPE = re.compile(r"application/(?:oblivious-)?dns[-+](?:message|json|udpwireformat)", re.IGNORECASE)
# After the id and flags: one question, and no answer or authority records.
_QUERY_COUNTS = b"\0\1\0\0\0\0"


class NoDnsOverHttps(Stage):
    def screen(self, ex: Exchange) -> None:
        if not ex.is_tunnel and is_dns_query(
            ex.target.path, f"{ex.headers.get('content-type')} {ex.headers.get('accept')}"
        ):
            _refuse(ex)

    def response(self, ex: Exchange) -> None:
        if ex.response_headers and _MEDIA_TYPE.search(ex.response_headers.get("content-type")):
            _refuse(ex)


def _refuse(ex: Exchange) -> None:
    ex.refuse(Refusal(Violation.DNS_DEVIATION, f"DNS over HTTPS through {ex.target.host} is not allowed"))


def is_dns_query(path: str, media_types: str = "") -> bool:
    if _MEDIA_TYPE.search(media_types):
        return True
    if "?" not in path:
        return False
    parameters = parse_qsl(path.partition("?")[2])
    if any(name == "dns" and _is_wire_query(value) for name, value in parameters):
        return True
    if any(name == "ct" and _MEDIA_TYPE.search(value) for name, value in parameters):
        return True
    # The JSON form. Only these exact paths, since `/resolve` is an ordinary word deeper in an API.
    return any(name == "name" for name, _ in parameters) and any(
        segments == ("resolve",) or segments[-1:] == ("dns-query",) for segments in readings(path)
    )


def _is_wire_query(encoded: str) -> bool:
    try:
        return base64.urlsafe_b64decode(encoded[:16])[4:10] == _QUERY_COUNTS
    except ValueError:
        return False
