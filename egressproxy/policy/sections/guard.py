"""`guard:`"""

from dataclasses import dataclass

from egressproxy.policy.source import Node


@dataclass(frozen=True)
class Guard:
    pass


def parse(node: Node | None) -> Guard:
    if node:
        node.mapping()
    return Guard()
