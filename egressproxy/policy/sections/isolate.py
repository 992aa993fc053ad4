"""`isolate:`"""

from dataclasses import dataclass

from egressproxy.policy.source import Node


@dataclass(frozen=True)
class Isolate:
    pass


def parse(node: Node | None) -> Isolate:
    if node:
        node.mapping()
    return Isolate()
