"""Calls and their credentials.

A token is a random key with its HMAC. What it stands for is in the shared state, under the key alone, so the store
holds nothing that could be used as a credential, and a forged token costs no look-up.
"""

import asyncio
import base64
import hmac
import os
import platform
import time
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import batched
from typing import Any

from egressproxy.calls.accounts import owner_of
from egressproxy.calls.ancestry import fingerprint
from egressproxy.calls.identity import SKIPPING_USER, USER, Caller
from egressproxy.errors import EgressError
from egressproxy.files import locked, write_atomic
from egressproxy.refusal import Refusal, Refused, Violation
from egressproxy.state import State
from egressproxy.store.shared import Shared
from egressproxy.trace.record import Record
from egressproxy.trace.who import Who, checked_labels
from egressproxy.trace.writer import Trace

SPACE = "calls"
MAX_NAME = 512
_KEY_BYTES, _MAC_BYTES = 12, 18
_EXPIRED_KEPT = 3600
_AGENT_TOOL = "agent"
_CLOSED_AT_ONCE = 256
_MAX_HEADER = 256
"""Far above any header of ours. A longer one must not get into the cache."""


@dataclass(frozen=True)
class OpenCall:
    key: str
    token: str = field(repr=False)
    tool: str
    call_id: str
    session: str | None


