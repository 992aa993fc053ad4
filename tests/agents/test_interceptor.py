"""The interceptor, under the real agent-hooks-sdk emitter."""

import asyncio

import pytest
import requests
from agent_hooks import AgentContextBuilder, InterceptionBlocked, InterceptionEmitter

from egressproxy import Client
from egressproxy.errors import EgressError
from egressproxy.interceptor import Interceptor, current_call
from egressproxy.trace.reader import Filter, Reader


def framework(client, session):
    interceptor = Interceptor(client, tools={"run_command": "Bash"})
    emitter = InterceptionEmitter(timeout=None)
    emitter.register(interceptor)
    return emitter, AgentContextBuilder(agent_id="a", framework="test", session_id=session), interceptor


def fetch(url):
    call = current_call()
    with requests.Session() as http:
        http.trust_env = False
        return http.get(url, proxies={"all": call.proxy_url}, verify=call.env["SSL_CERT_FILE"]).status_code


def closed(proxy, session):
    with Reader(proxy.state) as reader:
        return {call["call_id"]: bool(call["closed"]) for call in reader.calls(Filter(session=session))}


def test_tools_that_run_at_once_each_get_their_own_call(proxy, origin):
    emitter, events, _ = framework(proxy.client, "both")
    together = asyncio.Barrier(2)

    async def tool(call_id, name):
        await emitter.emit(events.pre_tool_call(call_id=call_id, name=name, args={}))
        await together.wait()
        status = await asyncio.to_thread(fetch, origin.url("shell.test", f"/{call_id}"))
        await emitter.emit(events.post_tool_call(call_id=call_id, name=name, args={}, value=status))
        with pytest.raises(EgressError, match="No tool call is open"):
            current_call()
        return status

    async def both():
        return await asyncio.gather(tool("a", "run_command"), tool("b", "WebFetch"))

    assert asyncio.run(both()) == [200, 403]
    seen = {(r["url"][-1], r["call_id"], r["tool"], r["attribution"]) for r in proxy.records(session="both")}
    assert seen == {("a", "a", "Bash", "credential"), ("b", "b", "WebFetch", "credential")}
    assert closed(proxy, "both") == {"a": True, "b": True}


def test_a_call_that_never_ran_closes_at_shutdown(proxy):
    emitter, events, interceptor = framework(proxy.client, "left")
    asyncio.run(emitter.emit(events.pre_tool_call(call_id="a", name="run_command", args={})))
    assert interceptor.call("left", "a").tool == "Bash"
    assert closed(proxy, "left") == {"a": False}
    asyncio.run(emitter.emit(events.agent_shutdown(reason="completed")))
    assert closed(proxy, "left") == {"a": True}
    with pytest.raises(EgressError, match="is not open"):
        interceptor.call("left", "a")


def test_a_tool_is_denied_while_the_daemon_is_down(tmp_path):
    emitter, events, _ = framework(Client(tmp_path), "down")
    with pytest.raises(InterceptionBlocked, match="egressproxy_unavailable"):
        asyncio.run(emitter.emit(events.pre_tool_call(call_id="a", name="run_command", args={})))
