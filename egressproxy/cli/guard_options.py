"""What `scan`, `trust`, `baseline`, `incident` and `drill` share."""

from typing import TYPE_CHECKING, Any

import click

from egressproxy.cli.options import Settings
from egressproxy.text import printable

if TYPE_CHECKING:
    from egressproxy.policy.model import Policy


def policy_or_defaults(settings: Settings) -> "Policy":
    """These commands are of use before any policy is written, as in CI."""
    from egressproxy.policy.load import load

    if settings.named_policy or settings.policy_path.exists():
        return settings.load_policy()
    return load(settings.policy_path, text="version: 1\n")


def say(line: str = "") -> None:
    """File names and settings come from whoever wrote them, so they never reach the terminal raw."""
    click.echo(printable(line))


def record_admin(settings: Settings, detail: str, **notes: Any) -> None:
    import asyncio

    from egressproxy.trace.writer import open_store

    async def record() -> None:
        async with open_store(settings.state) as (trace, _):
            await trace.record("admin", detail=detail, notes=notes)

    asyncio.run(record())
