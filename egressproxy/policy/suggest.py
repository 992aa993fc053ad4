"""From a refused request to the rules that would admit it, narrowest first. Pure.

A request is the agent's text, so it must not choose how wide its rule is: a path segment that could read as `*`, `$`
or `..` ends the prefix, and every rule is checked against the requests before it is offered.

What this module produces is for operators. It never goes into a response, or into a part of a hook's output that the
model reads.
"""

import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from egressproxy.errors import EgressError, PolicyError
from egressproxy.policy.addresses import LOCALHOST, classify
from egressproxy.policy.names import BadName, Target, canonical_host, is_address, join_authority
from egressproxy.policy.paths import readings
from egressproxy.policy.rules import METHODS, OVERRIDE_HEADERS, WEB_PORTS, WEBSOCKET, Rule, RuleSet, parse_rule
from egressproxy.policy.source import Document, Sources
from egressproxy.refusal import Violation

if TYPE_CHECKING:
    from egressproxy.policy.model import Policy

NOT_DELEGATED = ", and the base policy does not delegate it"
"""Ends the detail of a refusal that no local rule or approval could lift."""
_BARE = re.compile(r"[A-Za-z_][A-Za-z0-9_./-]*")
_KEYWORDS = frozenset({"y", "n", "yes", "no", "on", "off", "true", "false", "null"})
_SEGMENT = re.compile(r"(?:[A-Za-z0-9._~@+=,:!()-]|%[0-9A-Fa-f]{2}){1,200}")
_TRICKY = re.compile(r"[*;#\\\0]|(?:^|/)\.{0,2}(?:/|\Z)")
_MAX_SEGMENTS = 16
# A name becomes a key of `tools`, where glob characters would reach other tools. An MCP server's name is the exception.
_TOOL = re.compile(r"[^*?\[]+|mcp__[^*?\[]+__\*")


@dataclass(frozen=True)
class RuleSpec:
    """An allow rule as it would be written."""

    destination: str
    methods: tuple[str, ...] = ()
    tunnel: bool = False
    secrets: str | None = None

    @classmethod
    def from_data(cls, data: Any) -> "RuleSpec":
        """The checked rule for the JSON form of a policy entry."""
        return cls.of(_compiled(json.dumps(data)).rules[0])

    @classmethod
    def of(cls, rule: Rule) -> "RuleSpec":
        return cls(rule.text, tuple(sorted(rule.methods or ())), rule.tunnel, rule.secrets)

    @property
    def data(self) -> str | dict[str, Any]:
        options = {"methods": list(self.methods), "tunnel": self.tunnel, "secrets": self.secrets}
        given = {name: value for name, value in options.items() if value}
        return (
            {"url" if "://" in self.destination else "host": self.destination, **given} if given else self.destination
        )

    @property
    def yaml(self) -> str:
        return flow(self.data)

    @property
    def rule(self) -> Rule:
        return self._rules.rules[0]

    @property
    def _rules(self) -> RuleSet:
        return _compiled(json.dumps(self.data))

    def admits(self, target: Target, method: str) -> bool:
        rule, rules = self.rule, self._rules
        if rule.host.wildcard and (is_address(target.host) or target.host == LOCALHOST):
            return False
        if target.scheme == "tcp":
            return rule.tunnel and rule.host.matches(target.host) and rule.covers_port(target.port)
        return rule.covers(target, method) and all(any(rules.on_path(target.host, p)) for p in readings(target.path))


class Attempt(NamedTuple):
    """What a request, a tunnel or a DNS question asks of the policy."""

    tool: str
    target: Target
    method: str
    """As rules name it."""
    headers: Sequence[tuple[str, str]] = ()
    host_only: bool = False
    """A DNS question, or a CONNECT that no request followed."""
    any_port: bool = False
    """A DNS question, which names no port."""

    @classmethod
    def to_host(cls, tool: str, host: str, port: int | None = None) -> "Attempt":
        return cls(tool, Target("tcp", host, port or 443, ""), "CONNECT", host_only=True, any_port=port is None)

    @property
    def is_tunnel(self) -> bool:
        return self.target.scheme == "tcp" and not self.host_only

    @property
    def methods(self) -> frozenset[str]:
        """The request's own, and any that an override header asks for."""
        overrides = [value.strip().upper() for name, value in self.headers if name.lower() in OVERRIDE_HEADERS]
        return frozenset({self.method, *overrides})

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "Attempt | None":
        tool, host, port, kind = record.get("tool"), record.get("host"), record.get("port"), record.get("kind")
        if not tool or not host or kind not in ("http", "tunnel", "dns"):
            return None
        url, method = record.get("url") or "", record.get("method") or "CONNECT"
        if kind == "tunnel" and method != "CONNECT":
            return None  # SOCKS5's BIND or UDP, which no rule admits.
        try:
            if kind == "http" and method != "CONNECT" and url:
                verb = WEBSOCKET if record.get("websocket") else method
                return cls(tool, Target.from_url(url), verb, tuple(map(tuple, record.get("headers") or ())))
            if kind == "tunnel":
                return cls(tool, Target("tcp", canonical_host(host), port or 443, ""), "CONNECT")
            return cls.to_host(tool, canonical_host(host), port)
        except BadName:
            return None

    def is_covered_by(self, spec: RuleSpec) -> bool:
        """Like `fits`, but where only a host is asked for, any rule for that host and port will do."""
        if not self.host_only:
            return self.fits(spec)
        return spec.rule.host.matches(self.target.host) and (self.any_port or spec.rule.covers_port(self.target.port))

    def fits(self, rule: RuleSpec) -> bool:
        return all(rule.admits(self.target, method) for method in self.methods)

    @property
    def obstacle(self) -> str | None:
        """Why no rule is offered for this, although one could be written by hand."""
        if is_private_literal(self.target.host):
            return "a rule that names a private address would open it"
        return None if self.names_one_tool else "the tool's name would match other tools"

    @property
    def names_one_tool(self) -> bool:
        return bool(_TOOL.fullmatch(self.tool)) and self.tool.isprintable() and self.tool == self.tool.strip()


