"""Finding the running proxy, or starting a private one for the length of a command."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from egressproxy.calls.accounts import shared_socket
from egressproxy.client import Call, Client
from egressproxy.engine.config import Config
from egressproxy.errors import EgressError
from egressproxy.state import State, default_policy


class SharedClient(Client):
    """Of the proxy that serves all of the machine's users. `state` is this user's own."""

    def __init__(self, state: State) -> None:
        super().__init__(socket_path=shared_socket())
        self._state = state

    def open_call(self, *names: Any, **more: Any) -> Call:
        """That proxy names the package caches, and cannot make them or clear old ones away."""
        call, root = super().open_call(*names, **more), self._state.client_caches
        named = (Path(value).relative_to(root) for value in call.env.values() if value.startswith(f"{root}/"))
        if cache := next(named, None):
            self._state.prepare()
            try:
                os.utime(root / cache.parts[0])
            except FileNotFoundError:
                from egressproxy.packages.clients.environment import cache_folder

                cache_folder(root, cache.parts[0])
        return call


def running(state: State, policy: Path | None, policy_key: Path | None = None, shared: bool = False) -> Client | None:
    """The proxy of this state folder, or the `shared` one. It is an error if it is not what the user asked for."""
    client, whose = Client(state.root), f"The proxy on {state.root}"
    if shared:
        client, whose = SharedClient(state), "This machine's proxy"
        if state.store:
            raise EgressError(f"{whose} has its own store. Leave out --store, or name another --state.")
    # A private proxy in the place of the machine's would enforce the user's own policy, and tell nobody.
    status = client.status() if shared else client.status_if_running()
    if status is None:
        return None
    if policy and os.path.realpath(policy) != os.path.realpath(status["policy"]):
        raise EgressError(
            f"{whose} serves {status['policy']}, not {policy}. Leave out --policy, or name another --state."
        )
    if policy_key:
        from egressproxy.signing import key_id, load_public

        if key_id(load_public(policy_key)) != status["policy_key"]:
            raise EgressError(f"{whose} was not started with --policy-key {policy_key}. Restart it.")
    return client


@contextmanager
def attach(
    state: State,
    policy: Path | None,
    policy_key: Path | None = None,
    shared: bool = False,
    *,
    needs: Iterable[str] = (),
) -> Iterator[Client]:
    """A client of the running proxy, or of a private one on a free port that writes to the same trace.

    `needs` names modules that the caller will import, which can be loaded while a private proxy starts.
    """
    if client := running(state, policy, policy_key, shared):
        if shared:
            client.request("PUT", "/v1/wrapper")
        yield client
        return
    from egressproxy.engine.workers import Child

    socket_path = state.folder("run") / f"{os.urandom(4).hex()}.sock"
    key = str(policy_key) if policy_key else None
    child = Child(
        Config(str(state.root), str(policy or default_policy()), str(socket_path), state.store, key, quiet=True)
    )
    try:
        for module in needs:
            import_module(module)
        child.wait_until_ready()
        yield Client(socket_path=socket_path)
    finally:
        child.stop()
