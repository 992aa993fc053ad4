"""Whether to ask a browser for its login, which it sends only after a 407.

A browser that has none cannot go on after that, so one that can be served as it is gets asked only for a reason.
"""

import asyncio

from egressproxy.agents import windows
from egressproxy.agents.model import AGENT_TOOL
from egressproxy.calls import browsers
from egressproxy.exchange.exchange import Exchange
from egressproxy.exchange.services import Services
from egressproxy.policy.sections.tools import DEFAULT_TOOL
from egressproxy.policy.suggest import Attempt
from egressproxy.verdict import judge


async def worth_asking(services: Services, ex: Exchange) -> bool:
    sandbox = ex.client.sandbox
    if sandbox.call_id or sandbox.tool not in (None, AGENT_TOOL):
        return False  # No login would change its rules.
    await services.shared.sync()
    if not any(services.calls.open_calls()):
        return False
    if sandbox.tool:
        return "tools" in (services.shared.get(windows.SPACE, sandbox.session or "") or ())
    if ex.policy.enforces(judge(ex.policy, Attempt.to_host(DEFAULT_TOOL, ex.target.host, ex.target.port)).by_rules):
        return True
    return await asyncio.to_thread(browsers.driven_for_a_call, ex.client.address, services.calls.owners_here())
