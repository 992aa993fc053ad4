"""Headers, and the answers that the proxy gives itself."""

import json
from collections.abc import AsyncIterator, Iterable, Iterator
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from egressproxy.refusal import Refusal
from egressproxy.text import shorten


class Headers:
    """Names and values in order, as Latin-1 text so that every byte survives. Look-ups ignore case."""

    __slots__ = ("_values", "pairs")

    def __init__(self, pairs: Iterable[tuple[str, str]] = ()) -> None:
        self._fill(list(pairs))

    def _fill(self, pairs: list[tuple[str, str]]) -> None:
        self.pairs = pairs
        """Replaced by each change, never altered, so a reference to it is a snapshot."""
        self._values = {name.lower(): value for name, value in pairs}

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return iter(self.pairs)

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._values

    def get(self, name: str, default: str = "") -> str:
        """A repeated header's values are joined by commas."""
        name = name.lower()
        if name not in self._values:
            return default
        return self._values[name] if len(self._values) == len(self.pairs) else ", ".join(self.get_all(name))

    def get_all(self, name: str) -> list[str]:
        name = name.lower()
        if len(self._values) == len(self.pairs):
            return [self._values[name]] if name in self._values else []
        return [value for key, value in self.pairs if key.lower() == name]

    def among(self, names: Iterable[str]) -> AbstractSet[str]:
        """Those of these lower-case names that are present."""
        return self._values.keys() & names

    def copy(self) -> "Headers":
        other = Headers.__new__(Headers)
        other.pairs, other._values = self.pairs, self._values
        return other

    def set(self, name: str, value: str) -> None:
        self.remove(name)
        self._fill([*self.pairs, (name, value)])

    def remove(self, *names: str) -> None:
        if present := self.among(map(str.lower, names)):
            self._fill([pair for pair in self.pairs if pair[0].lower() not in present])


@dataclass(slots=True)
class Reply:
    status: int
    headers: list[tuple[str, str]] = field(default_factory=list)
    body: bytes | AsyncIterator[bytes] = b""
    """An iterator is read as fast as the client takes it, and closed. A Content-Length of your own is kept."""
    reason: str = ""

    @property
    def phrase(self) -> str:
        return self.reason or (HTTPStatus(self.status).phrase if self.status in HTTPStatus else "")

    def closing(self) -> bytes:
        """As the last HTTP/1.1 response on a connection."""
        return self.wire([("Connection", "close")])

    def wire(self, extra: Iterable[tuple[str, str]] = ()) -> bytes:
        assert isinstance(self.body, bytes)
        pairs = [*self.headers, ("Content-Length", str(len(self.body))), *extra]
        head = "".join(f"{name}: {value}\r\n" for name, value in pairs)
        return f"HTTP/1.1 {self.status} {self.phrase}\r\n{head}\r\n".encode("latin-1") + self.body


def one_line(text: str, limit: int = 400) -> str:
    """Safe in a status line and in a quoted header value."""
    return shorten("".join(c if " " <= c <= "~" and c != "\\" else "?" for c in text.replace('"', "'")), limit)


def problem(status: int, error_type: str, title: str, detail: str, **members: Any) -> Reply:
    """Clients show different parts of an error, so the reason is in each: status line, headers and body."""
    label = members.get("violation_type")
    line = one_line(f"Blocked by egressproxy ({label}): {detail}" if label else f"egressproxy: {detail}")
    kind = f"urn:egressproxy:{label or error_type}"
    body = {"type": kind, "title": title, "status": status, "detail": detail, "error": line, **members}
    headers = [
        ("Content-Type", "application/problem+json"),
        ("Proxy-Status", f'egressproxy; error={error_type}; details="{one_line(detail)}"'),
        ("Cache-Control", "no-store"),
    ]
    return Reply(status, headers, json.dumps(body).encode() + b"\n", line)


def refusal_reply(refusal: Refusal, detail: str, status: int | None = None, **names: str | None) -> Reply:
    return problem(
        status or refusal.status,
        "http_request_denied",
        refusal.title,
        detail,
        violation_type=refusal.violation.value,
        rule=refusal.rule,
        **names,
        remediation=refusal.remediation,
    )


def error_reply(status: int, detail: str, **names: str | None) -> Reply:
    kinds = {502: "destination_unavailable", 503: "connection_limit_reached", 504: "connection_timeout"}
    return problem(status, kinds.get(status, "http_request_error"), HTTPStatus(status).phrase, detail, **names)


def challenge() -> Reply:
    detail = "a request needs the proxy login of a call; if the policy has a `default` tool, default:default will do"
    reply = problem(407, "http_request_denied", "Proxy credential required", detail)
    reply.headers.append(("Proxy-Authenticate", 'Basic realm="egressproxy"'))
    return reply
