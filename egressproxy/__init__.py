"""A forward proxy for AI agents. What is exported here is the offered Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from egressproxy.client import Call, Client
    from egressproxy.errors import DaemonUnavailable, EgressError, PolicyError

__all__ = ["Call", "Client", "DaemonUnavailable", "EgressError", "PolicyError"]


def __getattr__(name: str) -> Any:
    # Lazy, because every command and hook imports this package.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{'client' if name in ('Call', 'Client') else 'errors'}"), name)
