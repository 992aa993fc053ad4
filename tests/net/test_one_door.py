"""Every upstream socket opens in one place, and that place checks for itself."""

import ast
import asyncio

import pytest

from egressproxy.net.door import Door
from egressproxy.policy.load import load
from egressproxy.refusal import Refused
from tests.support.tools import ROOT

DIALLERS = {"connect", "connect_ex", "sock_connect", "create_connection", "open_connection", "start_connection"}
DIALLERS |= {"urlopen", "ClientSession", "HTTPConnection", "HTTPSConnection", "TCPConnector"}
DIALS = [
    ("aiohappyeyeballs.start_connection(candidates", "the door"),
    ("asyncpg.connect(self._dsn", "the operator's database"),
    ("self.address.connect(", "the operator's database, through the call above"),
    ("self.address.connect(", "the same, for the sums that are written in the background"),
    ("address.connect(", "the same, to prepare it for shipping"),
    ("self._address.connect(", "the operator's database, through the call above"),
    ("socket.create_connection(address", "a client of the control API"),
    ("socket.create_connection(address", "a client of the control API, with TLS"),
    ("aiohttp.TCPConnector(", "a tool's own session, to the proxy"),
    ("aiohttp.ClientSession(", "the same"),
    ("sock.connect(address", "a client of the control API, on its Unix socket"),
    ("probe.connect(address", "whether the control API's Unix socket answers"),
    ("proxy.connect(name", "a sandbox's launcher, to the proxy's Unix socket"),
    ("launcher.connect(LAUNCHER", "a shell in a sandbox, to its launcher's Unix socket"),
    ("socket.create_connection(address", "`connect`, to the proxy"),
    ("socket.create_connection((proxy.hostname, proxy.port or 80)", "a browser's launcher, to the proxy"),
    ("connect(host", "`connect`, through the call above"),
    ("http.client.HTTPConnection(proxy.hostname or ''", "`drill`, to the proxy"),
]
"""Each call in the package that opens a connection, up to its first argument, and where it leads."""


def dials(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", getattr(node.func, "id", "")) in DIALLERS:
            name, keywords = ast.unparse(node.func), {each.arg: ast.unparse(each.value) for each in node.keywords}
            is_handed_its_socket = "sock" in keywords or keywords.get("connector", "").startswith("_ThroughTheDoor(")
            if "sqlite" not in name and not is_handed_its_socket:
                yield f"{name}({''.join(map(ast.unparse, node.args[:1]))}"


def test_no_other_call_in_any_file_opens_a_connection():
    files = [*(ROOT / "egressproxy").rglob("*.py"), *(ROOT / "clients/python/egressproxy_client").glob("*.py")]
    found = [call for path in files for call in dials(path)]
    assert sorted(found) == sorted(call for call, _ in DIALS)


def test_the_door_stays_shut_when_its_caller_ignores_a_refusal(make_proxy, origin, dns, untouched):
    user = make_proxy(f'dns: {{resolvers: ["{dns.address}"]}}', start=False)

    async def force():
        door = Door(user.state)
        route = await door.route(load(user.policy), "a.test", origin.http_port)
        await door.open(route._replace(refusal=None))

    with pytest.raises(Refused) as caught:
        asyncio.run(force())
    assert caught.value.refusal.violation == "private_address"
    assert origin.connections == 0
