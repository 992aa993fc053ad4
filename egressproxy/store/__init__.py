"""Storage: an append-only table of events, and a small table of state that all proxy processes share."""

from egressproxy.state import State
from egressproxy.store.backend import Backend, Source


async def open_backend(state: State) -> Backend:
    from egressproxy.store.sqlite import SqliteBackend

    return await SqliteBackend.open(state.prepare().trace)


def open_source(state: State) -> Source:
    from egressproxy.store.sqlite import SqliteSource

    return SqliteSource(state.trace)
