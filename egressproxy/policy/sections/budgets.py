"""`budgets:`"""

from dataclasses import dataclass

from egressproxy.policy.source import Node


@dataclass(frozen=True)
class Budgets:
    pass


def parse(node: Node | None) -> Budgets:
    if node:
        node.mapping()
    return Budgets()
