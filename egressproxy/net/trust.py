"""Which roots upstream servers are verified against. Verification cannot be switched off."""

import ssl
from functools import cache, lru_cache
from pathlib import Path

from egressproxy.errors import EgressError
from egressproxy.policy.sections.tls import certificates_in


@cache
def system_roots() -> str:
    import certifi

    bundle = ssl.get_default_verify_paths().cafile or certifi.where()
    return certificates_in(Path(bundle).read_text(errors="replace"))


@lru_cache(maxsize=8)
def client_context(extra_roots: str, http2: bool = False) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.hostname_checks_common_name = False
    # A company may hand out its issuing CA rather than its root.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.set_alpn_protocols(["h2", "http/1.1"] if http2 else ["http/1.1"])
    try:
        context.load_verify_locations(cadata=system_roots() + extra_roots)
    except (ssl.SSLError, ValueError) as error:
        raise EgressError(f"Cannot load tls.upstream_ca with the system's roots: {error}. Check that file.") from None
    return context
