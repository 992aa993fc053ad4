"""The least that admits what one tool was seen to do. Pure, and independent of the order of the requests.

A path stays exact until its folder shows several names. Hosts become a wildcard only for reading, and only below a
domain with one owner.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from egressproxy.policy.names import Target, join_authority
from egressproxy.policy.rules import WEB_PORTS
from egressproxy.policy.suffixes import has_one_owner
from egressproxy.policy.suggest import Attempt, RuleSpec, named_methods, plain_path, url_pattern

NAMES_FOR_A_PREFIX = 5
HOSTS_FOR_A_WILDCARD = 5
_MAX_DEPTH = 8
_MAX_PATTERNS = 12
_READS = frozenset({"GET", "HEAD"})


@dataclass(slots=True)
class _Folder:
    requests: int = 0
    """At this path and below it."""
    ends: int = 0
    children: "dict[str, _Folder] | None" = field(default_factory=dict)
    """None once it stands for everything below it, which also bounds the memory that it takes."""

    def add(self, segments: tuple[str, ...], whole: bool) -> None:
        self.requests += 1
        if self.children is None:
            return
        if segments:
            self.children.setdefault(segments[0], _Folder()).add(segments[1:], whole)
        else:
            self.ends += 1
        if len(self.children) >= NAMES_FOR_A_PREFIX or not (segments or whole):
            self.children = None

    def patterns(self, depth: int, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], bool, int]]:
        """Segments, whether they are exact, and the number of requests."""
        if self.children is None or (self.children and not depth):
            yield path, False, self.requests
            return
        if self.ends:
            yield path, True, self.ends
        for name, child in self.children.items():
            yield from child.patterns(depth - 1, (*path, name))


@dataclass
class Usage:
    _origins: defaultdict[Target, defaultdict[str, _Folder]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(_Folder))
    )
    _fixed: Counter[RuleSpec] = field(default_factory=Counter)

    def see(self, attempt: Attempt) -> None:
        target = attempt.target
        if target.scheme == "tcp":
            self.keep(RuleSpec(join_authority(target.host, target.port), tunnel=True))
            return
        segments, whole = plain_path(target.path)
        for method in attempt.methods:
            folder = self._origins[Target(target.scheme, target.host, target.port)][method]
            folder.add(segments[:_MAX_DEPTH], whole and len(segments) <= _MAX_DEPTH)

    def keep(self, rule: RuleSpec) -> None:
        """Count a request under a rule that is to stay as it is."""
        self._fixed[rule] += 1

    def rules(self, *, hosts_only: bool = False, wildcards: bool = True) -> list[tuple[RuleSpec, int]]:
        """Each rule with the number of requests behind it."""
        found = self._fixed.copy()
        families = self._families() if wildcards else {}
        for origin, by_method in self._origins.items():
            requests = sum(folder.requests for folder in by_method.values())
            if origin in families:
                found[families[origin]] += requests
            elif hosts_only:
                found[RuleSpec(join_authority(origin.host, None if origin.port in WEB_PORTS else origin.port))] += (
                    requests
                )
            else:
                found.update(_url_rules(origin, by_method))
        return sorted(found.items(), key=lambda pair: (pair[0].destination.split("://")[-1], pair[0].yaml))

    def _families(self) -> dict[Target, RuleSpec]:
        siblings = defaultdict(list)
        for origin, by_method in self._origins.items():
            if by_method.keys() <= _READS:
                siblings[Target(origin.scheme, origin.host.partition(".")[2], origin.port)].append(origin)
        families: dict[Target, RuleSpec] = {}
        for parent, members in siblings.items():
            if len(members) >= HOSTS_FOR_A_WILDCARD and has_one_owner(parent.host):
                methods = named_methods({method for member in members for method in self._origins[member]})
                families |= dict.fromkeys(members, RuleSpec(f"{parent.scheme}://*.{parent.authority}/", methods))
        return families


def _url_rules(origin: Target, by_method: dict[str, _Folder]) -> dict[RuleSpec, int]:
    uses: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for method, folder in by_method.items():
        shallower = (list(folder.patterns(depth)) for depth in range(_MAX_DEPTH, -1, -1))
        for segments, exact, requests in next(found for found in shallower if len(found) <= _MAX_PATTERNS):
            uses[url_pattern(f"{origin.scheme}://{origin.authority}", segments, exact=exact)][method] = requests
    return {RuleSpec(url, named_methods(set(methods))): sum(methods.values()) for url, methods in uses.items()}
