"""The sockets that hooks talk to. They take events and start an agent's tools, and can open no call of another kind."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from egressproxy.agents import payloads, wire
from egressproxy.agents.model import HookEvent, Phase
from egressproxy.calls.ancestry import peer_pid, peer_uid
from egressproxy.errors import EgressError
from egressproxy.files import socket_address
from egressproxy.hooks.session import Session

log = logging.getLogger(__name__)

_LARGEST = 64 * 1024 * 1024
# Within the hook's own patience, so that the agent hears why.
_SECONDS = 40

Finder = Callable[[str, str], Awaitable[Session]]
"""From an agent's name and its own session id."""


class HookSocket:
    def __init__(self, path: Path, find: Finder, account: int | None = None) -> None:
        """With `account`, it is for that user alone, to whom the proxy cannot give the file."""
        self.path, self._find, self._account = path, find, account
        self._server: asyncio.Server | None = None

    async def start(self) -> None:
        listener = socket.socket(socket.AF_UNIX)
        try:
            if self.path.is_socket():
                self.path.unlink()
            with socket_address(self.path) as address:
                listener.bind(address)
            self.path.chmod(0o600 if self._account is None else 0o666)
        except OSError as error:
            listener.close()
            raise EgressError(f"The proxy cannot listen for hooks at {self.path}: {error.strerror}.") from None
        self._server = await asyncio.start_unix_server(self._serve, sock=listener)

    async def restore(self) -> None:
        """Listen again if the file was deleted. Its folder is the proxy's to make only if it is for another user."""
        if self._server and not self.path.is_socket():
            if self._account is not None:
                for folder in (self.path.parent.parent, self.path.parent):
                    folder.mkdir(0o711, exist_ok=True)
            self._server.close()
            await self.start()
            log.warning("%s was deleted, and is back.", self.path)

    def stop(self) -> None:
        if self._server:
            self._server.close()
            self.path.unlink(missing_ok=True)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError):
            try:
                link = writer.get_extra_info("socket")
                if self._account is None or self._account == peer_uid(link):
                    writer.write((await self._answer(reader, peer_pid(link))).encode())
                    await writer.drain()
            finally:
                writer.close()

    async def _answer(self, reader: asyncio.StreamReader, pid: int | None) -> wire.HookReply:
        event: HookEvent | None = None
        code = wire.BLOCK
        try:
            async with asyncio.timeout(_SECONDS):
                request = wire.decode(await _read(reader))
                if isinstance(request, wire.WrapRequest):
                    code = wire.CANNOT_RUN
                    session = await self._find(request.agent, request.env.get("CLAUDE_CODE_SESSION_ID", ""))
                    return await session.wrap(request, pid)
                event = payloads.parse(request.agent, request.payload, request.home)
                return await (await self._find(request.agent, event.session)).event(event, request.payload)
        except EgressError as error:
            reason = str(error).rstrip(".")
        except Exception as error:
            log.exception("A hook request failed")
            reason = f"a check failed with {type(error).__name__}"
        if event and event.phase is not Phase.BEFORE_TOOL:
            return wire.HookReply(1, stderr=f"egressproxy: {reason}.\n")
        return wire.HookReply(code, stderr=f"egressproxy: refused, since {reason}. Do not work around this.\n")


async def _read(reader: asyncio.StreamReader) -> bytes:
    message = bytearray()
    while chunk := await reader.read(1 << 20):
        message += chunk
        if len(message) > _LARGEST:
            raise EgressError(f"the hook's payload is over {_LARGEST >> 20} MiB")
    return bytes(message)
