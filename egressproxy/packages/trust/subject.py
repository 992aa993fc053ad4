"""The artifact that a signature or an attestation is about, and where each is kept in `packages.attestations`."""

from dataclasses import dataclass

from packaging.utils import canonicalize_name

from egressproxy.errors import EgressError


@dataclass(frozen=True)
class Subject:
    ecosystem: str
    name: str
    version: str
    filename: str
    sha256: str
    sha512: str

    @property
    def label(self) -> str:
        return label(self.ecosystem, self.name, self.version)


def label(ecosystem: str, name: str, version: str) -> str:
    """A release as `packages sign` takes it."""
    return f"{ecosystem}:{name}{'==' if ecosystem == 'pypi' else '@'}{version}"


def canonical_name(ecosystem: str, name: str) -> str:
    return canonicalize_name(name) if ecosystem == "pypi" else name


def signature_path(sha256: str) -> str:
    return _relative(f"signatures/{sha256}.json")


def releases_path(ecosystem: str, name: str) -> str:
    return _relative(f"releases/{ecosystem}/{canonical_name(ecosystem, name)}.json")


def provenance_path(subject: Subject) -> str:
    if subject.ecosystem == "pypi":
        return _relative(f"provenance/pypi/{subject.filename}.provenance")
    return _relative(f"provenance/{subject.ecosystem}/{subject.name}@{subject.version}.json")


def _relative(path: str) -> str:
    """A local file chooses its own name and version, and must not choose where its signature is written."""
    if not path.isprintable() or "\\" in path or any(part in ("", ".", "..") for part in path.split("/")):
        raise EgressError(f"{path!a} does not name a package.")
    return path
