"""`tls:` extra roots for upstream servers, and the organisation's own CA."""

import re
from dataclasses import dataclass
from pathlib import Path

from egressproxy.files import decode_text
from egressproxy.policy.source import Node

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


@dataclass(frozen=True)
class Tls:
    upstream_ca: str = ""
    """PEM certificates, added to the system's roots."""
    ca_cert: str = ""
    ca_key: Path | None = None


def parse(node: Node | None) -> Tls:
    if node is None:
        return Tls()
    options = node.mapping("upstream_ca", "ca_cert", "ca_key")
    if ("ca_cert" in options) != ("ca_key" in options):
        raise node.error("your own CA needs both `ca_cert` and `ca_key`", "give both, or neither")
    roots = options["upstream_ca"].sequence() if "upstream_ca" in options else ()
    upstream = "".join(_certificates(entry) for entry in roots)
    if "ca_cert" not in options:
        return Tls(upstream)
    return Tls(upstream, _certificates(options["ca_cert"]), options["ca_key"].path())


def certificates_in(text: str) -> str:
    return "".join(f"{block}\n" for block in _CERTIFICATE.findall(text))


def _certificates(node: Node) -> str:
    try:
        found = certificates_in(decode_text(node.read_file()))
    except UnicodeDecodeError:
        found = ""
    if not found:
        raise node.error(f"{node.path()} holds no PEM certificate", "convert it with `openssl x509 -inform der`")
    return found
