"""The entry point of a private proxy or an extra worker. See `workers`."""

import gc
import json
import os
import signal
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from egressproxy.engine.config import Config
from egressproxy.errors import EgressError

if TYPE_CHECKING:
    from egressproxy.engine.daemon import Daemon


def _answer(error: str | None) -> None:
    with suppress(BrokenPipeError):  # Its command was interrupted, and has closed our input too.
        os.write(1, json.dumps({"error": error}).encode() + b"\n")
    os.dup2(2, 1)


def _ready(daemon: "Daemon") -> None:
    import asyncio

    gc.enable()
    loop = asyncio.get_running_loop()

    def parent_gone() -> None:
        loop.remove_reader(0)
        daemon.stopping.set()

    loop.add_reader(0, parent_gone)
    _answer(None)


if __name__ == "__main__":
    # One that is told to stop while it loads has nothing to finish, and should print no traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Starting makes many objects and next to no garbage, and a command is waiting.
    gc.disable()
    from egressproxy.engine.daemon import run

    try:
        run(Config.loads(sys.stdin.buffer.readline()), _ready)
    except (EgressError, OSError) as error:
        _answer(str(error))
        sys.exit(2)
