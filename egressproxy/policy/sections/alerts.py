"""`alerts:`"""

from dataclasses import dataclass

from egressproxy.policy.source import Node


@dataclass(frozen=True)
class Alerts:
    pass


def parse(node: Node | None) -> Alerts:
    if node:
        node.mapping()
    return Alerts()
