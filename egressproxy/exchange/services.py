"""What the addons and the control API work with. There is one for each proxy process."""

import asyncio
import logging
from collections.abc import Coroutine
from dataclasses import dataclass, field
from pathlib import Path

from egressproxy.calls.approvals import Approvals
from egressproxy.calls.identity import USER
from egressproxy.calls.registry import Calls, OpenCall
from egressproxy.calls.variables import TrustFiles, proxy_variables, skipping_variables
from egressproxy.exchange.exchange import Exchange
from egressproxy.net.authority import Authority
from egressproxy.net.door import Door
from egressproxy.net.fetcher import Fetcher
from egressproxy.policy.model import Policy
from egressproxy.signing import PublicKey
from egressproxy.state import State
from egressproxy.store.shared import Shared
from egressproxy.trace.writer import Trace

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Services:
    state: State
    policy: Policy
    """The one in force. An Exchange keeps the one that it was judged by."""
    trace: Trace
    shared: Shared
    control_socket: Path
    address: str
    """Where calls reach the proxy, as HOST:PORT."""
    policy_key: PublicKey | None = None
    primary: bool = True
    """False in the extra processes of `--workers`, which have no control socket."""
    policy_error: str | None = None
    """Why the policy on disk is not the one in force."""
    policy_key_file: Path | None = None
    live: set[Exchange] = field(default_factory=set)
    components: list["Component"] = field(default_factory=list)
    authority: Authority = field(init=False)
    trust: TrustFiles = field(init=False)

    def __post_init__(self) -> None:
        self.calls = Calls(self.state, self.shared, self.trace)
        self.door = Door(self.state)
        self.fetcher = Fetcher(self.door, lambda: self.policy)
        self.approvals = Approvals(self.shared, [self.policy_key] if self.policy_key else [])

    @property
    def is_private(self) -> bool:
        """Whether it serves one command, which waits for it to start."""
        return self.control_socket != self.state.control_socket

    def component[T](self, kind: type[T]) -> T:
        return next(component for component in self.components if isinstance(component, kind))

    def proxy_url(self, call: OpenCall | None = None) -> str:
        return f"http://{USER}:{call.token}@{self.address}" if call else f"http://{self.address}"

    def variables(self, tool: str, call: OpenCall | None = None) -> dict[str, str]:
        """The proxy, CA and registry variables of a call, or of traffic with no credential."""
        variables = proxy_variables(self.proxy_url(call), self.trust)
        if self.policy.packages.skip_unsigned:
            variables |= skipping_variables(self.proxy_url(call))
        if (upstream := self.policy.upstream_proxy) and upstream.login_variable:
            # With that login, a command could go to the company's proxy itself.
            variables[upstream.login_variable] = ""
        for component in self.components:
            variables |= component.variables(tool)
        return variables


class Component:
    """A part of the proxy that follows its policy and its life: an addon, the alerts, the pre-flight checks."""

    def __init__(self, services: Services) -> None:
        self.services = services
        self._tasks: set[asyncio.Task[object]] = set()
        self._endless: list[asyncio.Task[object]] = []

    def accept_policy(self, policy: Policy) -> None:
        """Raise EgressError to turn a policy down before it applies. It runs in a thread, also before `running`."""

    def policy_changed(self, policy: Policy) -> None:
        """A policy now applies. It is also called for the first one, before `running`."""

    async def running(self) -> None:
        pass

    async def done(self) -> None:
        for task in self._endless:
            task.cancel()

    def variables(self, tool: str) -> dict[str, str]:
        """What this adds to the environment of a call."""
        return {}

    def spawn(self, work: Coroutine[None, None, object]) -> None:
        """Start work that no request waits for."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._ended)

    def until_done(self, work: Coroutine[None, None, object]) -> None:
        """Start work that goes on for as long as the proxy runs."""
        self._endless.append(task := asyncio.create_task(work))
        task.add_done_callback(self._ended)

    async def settled(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _ended(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("%s could not finish its work: %s", type(self).__name__, error)
