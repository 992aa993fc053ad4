"""What a lockfile would install, whichever client wrote it."""

import base64
import binascii
from dataclasses import dataclass, field

from egressproxy.packages.trust.subject import label


@dataclass(frozen=True)
class Locked:
    """A release from a registry."""

    ecosystem: str
    name: str
    version: str
    urls: tuple[str, ...] = ()
    digests: frozenset[str] = frozenset()
    """As `sha256:HEX` or `sha512:HEX`. A Python release has one for each of its files."""

    @property
    def label(self) -> str:
        return label(self.ecosystem, self.name, self.version)


@dataclass
class Lockfile:
    """Folders of the project itself are left out: they are never downloaded."""

    releases: list[Locked] = field(default_factory=list)
    direct: list[str] = field(default_factory=list)
    """Git and URL dependencies. They do not pass through the gate, so the tool's own rules decide them."""
    unpinned: list[str] = field(default_factory=list)
    """Requirements that name no single version."""


def integrity_digests(integrity: str) -> frozenset[str]:
    """The strong digests in an npm `integrity` field."""
    found = set()
    for item in integrity.split():
        algorithm, _, value = item.partition("-")
        if algorithm in ("sha256", "sha512"):
            try:
                found.add(f"{algorithm}:{base64.b64decode(value.partition('?')[0], validate=True).hex()}")
            except binascii.Error:
                raise ValueError(f"{item!r} is not an integrity digest") from None
    return frozenset(found)


def hash_digests(hashes: list[str]) -> frozenset[str]:
    """The strong digests among a Python lockfile's `algorithm:hex` values."""
    return frozenset(item.lower() for item in hashes if item.lower().startswith(("sha256:", "sha512:")))
