"""`secrets:`"""

from dataclasses import dataclass

from egressproxy.policy.source import Node


@dataclass(frozen=True)
class Secrets:
    pass


def parse(node: Node | None) -> Secrets:
    if node:
        node.mapping()
    return Secrets()