class Calls:
    def __init__(self, state: State, shared: Shared, trace: Trace) -> None:
        self._shared, self._trace = shared, trace
        self._secret = _secret(state)
        self._node = _node()
        self._key_in_cached = lru_cache(maxsize=4096)(self._key_in)
        self.after_close = 0.0
        """How long a closed call keeps its identity. The policy sets it."""
        self.among_workers = False
        """Whether other processes serve the same listening socket."""

    async def open(
        self,
        tool: str,
        call_id: str | None = None,
        session: str | None = None,
        *,
        ttl: float | None = None,
        owner: int | None = None,
        summary: str | None = None,
        standing: bool = False,
        candidates: Sequence[str] = (),
        who: Who | None = None,
        opened_by: str | None = None,
        local: bool = True,
        **details: Any,
    ) -> OpenCall:
        """Open a call that ends after `ttl`, when the process `owner` exits, or when it is closed.

        A `standing` credential proves a tool but no single call, so its records have no call id. `details` are stored
        with the call in the trace. Without `who`, the call is that of whoever launched its session.
        """
        for name, value in (("tool", tool), ("call_id", call_id), ("session", session)):
            if value is not None and not (0 < len(value) <= MAX_NAME and value.isprintable()):
                raise EgressError(f"The {name} must be 1 to {MAX_NAME} printable characters.")
        who = who or self.whose({"session": session})
        redact = self._trace.redactor.text
        labels = {redact(name): redact(value) for name, value in checked_labels(who.labels).items()}
        whose = Who(who.user and redact(who.user), who.user_source, labels).fields() | {"opened_by": opened_by}
        raw = os.urandom(_KEY_BYTES)
        key = raw.hex()
        call = OpenCall(key, _encode(raw + self._mac(raw)), tool, call_id or f"call_{os.urandom(6).hex()}", session)
        names = {"tool": tool, "call_id": call.call_id, "session": session}
        entry = (
            names
            | whose
            | {
                "node": self._node,
                "remote": not local,
                "standing": standing,
                "candidates": list(candidates),
                "expires": None if ttl is None else time.time() + ttl,
                "owner": None if owner is None else [self._node, owner, fingerprint(owner)],
            }
        )
        about = {"summary": summary, "standing": standing or None, "remote": not local or None}
        await self._trace.event("call", key, details | names | whose | self._trace.stamp(whose) | about)
        await self._shared.put(SPACE, key, entry, None if ttl is None else ttl + _EXPIRED_KEPT)
        return call

    def open_calls(
        self, call_id: str | None = None, session: str | None = None, *, key: str | None = None
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        """Keys and entries of the calls that are neither closed nor expired."""
        found: Iterable[tuple[str, Any]]
        if key is not None:
            found = [(key, entry)] if (entry := self._shared.get(SPACE, key)) else []
        elif call_id is not None:
            found = self._shared.group(SPACE, _open_id, call_id)
        elif session is not None:
            found = self._shared.group(SPACE, _open_session, session)
        else:
            found = self._shared.items(SPACE)
        for one, entry in found:
            if call_id in (None, entry["call_id"]) and session in (None, entry["session"]) and _is_open(entry):
                yield one, entry

    async def close(self, *keys: str) -> bool:
        """Whether any of them was not closed yet."""
        closed = False
        for batch in batched(keys, _CLOSED_AT_ONCE):
            found = {key: one for key in batch if (one := self._shared.get(SPACE, key)) and "closed" not in one}
            if found:
                ended = {key: one | {"closed": time.time()} for key, one in found.items()}
                await self._shared.put_many(SPACE, ended, self.after_close + _EXPIRED_KEPT)
                await asyncio.gather(*(self._record_end(key, one) for key, one in found.items()))
                closed = True
        return closed

    async def _record_end(self, key: str, entry: dict[str, Any]) -> None:
        await self._trace.event("call_end", key, {name: entry[name] for name in ("tool", "call_id", "session")})

    async def close_orphans(self) -> None:
        """Close the calls whose process on this machine is gone. Each process is looked at once."""
        for owner in list(self._shared.groups(SPACE, _open_owner)):
            assert isinstance(owner, tuple)
            node, pid, started = owner
            if node == self._node and (started is None or fingerprint(pid) != started):
                await self.close(*(key for key, _ in self._shared.group(SPACE, _open_owner, owner)))

    def owners_here(self) -> set[int]:
        """The processes on this machine that hold open calls."""
        owners = (owner for owner in self._shared.groups(SPACE, _open_owner) if isinstance(owner, tuple))
        return {
            owner[1]
            for owner in owners
            if owner[0] == self._node and any(_is_open(one) for _, one in self._shared.group(SPACE, _open_owner, owner))
        }

    def opened_here(self, entry: dict[str, Any]) -> bool:
        return entry.get("node") == self._node

    def reissue(self, key: str, opened_by: str) -> OpenCall | None:
        """A call with its token again, for whoever opened it and while that token works."""
        entry = self._shared.get(SPACE, key)
        if entry is None or entry.get("opened_by") != opened_by or self.lapsed(key):
            return None
        raw = bytes.fromhex(key)
        return OpenCall(key, _encode(raw + self._mac(raw)), entry["tool"], entry["call_id"], entry["session"])

    def holder(self, key: str) -> Record:
        """The `user`, `user_source` and `labels` of a credential."""
        entry = self._shared.get(SPACE, key) or {}
        return {"user": entry.get("user"), "user_source": entry.get("user_source"), "labels": entry.get("labels")}

    def whose(self, record: Record) -> Who:
        """For a record that no credential stands behind: its call's user, or else that of its session's launch.

        Sandboxes and hooks are on this machine, so a call that was opened elsewhere under the same names is not theirs.
        """
        session, call_id, admin = record.get("session"), record.get("call_id"), record.get("kind") == "admin"
        if admin and (not (session or call_id) or "by" in (record.get("notes") or ())):
            return self._trace.own
        for by, name in ((_names, (session, call_id)), (_launched_session, session)):
            entries = [one for _, one in self._shared.group(SPACE, by, name)]
            entries = [one for one in entries if admin or (self.opened_here(one) and not one.get("remote"))]
            if found := [Who.stored(one) for one in list(filter(_is_open, entries)) or entries[-1:]]:
                return _agreed(found)
        # Other accounts reach the sockets of hooks and sandboxes only under sessions that name them.
        if not admin and (uid := owner_of(session)) is not None:
            return Who.account(uid, self._trace.own.labels)
        return Who() if admin else self._trace.own

    async def identify(self, header: str) -> Caller:
        """The call behind a Proxy-Authorization header. Raises Refused if it is not one of ours."""
        key = self._key_in_cached(header) if len(header) <= _MAX_HEADER else None
        if key is None:
            raise Refused(Refusal(Violation.BAD_CREDENTIAL, "the proxy credential was not issued by this proxy"))
        entry = self._shared.get(SPACE, key)
        if entry is None:
            # Another process may have opened it a moment ago.
            await self._shared.sync()
            entry = self._shared.get(SPACE, key)
        if entry is None:
            return Caller(key=key)
        call_id, attribution = (None, "none") if entry["standing"] else (entry["call_id"], "credential")
        candidates = tuple(entry["candidates"])
        return Caller(entry["tool"], entry["session"], call_id, attribution, candidates, False, "closed" in entry, key)

    def lapsed(self, key: str) -> Refusal | None:
        """Why a credential no longer works, if it does not."""
        entry, now = self._shared.get(SPACE, key), time.time()
        if entry is None or (entry["expires"] or now) < now:
            return Refusal(Violation.BAD_CREDENTIAL, "the proxy credential has expired")
        if entry.get("closed", now) + self.after_close < now:
            return Refusal(Violation.BAD_CREDENTIAL, "the call that this proxy credential belongs to has ended")
        return None

    def _key_in(self, header: str) -> str | None:
        scheme, _, encoded = header.strip().partition(" ")
        try:
            user, _, token = base64.b64decode(encoded.strip(), validate=True).decode().partition(":")
            raw = base64.urlsafe_b64decode(token)[:_KEY_BYTES]
        except ValueError:
            return None
        genuine = hmac.compare_digest(token.encode(), _encode(raw + self._mac(raw)).encode())
        return raw.hex() if genuine and scheme.lower() == "basic" and user in (USER, SKIPPING_USER) else None

    def _mac(self, raw: bytes) -> bytes:
        return hmac.digest(self._secret, b"egressproxy call 1\n" + raw, "sha256")[:_MAC_BYTES]


def _is_open(entry: dict[str, Any]) -> bool:
    return "closed" not in entry and (entry["expires"] is None or entry["expires"] >= time.time())


def _open_id(entry: dict[str, Any]) -> Hashable:
    return None if "closed" in entry else entry["call_id"]


def _open_session(entry: dict[str, Any]) -> Hashable:
    return None if "closed" in entry else entry["session"]


def _open_owner(entry: dict[str, Any]) -> Hashable:
    return None if "closed" in entry or not entry["owner"] else tuple(entry["owner"])


def _names(entry: dict[str, Any]) -> Hashable:
    return entry["session"], entry["call_id"]


def _launched_session(entry: dict[str, Any]) -> Hashable:
    return entry["session"] if entry["standing"] and entry["tool"] == _AGENT_TOOL else None


def _agreed(found: list[Who]) -> Who:
    """What is true whichever of these calls it was."""
    first = found[0]
    labels = {key: value for key, value in first.labels.items() if all(one.labels.get(key) == value for one in found)}
    if all((one.user, one.user_source) == (first.user, first.user_source) for one in found):
        return Who(first.user, first.user_source, labels)
    return Who(labels=labels)


def _encode(data: bytes) -> str:
    """Key and MAC make a multiple of three bytes, so there is no padding for a client to mangle."""
    return base64.urlsafe_b64encode(data).decode()


def _secret(state: State) -> bytes:
    folder = state.folder("ca")
    path = folder / "token.key"
    with locked(folder / "lock"):
        if not path.exists():
            write_atomic(path, os.urandom(32))
    secret = path.read_bytes()
    if len(secret) < 32:
        raise EgressError(f"{path} is damaged. Delete it to have a new one made; open calls then end.")
    return secret


def _node() -> str:
    """Process ids mean something only on one machine, in one namespace."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return f"{platform.node()} {namespace}"