@dataclass(frozen=True)
class Suggestion:
    tool: str
    rule: RuleSpec
    label: str

    @property
    def command(self) -> str:
        methods = [word for method in self.rule.methods for word in ("--method", method)]
        tunnel = ["--tunnel"] if self.rule.tunnel else []
        end = ["--"] if self.rule.destination.startswith("-") else []
        return shlex.join(["egressproxy", "allow", "--tool", self.tool, *methods, *tunnel, *end, self.rule.destination])


def narrowest(record: Mapping[str, Any]) -> Suggestion | None:
    """None when an allow rule is not what the request lacked."""
    return next(iter(suggestions([record])), None)


def suggestions(records: Iterable[Mapping[str, Any]], policy: "Policy | None" = None) -> list[Suggestion]:
    """The rules that admit the first refusal and every later one of the same tool, host and port.

    None goes beyond what the base of `policy` delegates. Without a policy, the verdict in each record says that.
    """
    liftable = (one for one in records if policy or not (one.get("detail") or "").endswith(NOT_DELEGATED))
    refused = (Attempt.of(record) for record in liftable if lacked_a_rule(record))
    attempts = [attempt for attempt in refused if attempt and not attempt.obstacle]
    if not attempts:
        return []
    first = attempts[0]
    place = (first.tool, first.target.host, first.target.port)
    rungs = ladder([one for one in attempts if (one.tool, one.target.host, one.target.port) == place])
    base = policy.base if policy else None
    return [one for one in rungs if base is None or base.delegate.has_rule(one.tool, one.rule.rule)]


def lacked_a_rule(record: Mapping[str, Any]) -> bool:
    violation = record.get("violation_type")
    is_tunnel = record.get("kind") == "tunnel" and (record.get("method") or "CONNECT") == "CONNECT"
    return violation == Violation.NOT_ALLOWED or (violation == Violation.PROTOCOL_NOT_ALLOWED and is_tunnel)


def ladder(attempts: Sequence[Attempt]) -> list[Suggestion]:
    """Ever wider rules for attempts that share a tool, a host and a port."""
    tool, target = attempts[0].tool, attempts[0].target
    endpoint = join_authority(target.host, target.port)
    requests = [one for one in attempts if not one.host_only]
    if any(one.target.scheme == "tcp" for one in requests):
        return [Suggestion(tool, RuleSpec(endpoint, tunnel=True), "An uninspected tunnel")]
    rungs: dict[RuleSpec, str] = {}
    if requests:
        origin = f"{requests[0].target.scheme}://{requests[0].target.authority}"
        methods = named_methods({method for one in requests for method in one.methods})
        paths = {plain_path(one.target.path) for one in requests}
        columns = zip(*(segments for segments, _ in paths), strict=False)
        shared = tuple(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))
        if paths == {(shared, True)}:
            rungs[RuleSpec(url_pattern(origin, shared, exact=True), methods)] = "This URL"
            shared = shared[:-1]
        if shared:
            rungs[RuleSpec(url_pattern(origin, shared), methods)] = "This folder"
        if methods:
            rungs[RuleSpec(url_pattern(origin, ()), methods)] = f"Any {', '.join(methods)} here"
    rungs[RuleSpec(join_authority(target.host) if target.port in WEB_PORTS else endpoint)] = "The whole host"
    fitting = (spec for spec in rungs if all(one.fits(spec) for one in requests))
    return [Suggestion(tool, spec, rungs[spec]) for spec in fitting]


def is_private_literal(host: str) -> bool:
    return is_address(host) and classify(host) != "public"


def named_methods(methods: set[str]) -> tuple[str, ...]:
    """Empty, which admits all, when one of them cannot be written in a rule."""
    return tuple(sorted(methods)) if methods <= set(METHODS) else ()


def plain_path(path: str) -> tuple[tuple[str, ...], bool]:
    """The leading segments that mean in a rule what they mean in the request, and whether that is all of them."""
    segments = path.partition("?")[0].removesuffix("/").split("/")[1:]
    if any(".." in unquote(unquote(segment)).replace("\\", "/").replace(";", "/").split("/") for segment in segments):
        return (), False
    plain = tuple(takewhile(_is_plain, segments[:_MAX_SEGMENTS]))
    return plain, len(plain) == len(segments)


def url_pattern(origin: str, segments: Sequence[str], *, exact: bool = False) -> str:
    return f"{origin}/{'/'.join(segments)}{'$' if exact else '/' if segments else ''}"


def flow(value: Any) -> str:
    """A value as one line of YAML."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow, value)) + "]"
    if isinstance(value, str) and _BARE.fullmatch(value) and value.lower() not in _KEYWORDS:
        return value
    return json.dumps(value, ensure_ascii=not str(value).isprintable())


def _is_plain(segment: str) -> bool:
    return bool(_SEGMENT.fullmatch(segment)) and not _TRICKY.search(unquote(unquote(segment)))


@lru_cache(maxsize=512)
def _compiled(text: str) -> RuleSet:
    from egressproxy.policy.syntax import parse_document  # YAML would slow every `log`.

    document = Document(Path("approval"), "approval", Sources(Path()))
    try:
        return RuleSet([parse_rule(parse_document(document, text.encode()))])
    except PolicyError as error:
        raise EgressError(f"This is not a rule: {error.problem}. {error.fix.capitalize()}".strip()) from None
