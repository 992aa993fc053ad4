"""Which roots upstream servers are verified against. Verification cannot be switched off."""

import os
import re
import ssl
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from egressproxy.errors import EgressError
from egressproxy.net import key_exchange
from egressproxy.policy.sections.tls import certificates_in

_HASHED_NAME = re.compile(r"[0-9a-f]{8}\.\d+")
_BEFORE_A_CERTIFICATE = re.compile(r"(?=-----BEGIN)")
_HANDSHAKE_RECORD, _CERTIFICATE_REQUEST = 22, 13
# `ssl.SSLContext` wraps this hook in a function that makes three enums of each message.
_MESSAGE_HOOK = vars(ssl.SSLContext.__mro__[1])["_msg_callback"]


@cache
def system_roots() -> str:
    """What OpenSSL trusts on this machine, its bundle and its folders, as one PEM text that calls can be given too."""
    import certifi

    paths = ssl.get_default_verify_paths()
    roots = _certificates(Path(paths.cafile or certifi.where()))
    for file in _hashed_files(os.environ.get(paths.openssl_capath_env, paths.openssl_capath)):
        # One damaged file must not cost the trust in all the others.
        with suppress(OSError, ValueError):
            for key, pem in _certificates(file).items():
                if key not in roots:
                    ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
                    roots[key] = pem
    return "".join(roots.values())


def _certificates(file: Path) -> dict[str, str]:
    """Each certificate, under a key that does not depend on how its lines are broken."""
    blocks = _BEFORE_A_CERTIFICATE.split(certificates_in(file.read_text(errors="replace")))
    return {"".join(pem.split()): pem for pem in blocks if pem}


def _hashed_files(folders: str) -> Iterator[Path]:
    """OpenSSL trusts only the names that `openssl rehash` makes. Other files there may be a server's own."""
    # A relative folder would be read from the working directory, where an agent can write.
    for folder in filter(os.path.isabs, folders.split(os.pathsep)):
        with suppress(OSError):
            yield from sorted(file for file in Path(folder).iterdir() if _HASHED_NAME.fullmatch(file.name))


@dataclass
class Handshake:
    session: ssl.SSLSession | None = None
    """To be resumed. It is taken when used, since later connections can inherit this object with their task."""
    asked_for_certificate: bool = False

    def see(self, _: object, direction: str, version: int, record: int, message: int, data: bytes) -> None:
        if (direction, record, message) == ("read", _HANDSHAKE_RECORD, _CERTIFICATE_REQUEST):
            self.asked_for_certificate = True


WATCHED: ContextVar[Handshake | None] = ContextVar("handshake", default=None)
"""Is told of a handshake that starts while it is set. The event loop hides the TLS object of one that fails."""


class _Watched(ssl.SSLObject):
    """Notices a request for a certificate. Alerts do not tell: many origins send none, or a vague one."""

    def do_handshake(self) -> None:
        # Only this debugging hook shows the request. It would run for every record, so it is soon taken off.
        context, handshake = self.context, WATCHED.get()
        _MESSAGE_HOOK.__set__(context, handshake and handshake.see)
        self.context = context  # OpenSSL copies the hook to a connection only when that is given a context.
        if handshake and handshake.session:
            self.session, handshake.session = handshake.session, None
        try:
            super().do_handshake()
        finally:
            _MESSAGE_HOOK.__set__(context, None)


@lru_cache(maxsize=8)
def client_context(extra_roots: str, http2: bool = False) -> ssl.SSLContext:
    """It is shared, so it must never be given a client certificate."""
    return new_client_context(extra_roots, http2)


def new_client_context(extra_roots: str, http2: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.sslobject_class = _Watched
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    key_exchange.offer_fast_first(context)
    context.hostname_checks_common_name = False
    # A company may hand out its issuing CA rather than its root.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.set_alpn_protocols(["h2", "http/1.1"] if http2 else ["http/1.1"])
    _load(context, system_roots() + extra_roots)
    return context


def require_loadable(extra_roots: str) -> None:
    if extra_roots:
        _load(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), extra_roots)


def _load(context: ssl.SSLContext, roots: str) -> None:
    try:
        context.load_verify_locations(cadata=roots)
    except (ssl.SSLError, ValueError) as error:
        raise EgressError(f"Cannot load tls.upstream_ca with the system's roots: {error}. Check that file.") from None
