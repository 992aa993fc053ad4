"""What the guard knows about a session. It is in the shared state, so every process sees it and a restart keeps it."""

from dataclasses import asdict, dataclass, field

from egressproxy.errors import EgressError
from egressproxy.store.shared import Shared

_SPACE = "guard-sessions"
_FORMAT = 1
_KEPT_SECONDS = 90 * 86400


@dataclass(frozen=True)
class Standing:
    workspace: str
    home: str
    untrusted: dict[str, str] = field(default_factory=dict)
    """Digests by path. They stay when a file is changed or removed, since the agent has already read it."""
    drift: str | None = None


def standing_of(shared: Shared, session: str | None) -> Standing | None:
    entry = shared.get(_SPACE, session) if session else None
    if entry and entry["version"] != _FORMAT:
        raise EgressError(f"What is known of session {session} was written by a newer egressproxy. Upgrade it.")
    return Standing(**entry["standing"]) if entry else None


async def keep(shared: Shared, session: str, standing: Standing) -> None:
    if standing != standing_of(shared, session):
        await shared.put(_SPACE, session, {"version": _FORMAT, "standing": asdict(standing)}, _KEPT_SECONDS)
