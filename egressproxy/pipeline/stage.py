"""A control that plugs into the pipeline."""

from collections.abc import Awaitable
from typing import TYPE_CHECKING

from egressproxy.pipeline.exchange import Exchange
from egressproxy.policy.model import Policy

if TYPE_CHECKING:
    from egressproxy.pipeline.services import Services


class Stage:
    """Override what you need; only overridden methods are called, in the order in which they stand here.

    A method that may return an awaitable can be `async`, at a small cost to every request. Any of them refuses by
    raising Refused, or by `ex.refuse` where audit mode should relax it. Any other exception refuses too.
    """

    def __init__(self, services: "Services") -> None:
        self.services = services

    def accept_policy(self, policy: Policy) -> None:
        """Raise EgressError to turn a policy down before it applies. It runs in a thread, also before `start`."""

    def policy_changed(self, policy: Policy) -> None:
        """A policy now applies. It is also called for the first one, before `start`."""

    async def start(self) -> None:
        pass

    async def stop(self) -> None:
        pass

    def identify(self, ex: Exchange) -> Awaitable[None] | None:
        """The credential is good. A stage may replace `ex.identity`."""

    def before_rules(self, ex: Exchange) -> Awaitable[None] | None:
        """`ex.decision` is known but not applied yet. A stage may `ex.grant` the request, or refuse it first."""

    def screen(self, ex: Exchange) -> Awaitable[None] | None:
        """The rules let it pass, and no DNS query was made. A stage may add body filters or set a responder."""

    def prepare(self, ex: Exchange) -> Awaitable[None] | None:
        """The verdict is committed. A stage may change `ex.headers`, which the record will not show."""

    def response(self, ex: Exchange) -> None:
        """The origin's status and `ex.response_headers` have arrived. A stage may change those or add filters."""

    def message(self, ex: Exchange, data: bytes, from_client: bool) -> bytes:
        """One whole WebSocket message, or the payload of a ping, pong or close. Return what to pass on."""
        return data

    def finished(self, ex: Exchange) -> None:
        """It is over, refused (`ex.refusal`) or not. `ex.fields` can still reach the outcome of a forwarded one."""

    def variables(self, tool: str) -> dict[str, str]:
        """What this stage adds to the environment of a call."""
        return {}
