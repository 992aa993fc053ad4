"""`packages.mirrors:` where each ecosystem's packages come from."""

import re
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from egressproxy.policy import names
from egressproxy.policy.names import BadName, HostPattern, Target
from egressproxy.policy.rules import WEB_PORTS
from egressproxy.policy.source import Node

INSPECTED = ("npm", "pypi")
ECOSYSTEMS = (*INSPECTED, "cargo", "go", "maven", "rubygems", "conda", "apt")
LOCAL_REGISTRY = "local-registry.invalid"
"""Stands in for a registry on loopback, which a client would reach without the proxy, so that it is refused."""


@dataclass(frozen=True, slots=True)
class Place:
    """A host with its ports, and a folder on it."""

    host: HostPattern
    ports: frozenset[int]
    prefix: str = "/"

    def holds(self, host: str, port: int) -> bool:
        return port in self.ports and self.host.matches(host)


@dataclass(frozen=True, slots=True)
class Credentials:
    """Where the mirror's secret is. It is read at each use, so the policy never holds it and it can be rotated."""

    env: str | None
    file: Path | None
    username: str | None


@dataclass(frozen=True, slots=True)
class Mirror:
    ecosystem: str
    root: Target
    where: str
    files: tuple[Place, ...] = ()
    replaces: tuple[Place, ...] = ()
    credentials: Credentials | None = None
    read_ahead: bool = True

    @property
    def url(self) -> str:
        """Ends in a slash."""
        return self.root.url

    @property
    def repository(self) -> str:
        return repository_of(self.url)

    @property
    def home(self) -> Place:
        usual = self.root.port == names.DEFAULT_PORTS[self.root.scheme]
        return Place(HostPattern(self.root.host), WEB_PORTS if usual else frozenset({self.root.port}), self.root.path)

    @property
    def places(self) -> tuple[Place, ...]:
        return (self.home, *self.replaces, *self.files)


def is_local(url: str) -> bool:
    """Whether clients reach this URL without the proxy."""
    try:
        host = (urlsplit(url).hostname or "").rstrip(".")
        if not names.is_address(host):
            return f".{host}".endswith(".localhost")
        return ip_address(host).is_loopback or ip_address(host).is_unspecified
    except ValueError:
        return False


def repository_of(index: str) -> str:
    """The folder that holds a Python index, beside which its files and its JSON API are."""
    return re.sub(r"(?<=/)\+?simple/$", "", index)


def parse(node: Node | None) -> tuple[Mirror, ...]:
    mirrors: list[Mirror] = []
    claimed: dict[Place, Mirror] = {}
    for ecosystem, entries in (node.mapping(*ECOSYSTEMS) if node else {}).items():
        for entry in entries.sequence() if entries.is_sequence else [entries]:
            mirror = _mirror(ecosystem, entry)
            for place in (mirror.home, *mirror.replaces):
                other = claimed.setdefault(place, mirror)
                if other is not mirror and other.ecosystem == ecosystem:
                    problem = f"{place.host}{place.prefix} already belongs to the {ecosystem} mirror at {other.where}"
                    raise entry.error(problem, "name it once, or give each a URL with a folder of its own")
            mirrors.append(mirror)
    return tuple(mirrors)


def folder_url(text: str) -> Target:
    """An http(s) URL that names a folder, and no credential."""
    scheme, authority, path = names.cut_url(text.removeprefix("sparse+"))
    if "@" in authority:
        raise BadName("the URL holds a credential; a mirror takes `credentials: {env: NAME}` or `{file: PATH}`")
    return Target.from_url(f"{scheme}://{authority}{_folder(path)}")


def _mirror(ecosystem: str, node: Node) -> Mirror:
    keys = ("url", "files", "replaces", "credentials", "read_ahead")
    options = node.mapping(*keys) if node.is_mapping else {"url": node}
    if "url" not in options:
        raise node.error(f"the {ecosystem} mirror has no `url`", "add the URL that its clients would use")
    files, replaces = (
        tuple(entry.convert(_place, "write a host, or a URL") for entry in options[key].sequence())
        if key in options
        else ()
        for key in ("files", "replaces")
    )
    root = options["url"].convert(folder_url, "write it like https://mirror.example/repository/")
    credentials = _credentials(options["credentials"]) if "credentials" in options else None
    read_ahead = "read_ahead" not in options or options["read_ahead"].boolean()
    return Mirror(ecosystem, root, options["url"].where, files, replaces, credentials, read_ahead)


def _place(text: str) -> Place:
    scheme, authority, path = names.cut_url(text.removeprefix("sparse+") if "://" in text else f"https://{text}")
    host, port = names.cut_authority(authority)
    pattern = HostPattern.parse(host)
    if not pattern.host:
        raise BadName("* would make every host a part of the mirror")
    # Old lockfiles name the same registry over plain HTTP, so the usual port of one scheme stands for both.
    number = names.parse_port(port) if port else names.DEFAULT_PORTS[scheme]
    return Place(pattern, WEB_PORTS if number in WEB_PORTS else frozenset({number}), _folder(path))


def _folder(path: str) -> str:
    if re.search(r"[^!-~]|[?*\\;]|//|/\.\.?(?:/|$)", path):
        raise BadName(f"{path!r} is not a plain folder: it has a query, a wildcard, a space or a dot segment")
    return path.rstrip("/") + "/"


def _credentials(node: Node) -> Credentials:
    fix = "write `credentials: {env: NAME}` or `credentials: {file: PATH}`"
    if not node.is_mapping:
        # The value may be the secret itself, so it stays out of the message.
        raise node.error("`credentials` says where the secret is kept, and does not hold it", fix)
    options = node.mapping("env", "file", "username")
    if ("env" in options) == ("file" in options):
        raise node.error("`credentials` needs either `env` or `file`", fix)
    if "env" in options and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", options["env"].text()):
        raise options["env"].error("`env` is not the name of a variable", "write the name alone, with no $")
    return Credentials(
        options["env"].text() if "env" in options else None,
        options["file"].path() if "file" in options else None,
        options["username"].text() if "username" in options else None,
    )
