"""Puts a server on loopback at a distance, as one on another machine is."""

import asyncio
import socket
import threading
from contextlib import contextmanager, suppress

import uvloop

from benchmarks.rig.proxies import LOOPBACK


@contextmanager
def at_a_distance(port, round_trip):
    """Gives a port that leads to `port`, and delays all that passes by half of `round_trip` seconds each way."""
    if not round_trip:
        yield port
        return

    async def relay(reader, writer):
        await asyncio.sleep(round_trip)  # TCP's handshake.
        far_reader, far_writer = await asyncio.open_connection(LOOPBACK, port)
        await asyncio.gather(_delay(reader, far_writer, round_trip / 2), _delay(far_reader, writer, round_trip / 2))

    loop = uvloop.new_event_loop()
    listener = socket.create_server((LOOPBACK, 0))
    server = loop.run_until_complete(asyncio.start_server(relay, sock=listener))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield listener.getsockname()[1]
    finally:
        loop.call_soon_threadsafe(server.close)


async def _delay(reader, writer, seconds):
    loop, on_the_way = asyncio.get_running_loop(), asyncio.Queue()

    async def deliver():
        while (piece := await on_the_way.get())[1]:
            await asyncio.sleep(max(0, piece[0] - loop.time()))
            if not writer.is_closing():
                writer.write(piece[1])
        writer.close()

    delivering = asyncio.create_task(deliver())
    with suppress(ConnectionError):
        while data := await reader.read(1 << 20):
            on_the_way.put_nowait((loop.time() + seconds, data))
    on_the_way.put_nowait((0, b""))
    await delivering
