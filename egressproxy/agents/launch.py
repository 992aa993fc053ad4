"""What `egressproxy agent` tells the daemon about the agent that it is starting."""

from dataclasses import dataclass
from typing import Any, Self

from egressproxy.agents.servers import Server
from egressproxy.agents.spawning import Wrapping


@dataclass(frozen=True)
class Launch:
    agent: str
    session: str
    pid: int
    socket: str
    cwd: str
    home: str
    wrapping: Wrapping
    servers: tuple[Server, ...] = ()

    @classmethod
    def from_json(cls, body: Any) -> Self:
        servers = tuple(Server(one["name"], tuple(one["argv"]), one["url"]) for one in body["servers"])
        return cls(**{**body, "wrapping": Wrapping(**body["wrapping"]), "servers": servers})
