"""The policy in force. A new one replaces it only once it is wholly valid."""

import asyncio
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from egressproxy.calls.variables import TrustFiles
from egressproxy.engine.writers import has_writer
from egressproxy.errors import EgressError, StoreError
from egressproxy.exchange.services import Services
from egressproxy.net import bases
from egressproxy.net.authority import Authority
from egressproxy.net.trust import client_context, require_loadable, system_roots
from egressproxy.policy import places, presets
from egressproxy.policy.base import BaseMissing, Origin
from egressproxy.policy.bundle import Bundle, Kept
from egressproxy.policy.load import load
from egressproxy.policy.model import Policy
from egressproxy.policy.signature import signature_path, verify
from egressproxy.policy.source import Sources
from egressproxy.secrets.vault import redactor_for
from egressproxy.signing import PublicKey
from egressproxy.state import State
from egressproxy.text import plural

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_SETTLE_SECONDS = 0.05
_IN_PLACE_SECONDS = 1.0
"""How long a file that was written in place must have rested, since a script may open it again to add the rest."""
_WRITER_SECONDS = 5
_FIRST_LOOK_SECONDS = 3

Stamps = dict[Path, tuple[int, ...] | None]


class _BeingWritten(EgressError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} may be incomplete: a program still has it open for writing.")


def load_verified(path: Path, state: State, key: PublicKey | None) -> Policy:
    """For a proxy that starts. It waits for a writer, and fetches a base that this machine has never had."""
    places.keep_bases_in(state)
    whole: dict[str, str] = {}
    last, since = whole, 0.0
    while True:
        try:
            return _load(path, state, key, sources := Sources(Path(os.path.abspath(path)).parent), whole)
        except _BeingWritten as error:
            if sources.digests != last:
                last, since = sources.digests, time.monotonic()
            elif time.monotonic() - since > _WRITER_SECONDS:
                # There is no last good policy to stay on, and a launcher may hold its temporary file open for good.
                log.warning("%s It has not changed for %d s, so it is used as it is.", error, _WRITER_SECONDS)
                whole = last
            time.sleep(_POLL_SECONDS)
        except BaseMissing as missing:
            with ThreadPoolExecutor(1) as pool:  # The caller's event loop is running, and serves nothing yet.
                pool.submit(asyncio.run, bases.fetch_first(missing.origin)).result()


def _load(path: Path, state: State, key: PublicKey | None, sources: Sources, whole: dict[str, str]) -> Policy:
    """`whole` has the digests of files that count as complete even while they have a writer."""

    def verified() -> None:
        if key:
            verify(Path(os.path.abspath(path)), sources.digests, key, state.prepare().policy_serials)

    try:
        policy = load(path, sources=sources)
    except BaseMissing:
        verified()  # An edit that nobody signed must not make the proxy fetch a URL.
        raise
    finally:
        for label, file in sources.paths.items():
            if sources.digests.get(label) not in (None, whole.get(label)) and has_writer(file):
                raise _BeingWritten(file)
    verified()
    return policy


@dataclass(frozen=True)
class _Ready:
    policy: Policy
    authority: Authority
    trust: TrustFiles


