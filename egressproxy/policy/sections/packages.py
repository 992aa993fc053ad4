"""`packages:` the mirrors, and what a package from them must satisfy."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from egressproxy.policy.sections import mirrors
from egressproxy.policy.sections.mirrors import INSPECTED, Mirror
from egressproxy.policy.sections.tools import Tool
from egressproxy.policy.source import Node, Sources, error_at

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

_KEYS = (
    *("mirrors", "min_age", "min_age_exempt", "undated", "attestations", "trust_root"),
    *("signers", "unsigned", "revoked", "cache_size", "limits"),
)


@dataclass(frozen=True, slots=True)
class PackagePattern:
    ecosystem: str
    glob: str

    def matches(self, ecosystem: str, name: str) -> bool:
        return ecosystem == self.ecosystem and fnmatchcase(name, self.glob)

    def __str__(self) -> str:
        return f"{self.ecosystem}:{self.glob}"


@dataclass(frozen=True, slots=True)
class Signer:
    """An operator's key, or a pin to the workflow that publishes a package."""

    packages: tuple[PackagePattern, ...]
    where: str
    key: "Ed25519PublicKey | None" = None
    repository: str | None = None
    workflow: str | None = None
    issuer: str | None = None

    def covers(self, ecosystem: str, name: str) -> bool:
        return any(pattern.matches(ecosystem, name) for pattern in self.packages)


@dataclass(frozen=True, slots=True)
class PackageLimits:
    artifact_size: int = 16 << 30
    expanded_size: int = 64 << 30
    entries: int = 500_000
    metadata_size: int = 256 << 20


@dataclass(frozen=True)
class Packages:
    mirrors: tuple[Mirror, ...] = ()
    min_age: float = 0
    min_age_exempt: tuple[PackagePattern, ...] = ()
    block_undated: bool = False
    attestations: Path | str | None = None
    """A folder, or a URL that ends in a slash."""
    trust_root: bytes | None = field(default=None, repr=False)
    """As it was when the policy was read, and so as the policy's signature covers it."""
    signers: tuple[Signer, ...] = ()
    revoked: frozenset[str] = frozenset()
    """SHA-256 digests, in hex."""
    cache_size: int = 20 << 30
    limits: PackageLimits = PackageLimits()
    skip_unsigned: bool = False
    """Serve an npm package whose scripts nobody vouches for, to a client that will not run them."""
    lines: dict[str, str] = field(default_factory=dict)
    """The file and line of each key."""
    digest: str = ""
    """Changes with this section and the keys that it names, and with nothing else in the policy."""

    def mirrors_of(self, ecosystem: str) -> list[Mirror]:
        """The first is the one that calls point their clients at."""
        return [mirror for mirror in self.mirrors if mirror.ecosystem == ecosystem]

    def serves(self, host: str, port: int) -> bool:
        """Whether the gate may answer for this host, so that a connection to it must be decrypted."""
        return any(place.holds(host, port) for mirror in self.mirrors for place in mirror.places)

    @cached_property
    def granted_hosts(self) -> frozenset[str]:
        """The mirrors' own hosts, which may have private addresses."""
        return frozenset(mirror.root.host for mirror in self.mirrors)

    def min_age_for(self, ecosystem: str, name: str) -> float:
        return 0 if any(pattern.matches(ecosystem, name) for pattern in self.min_age_exempt) else self.min_age

    def keys_for(self, ecosystem: str, name: str) -> "list[Ed25519PublicKey]":
        return [signer.key for signer in self.signers if signer.key and signer.covers(ecosystem, name)]

    def pins_for(self, ecosystem: str, name: str) -> list[Signer]:
        return [signer for signer in self.signers if signer.repository and signer.covers(ecosystem, name)]


def parse(node: Node | None) -> Packages:
    if node is None:
        return Packages()
    options = node.mapping(*_KEYS)

    def listed(key: str) -> list[Node]:
        return options[key].sequence() if key in options else []

    signers = tuple(_signer(entry) for entry in listed("signers"))
    trust_root = options["trust_root"].read_file() if "trust_root" in options else None
    keys = [signer.key.public_bytes_raw() for signer in signers if signer.key]
    return Packages(
        mirrors=mirrors.parse(options.get("mirrors")),
        min_age=_min_age(options["min_age"]) if "min_age" in options else 0,
        min_age_exempt=tuple(parse_pattern(entry) for entry in listed("min_age_exempt")),
        block_undated="undated" in options and options["undated"].choice("allow", "block") == "block",
        attestations=_attestations(options["attestations"]) if "attestations" in options else None,
        trust_root=trust_root,
        signers=signers,
        revoked=frozenset(entry.sha256("copy it from `log --packages --json`") for entry in listed("revoked")),
        cache_size=options["cache_size"].size() if "cache_size" in options else Packages.cache_size,
        limits=_limits(options["limits"]) if "limits" in options else PackageLimits(),
        skip_unsigned="unsigned" in options and options["unsigned"].choice("block", "skip") == "skip",
        lines={key.text(): key.where for key, _ in node.items()},
        digest=hashlib.sha256(repr((_plain(node), keys, trust_root)).encode()).hexdigest(),
    )


