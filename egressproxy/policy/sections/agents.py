"""`agents:`"""

from dataclasses import dataclass

from egressproxy.policy.source import Node


@dataclass(frozen=True)
class Agents:
    pass


def parse(node: Node | None) -> Agents:
    if node:
        node.mapping()
    return Agents()
