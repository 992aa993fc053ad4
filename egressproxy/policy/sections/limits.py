"""`limits:` how many connections there may be, and how long things may take."""

from dataclasses import dataclass, replace

from egressproxy.policy.source import Node


@dataclass(frozen=True)
class Limits:
    connections: int = 4096
    connect_timeout: float = 15.0
    header_timeout: float = 30.0
    idle_timeout: float = 86400.0
    """For a connection with a request in flight. It is long, so that a silent stream is not cut."""
    keepalive_timeout: float = 600.0
    after_close: float = 3600.0
    """How long a closed call keeps its identity."""


def parse(node: Node | None) -> Limits:
    limits = Limits()
    for name, value in node.mapping(*vars(limits)).items() if node else ():
        if name == "connections":
            limits = replace(limits, connections=value.integer(1))
        elif value.duration() or name == "after_close":
            limits = replace(limits, **{name: value.duration()})  # type: ignore[arg-type]
        else:
            raise value.error(f"{name} is zero, so nothing would get through", "write a duration such as 30s")
    return limits