def require_attestations(packages: Packages, node: Node) -> None:
    if packages.attestations is None and any(signer.key for signer in packages.signers):
        signers = node.mapping(*_KEYS)["signers"]
        raise signers.error("no place is named for signatures", "add `attestations: attestations/`")


def refuse_tunnels_to_mirrors(packages: Packages, tools: Iterable[Tool], sources: Sources) -> None:
    """A tunnel is not decrypted, so one to a mirror would carry packages past the gate."""
    places = [(mirror, place) for mirror in packages.mirrors for place in mirror.places]
    tunnels = (rule for tool in tools for rule in tool.allow.rules if rule.tunnel) if places else ()
    for rule in tunnels:
        for mirror, place in places:
            overlaps = rule.host.covers(place.host) or place.host.covers(rule.host)
            if overlaps and any(rule.covers_port(port) for port in place.ports):
                problem = f"the tunnel to {rule.text} would lead around the {mirror.ecosystem} mirror at {mirror.where}"
                fix = f"remove `tunnel`, or leave {place.host} out of the rule"
                raise error_at(sources, rule.where, problem, fix)


def _min_age(node: Node) -> float:
    if node.duration() > 100 * 365 * 86400:
        raise node.error("`min_age` is longer than 100 years", "write a few days, such as 3d")
    return node.duration()


def _attestations(node: Node) -> Path | str:
    return node.convert(mirrors.folder_url, "write a folder or a URL").url if "://" in node.text() else node.path()


def parse_pattern(node: Node) -> PackagePattern:
    fix = 'write it like "npm:left-pad", "npm:@scope/*" or "pypi:corp-*"'
    ecosystem, _, glob = (part.strip() for part in node.text().partition(":"))
    ecosystem = ecosystem.lower()
    if ecosystem not in INSPECTED:
        raise node.error(f"{node.text()!r} starts with neither npm: nor pypi:", fix)
    if ecosystem == "pypi":
        glob = re.sub(r"[-_.]+", "-", glob).lower()
    elif re.fullmatch(r"@[^/*]+/?", glob):
        glob = f"{glob.rstrip('/')}/*"
    if not re.fullmatch(r"[a-z0-9*-]+" if ecosystem == "pypi" else r"(?:@[\w.~*-]+/|@(?=.*\*))?[\w.~*!'()-]+", glob):
        raise node.error(f"{node.text()!r} is not a package name or a pattern of names; it takes no version", fix)
    return PackagePattern(ecosystem, glob)


def _signer(node: Node) -> Signer:
    options = node.mapping("packages", "key", "repository", "workflow", "issuer")
    patterns = tuple(parse_pattern(entry) for entry in options["packages"].sequence()) if "packages" in options else ()
    if not patterns:
        raise node.error("a signer needs `packages`", 'add `packages: ["npm:*", "pypi:*"]`')
    given = options.keys() - {"packages"}
    if given == {"key"}:
        return Signer(patterns, node.where, key=options["key"].public_key())
    if given - {"issuer"} != {"repository", "workflow"}:
        raise node.error("a signer is either a `key`, or a `repository` with its `workflow`", "give one of the two")
    repository = options["repository"].text()
    if not re.fullmatch(r"(?:https://[^/\s]+/)?[\w.-]+(?:/[\w.-]+)+/?", repository):
        raise options["repository"].error(f"{repository!r} is not a repository", "write org/name, or its https URL")
    issuer = options["issuer"].text() if "issuer" in options else None
    return Signer(patterns, node.where, repository=repository, workflow=options["workflow"].text(), issuer=issuer)


def _limits(node: Node) -> PackageLimits:
    options = node.mapping("artifact_size", "expanded_size", "entries", "metadata_size")
    return PackageLimits(**{key: v.integer(1) if key == "entries" else v.size() for key, v in options.items()})


def _plain(node: Node) -> object:
    if node.is_mapping:
        return sorted((key.text(), _plain(value)) for key, value in node.items())
    return [_plain(entry) for entry in node.sequence()] if node.is_sequence else node.value
