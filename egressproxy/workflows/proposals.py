"""An operator's desk for a command that runs beside the proxy, or with none running."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from egressproxy import signing
from egressproxy.control.desk import Desk
from egressproxy.state import State
from egressproxy.trace.writer import open_store


@asynccontextmanager
async def open_desk(state: State, policy_path: Path, key: Path | None = None) -> AsyncIterator[Desk]:
    private = signing.load_private(key) if key else None
    async with open_store(state) as (trace, shared):
        yield Desk(state, policy_path, trace, shared, private)
