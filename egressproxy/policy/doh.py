"""Recognising DNS over HTTPS, which would let an allowed host resolve, and so carry data to, any name."""

import base64
import re
from urllib.parse import parse_qsl

from egressproxy.policy.paths import readings
from egressproxy.refusal import Refusal, Violation

_MEDIA_TYPE = re.compile(r"application/(?:oblivious-)?dns[-+](?:message|json|udpwireformat)", re.IGNORECASE)
_MAY_ASK = re.compile(r"%|(?:dns|ct|name)=")
# After the id and flags: one question, and no answer or authority records.
_QUERY_COUNTS = b"\0\1\0\0\0\0"


def refusal_for(host: str) -> Refusal:
    return Refusal(Violation.DNS_DEVIATION, f"DNS over HTTPS through {host} is not allowed")


def is_dns_message(media_types: str) -> bool:
    return _MEDIA_TYPE.search(media_types) is not None


def is_dns_query(path: str) -> bool:
    if not _MAY_ASK.search(query := path.partition("?")[2]):
        return False
    parameters = parse_qsl(query)
    if any(name == "dns" and _is_wire_query(value) for name, value in parameters):
        return True
    if any(name == "ct" and is_dns_message(value) for name, value in parameters):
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
