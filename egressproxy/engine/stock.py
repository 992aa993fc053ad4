"""The same controls inside a stock mitmdump or mitmweb.

mitmproxy keeps its listener, and every connection that it accepts is handed to our front. Its other addons are shown
each flow once it is over, with redacted headers and no body, so they can display traffic but never change it.
"""

import asyncio
import logging
import os
import socket
from pathlib import Path
from typing import Any

from mitmproxy import ctx, exceptions
from mitmproxy.addonmanager import Loader

from egressproxy.addons.observers import Observed
from egressproxy.engine.config import Config
from egressproxy.engine.daemon import Daemon
from egressproxy.errors import EgressError
from egressproxy.mitm import takeover
from egressproxy.net import own_ports
from egressproxy.policy.names import join_authority
from egressproxy.state import State, default_policy, default_state

log = logging.getLogger(__name__)

# Each would lead the user to believe that traffic is handled in a way that it is not, or would send some itself.
_UNSAFE = (
    *("ssl_insecure", "ignore_hosts", "allow_hosts", "tcp_hosts", "udp_hosts", "emudhra", "emudhra_old", "certs"),
    *("proxyauth", "upstream_auth", "map_remote", "map_local", "modify_headers", "modify_body", "intercept"),
    *("client_replay", "server_replay", "stickycookie", "stickyauth", "block_list", "client_certs"),
    *("ssl_verify_upstream_trusted_ca", "ssl_verify_upstream_trusted_confdir", "connect_addr"),
)


def unsafe_options(options: Any) -> list[str]:
    found = [name for name in _UNSAFE if getattr(options, name, None)]
    found += [] if getattr(options, "validate_inbound_headers", True) else ["validate_inbound_headers"]
    return found + [f"mode {mode}" for mode in options.mode if mode.partition("@")[0] != "regular"]


class Egress:
    """There is one for each process, so that reloading the script, even a broken one, never drops the policy."""

    def __init__(self) -> None:
        self._task: asyncio.Task[None] | None = None
        self._daemon: Daemon | None = None
        self._up = asyncio.Event()

    def load(self, loader: Loader) -> None:
        loader.add_option("egress_policy", str, "", "The egressproxy policy [default: EGRESSPROXY_POLICY, or yours].")
        loader.add_option(
            "egress_state", str, "", "The egressproxy state folder [default: EGRESSPROXY_STATE, or yours]."
        )
        if self._task is None:
            takeover.install(self._accept)

    def configure(self, updated: set[str]) -> None:
        if unsafe := unsafe_options(ctx.options):
            raise exceptions.OptionsError(
                f"egressproxy refuses these unsafe options: {', '.join(unsafe)}. Its policy has the settings that apply."
            )

    def running(self) -> None:
        self._task = self._task or asyncio.create_task(self._serve())

    async def _serve(self) -> None:
        try:
            self.configure(set())
            host, port = takeover.listen_addresses()[0]
            config = self._config(join_authority({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port))
            daemon = Daemon(config, Observed)
            async with daemon.running() as stack:
                for address in takeover.listen_addresses():
                    stack.enter_context(own_ports.claim(daemon.services.state, *address))
                log.info("egressproxy enforces %s. Its CA is in %s.", config.policy, daemon.services.trust.bundle)
                self._daemon = daemon
                self._up.set()
                await daemon.stopping.wait()
        except (EgressError, exceptions.OptionsError, OSError) as error:
            os.write(2, f"egressproxy: {error}\n".encode())
        except Exception:
            log.exception("egressproxy failed")
        # Only a shutdown of mitmproxy, which cancels this task, is a good end.
        os._exit(2)

    def _config(self, address: str) -> Config:
        state = State(Path(ctx.options.egress_state or default_state()).absolute())
        return Config(
            state=str(state.root),
            policy=ctx.options.egress_policy or str(default_policy()),
            control_socket=str(state.control_socket),
            store=os.environ.get("EGRESSPROXY_STORE"),
            policy_key=os.environ.get("EGRESSPROXY_POLICY_KEY"),
            listen=None,
            advertise=address,
        )

    async def _accept(self, sock: socket.socket) -> None:
        await self._up.wait()
        assert self._daemon
        self._daemon.front.accept(sock)


EGRESS = Egress()
