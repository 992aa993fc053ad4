"""The MCP servers that an agent's settings declare, and which of them a starting process is."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from egressproxy.agents.model import UNKNOWN_SERVER

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_ANY_VARIABLE = re.compile(r"\$\{[^}]*\}|\$\w+")


@dataclass(frozen=True)
class Server:
    """A local server has `argv`, a remote one `url`. Variables in them are as written."""

    name: str
    argv: tuple[str, ...] = ()
    url: str = ""


def declared(table: Mapping[str, Any], prefix: str = "") -> list[Server]:
    servers = []
    for name, entry in table.items():
        if not isinstance(entry, Mapping):
            continue
        if isinstance(command := entry.get("command"), str):
            args = entry.get("args")
            servers.append(Server(prefix + name, (command, *map(str, args if isinstance(args, list) else ()))))
        elif isinstance(url := entry.get("httpUrl") or entry.get("url"), str):
            servers.append(Server(prefix + name, url=url))
    return servers


def expand(text: str, env: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda found: env.get(found[1], found[0] if found[2] is None else found[2]), text)


def identify(servers: Iterable[Server], argv: Sequence[str]) -> str | None:
    """The server with this command line. Where two have it, neither may have the other's rules."""
    fitting = [s for s in servers if len(s.argv) == len(argv) and all(map(_fits, s.argv, argv))]
    names = {s.name for s in fitting if s.argv == tuple(argv)} or {s.name for s in fitting}
    return UNKNOWN_SERVER if len(names) > 1 else next(iter(names), None)


def _fits(template: str, word: str) -> bool:
    first, *others = _ANY_VARIABLE.split(template)
    if not others:
        return word == template
    if not word.startswith(first):
        return False
    rest = word[len(first) :]
    for part in others[:-1]:
        if part not in rest:
            return False
        rest = rest[rest.index(part) + len(part) :]
    return rest.endswith(others[-1])
