"""`egressproxy console`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from egressproxy.cli.deciding import at_desk, key_option
from egressproxy.cli.options import ADDRESS, Settings, common_options, require_operator

if TYPE_CHECKING:
    from egressproxy.control.desk import Desk


@click.command("console")
@click.option("--listen", type=ADDRESS, default="127.0.0.1:0", help="[default: a free port on 127.0.0.1]")
@click.option("--name", "names", multiple=True, metavar="HOST", help="Also answer to this host name.")
@key_option
@common_options
def command(settings: Settings, listen: tuple[str, int], names: tuple[str, ...], key: Path | None) -> None:
    """Review the trace in a browser, with or without a proxy running. Open the link that this prints."""
    import asyncio
    import signal

    from egressproxy.control.console import PolicyOnDisk, open_console

    require_operator("open the console")

    async def serve(desk: "Desk") -> None:
        following = asyncio.create_task(desk.shared.follow())
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, following.cancel)
        async with open_console(desk, PolicyOnDisk(desk.policy_path), *listen, names=names) as console:
            click.echo(f"Console: {console.url}")
            await asyncio.wait([following])

    at_desk(settings, key, serve)