class Policies:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._stamps: Stamps = {}
        self._turn = asyncio.Lock()
        self._applied: Policy | None = None
        self._writer_since: float | None = None
        self._missing: Origin | None = None
        """A base that the policy on disk names, and that has yet to be fetched."""
        self._base_errors: dict[str, str | None] = {}
        self._due: dict[str, float] = {}
        self._first_look: asyncio.Task[None] | None = None

    async def start(self) -> None:
        policy = self._services.policy
        # Unstamped, so that the first poll compares again and misses no edit made since the load.
        self._stamps = dict.fromkeys(_files(policy.path, policy.sources), ())
        try:
            await self._apply(self._prepare(policy, None))
        except EgressError:
            await self._look_for_bases()  # A kept base that cannot work here may have been corrected.
            if self._applied is None:
                raise
        if (base := policy.base) and self._services.primary:
            # A proxy that lives for one command must not spend all its life on last week's base.
            rested = time.time() - Kept(base.origin.extends).last_look().get("time", 0)
            self._first_look = asyncio.create_task(self._look_for_bases())
            if not 0 <= rested < base.origin.extends.every or isinstance(base.origin.extends.location, Path):
                await asyncio.wait([self._first_look], timeout=_FIRST_LOOK_SECONDS)
                if not self._first_look.done():  # The note spares the next command this wait.
                    await self._report_base(base.origin, f"it has not arrived within {_FIRST_LOOK_SECONDS} s")

    async def watch(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._follow_bases())
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                await self.refresh()

    async def refresh(self) -> None:
        async with self._turn:
            seen = _stamp(self._stamps)
            if seen == self._stamps:
                return
            if any(self._stamps.values()):
                changed = (path for path in seen if seen[path] != self._stamps[path])
                await asyncio.sleep(max(_rest(path, self._stamps[path], seen[path]) for path in changed))
                if seen != _stamp(seen):
                    return
            await self._reload(seen)

    async def _reload(self, seen: Stamps) -> None:
        services, current = self._services, self._services.policy
        sources, self._missing = Sources(current.path.parent), None
        try:
            key, whole = services.policy_key, current.sources.digests
            policy = await asyncio.to_thread(_load, current.path, services.state, key, sources, whole)
            if seen != _stamp(seen):
                return
            await self._change_to(policy)
            services.policy_error = None
        except StoreError:
            return  # A policy that cannot be recorded must not apply. The next poll tries again.
        except _BeingWritten as error:
            self._writer_since = self._writer_since or time.monotonic()
            if time.monotonic() - self._writer_since > _WRITER_SECONDS:
                await self._report(str(error))
                await self._rebase()
            return
        except Exception as error:
            self._missing = error.origin if isinstance(error, BaseMissing) else None
            await self._report(_said(error))
            await self._rebase()
        self._writer_since = None
        files = [*_files(current.path, sources), *services.policy.sources.watched]
        self._stamps = {path: seen.get(path, ()) for path in files}

    async def _rebase(self) -> None:
        """A local file that is broken must not hold off a new pin, or a base that another process has fetched."""
        try:
            if self._services.policy.base or places.is_pinned():
                await self._change_to(await asyncio.to_thread(self._last_good_on, None))
        except BaseMissing as missing:
            self._missing = missing.origin
        except Exception as error:
            log.debug("The base stays as it is: %s", _said(error))

    def _last_good_on(self, offered: tuple[Origin, Bundle] | None) -> Policy:
        """The local files as they were when they were last good, on another base."""
        path, old = self._services.policy.path, self._services.policy.sources
        sources = Sources(old.folder, paths=dict(old.paths), frozen=old.contents, earlier=dict(old.earlier))
        return load(path, sources=sources, offered=offered)

    async def _change_to(self, policy: Policy) -> None:
        services, current = self._services, self._applied
        if current and policy.digest == current.digest:
            return
        if current and current.base and policy.base and current.base.origin.extends.id == policy.base.origin.extends.id:
            policy.base.bundle.require_after(current.base.bundle, policy.base.origin.extends)
        await self._apply(await asyncio.to_thread(self._prepare, policy, current))
        if services.primary:
            log.info(
                "Policy reloaded (%s)%s.", policy.digest[:12], f", on the base {policy.base}" if policy.base else ""
            )

    async def _follow_bases(self) -> None:
        if self._first_look:
            await self._first_look
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self._look_for_bases()

    async def _look_for_bases(self) -> None:
        """Only the primary fetches. The other workers see the kept copy change."""
        base = self._services.policy.base
        for origin in filter(None, (self._missing, base.origin if base else None)) if self._services.primary else ():
            name = f"{origin.extends.id} {origin.extends.min_serial}"
            if time.monotonic() >= self._due.get(name, 0):
                self._due[name] = time.monotonic() + origin.extends.every
                try:
                    await (bases.fetch_first(origin) if origin is self._missing else self._update(origin))
                    problem = None
                except Exception as error:
                    problem = _said(error).rstrip(".")
                await self._report_base(origin, problem)

    async def _update(self, origin: Origin) -> None:
        current, kept = self._services.policy, Kept(origin.extends)
        look = kept.last_look()
        has_it = current.base and look.get("serial") == current.base.bundle.serial and kept.path.exists()
        if published := await bases.fetch(origin, current, look.get("etag") if has_it else None):
            async with self._turn:
                await self._change_to(await asyncio.to_thread(self._last_good_on, (origin, published.bundle)))
                # Only now is it known to work on this machine, so only now does it replace the last good one.
                await asyncio.to_thread(kept.keep, published.bundle)
            await asyncio.to_thread(kept.note, None, etag=published.etag, serial=published.bundle.serial)

    async def _report_base(self, origin: Origin, problem: str | None) -> None:
        known, self._base_errors[origin.extends.id] = self._base_errors.get(origin.extends.id), problem
        with suppress(OSError):
            await asyncio.to_thread(Kept(origin.extends).note, problem)
        if problem and problem != known:
            log.error("The base %s is not updated, and the last good one stays: %s.", origin.extends, problem)
            await self._record("base not updated", f"{origin.extends}: {problem}")
        elif known and not problem:
            log.info("The base %s is up to date again.", origin.extends)

    def _prepare(self, policy: Policy, current: Policy | None) -> _Ready:
        services = self._services
        # Loading the roots takes a tenth of a private proxy's start, and its command may make no request.
        if services.is_private:
            require_loadable(policy.tls.upstream_ca)
        else:
            client_context(policy.tls.upstream_ca, False)
        for component in services.components:
            component.accept_policy(policy)
        if current and current.tls == policy.tls:
            return _Ready(policy, services.authority, services.trust)
        authority = Authority.load(services.state, policy.tls)
        trust = TrustFiles.write(services.state, authority.pem, system_roots() + policy.tls.upstream_ca)
        return _Ready(policy, authority, trust)

    async def _apply(self, ready: _Ready) -> None:
        services, policy = self._services, ready.policy
        if services.primary:
            redactor = redactor_for(policy)
            layers = [policy.sources, *([policy.base.sources] if policy.base else [])]
            texts = {each.prefix + label: text for each in layers for label, text in each.texts.items()}
            digests = {each.prefix + label: digest for each in layers for label, digest in each.digests.items()}
            files = await asyncio.to_thread(lambda: {label: redactor.text(text) for label, text in texts.items()})
            await services.trace.event("policy", policy.digest, {"files": files, "digests": digests})
            for label, notice in presets.notices(policy.sources):
                log.warning("%s: %s.", label, notice)
            if policy.base and (left_out := policy.base.left_out):
                said = f"{plural(len(left_out), 'line')} of the policy left out. The first: {left_out[0]}"
                log.warning("%s `egressproxy check` lists them all.", f"{said.rstrip('.')}.")
                await self._record("policy partly left out", said, policy)
        self._applied = policy
        services.policy, services.authority, services.trust = policy, ready.authority, ready.trust
        services.calls.after_close = policy.limits.after_close
        for component in services.components:
            component.policy_changed(policy)

    async def _report(self, message: str) -> None:
        services = self._services
        known, services.policy_error = services.policy_error, message
        if services.primary and message != known:
            log.error("The changed policy is not applied, and the last good one stays. %s", message)
            await self._record("policy not reloaded", message)

    async def _record(self, detail: str, error: str, policy: Policy | None = None) -> None:
        try:
            digest = (policy or self._services.policy).digest
            await self._services.trace.record("admin", detail=detail, error=error, policy_digest=digest)
        except StoreError:
            log.warning("That could not be recorded.")


def _said(error: Exception) -> str:
    return str(error) if isinstance(error, EgressError | OSError) else repr(error)


def _rest(path: Path, before: tuple[int, ...] | None, now: tuple[int, ...] | None) -> float:
    """How much longer a changed file must stay as it is. One that was renamed into place is whole at once."""
    if now and ((before and before[0] == now[0]) or has_writer(path) is None):
        return min(_IN_PLACE_SECONDS, max(_SETTLE_SECONDS, now[-1] / 1e9 + _IN_PLACE_SECONDS - time.time()))
    return _SETTLE_SECONDS


def _files(path: Path, sources: Sources) -> list[Path]:
    return [path, signature_path(path), *sources.paths.values(), *sources.watched]


def _stamp(stamps: Stamps) -> Stamps:
    found: Stamps = {}
    for path in stamps:
        try:
            status = os.stat(path)
            found[path] = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        except OSError:
            found[path] = None
    return found
