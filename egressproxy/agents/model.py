"""What an agent is about to do, in terms that are the same for every agent."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

AGENT_TOOL = "agent"
SHELL_TOOL = "Bash"
FETCH_TOOL = "WebFetch"
# Commands that the agent runs from its own settings, not at the model's request: hooks, a status line.
HOOK_TOOL = "agent-hook"


def mcp_tool(server: str) -> str:
    """The tool of a whole MCP server. One process serves all its functions, so they cannot be told apart."""
    return f"mcp__{server}__*"


class Phase(StrEnum):
    SESSION_START = "session_start"
    SESSION_END = "session_end"
    BEFORE_TOOL = "before_tool"
    AFTER_TOOL = "after_tool"
    SUBAGENT_START = "subagent_start"
    SUBAGENT_STOP = "subagent_stop"
    OTHER = "other"


@dataclass(frozen=True)
class Event:
    """One hook event."""

    agent: str
    phase: Phase
    session: str
    cwd: Path
    # The policy's name for the tool: Bash, WebFetch, mcp__NAME__FUNCTION, or else the agent's own name for it.
    tool: str = ""
    native_tool: str = ""
    # None where the agent gives no id.
    call_id: str | None = None
    command: str | None = None
    background: bool = False
    urls: tuple[str, ...] = ()
    mcp_server: str | None = None
    subagent: str | None = None
    starts_subagent: bool = False
    arguments: Mapping[str, Any] = field(default_factory=dict)
    # The agent's home folder, which need not be the daemon's.
    home: Path | None = None
    # The agent's own name for the event, which its reply must repeat.
    name: str = ""
