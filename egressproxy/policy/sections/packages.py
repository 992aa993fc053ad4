"""`packages:`"""

from dataclasses import dataclass

from egressproxy.policy.source import Node


@dataclass(frozen=True)
class Packages:
    pass


def parse(node: Node | None) -> Packages:
    if node:
        node.mapping()
    return Packages()
