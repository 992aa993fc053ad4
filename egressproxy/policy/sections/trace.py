"""`trace:`"""

from dataclasses import dataclass

from egressproxy.policy.source import Node


@dataclass(frozen=True)
class TraceSettings:
    pass


def parse(node: Node | None) -> TraceSettings:
    if node:
        node.mapping()
    return TraceSettings()
