"""The layout of docs/containers.md, with network namespaces in the place of a container runtime."""

import contextlib
import re
import select
import socket
import subprocess
from pathlib import Path

import pytest

from tests.sandbox.unprivileged import REPOSITORY
from tests.support.proxy import wait_for
from tests.support.stock import start_stock

PAGE = (REPOSITORY / "docs/containers.md").read_text()
GATEWAY, BEYOND = "10.200.0.1", "192.0.2.2"


def sh(script, prefix=(), **options):
    subprocess.run([*prefix, "sh", "-ec", script], check=True, text=True, **options)


@contextlib.contextmanager
def neighbour(interface, ours, theirs, *argv):
    """A network namespace joined to this one. Yields the words that run a command in it."""
    holder = ["unshare", "-n", "sh", "-c", 'echo; exec "$@"', "sh", *argv]
    with subprocess.Popen(holder, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            enter = ["nsenter", f"--net=/proc/{process.pid}/ns/net"]
            sh(f"ip link add {interface} type veth peer name eth0 netns {process.pid}")
            sh(f"ip address add {ours}/24 dev {interface}; ip link set {interface} up")
            sh(f"ip address add {theirs}/24 dev eth0; ip link set eth0 up; ip route add default via {ours}", enter)
            yield enter
        finally:
            process.kill()


@pytest.fixture(scope="module")
def container():
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    server = "import socket, time; server = socket.create_server(('', 8000)); time.sleep(3600)"
    with (
        neighbour("uplink", "192.0.2.1", BEYOND, "python3", "-c", server),
        neighbour("agents0", GATEWAY, "10.200.0.2", "sleep", "3600") as enter,
    ):
        yield [*enter, "setpriv", "--inh-caps=-all", "--ambient-caps=-all"]


@pytest.fixture
def rules(container):
    def load():
        sh("nft -f -", input=re.search(r"```nft\n(.*?)```", PAGE, re.DOTALL)[1])

    yield load
    sh("nft flush ruleset")


def test_the_rules_close_the_host_and_all_that_lies_beyond_it(container, rules):
    def reaches(address, port):
        script = f"exec 3<>/dev/tcp/{address}/{port}"
        return subprocess.run([*container, "bash", "-c", script], capture_output=True).returncode == 0

    def asks(resolver):
        subprocess.run([*container, "bash", "-c", f"echo question >/dev/udp/{GATEWAY}/53"], check=True)
        return bool(select.select([resolver], [], [], 1)[0] and resolver.recv(100))

    with socket.create_server(("", 2222)), socket.socket(type=socket.SOCK_DGRAM) as resolver:
        resolver.bind(("", 53))
        wait_for(lambda: reaches(BEYOND, 8000), what="the way out that the rules close")
        assert reaches(GATEWAY, 2222)
        assert asks(resolver)
        rules()
        assert not asks(resolver)
        assert not reaches(BEYOND, 8000)
        assert not reaches(GATEWAY, 2222)


def test_the_container_works_through_the_proxy(container, rules, make_proxy, origin):
    rules()
    proxy = make_proxy('tools: {Bash: {allow: ["a.test:*"]}}', "--listen", f"{GATEWAY}:8080")
    copied = " ".join(f'{name}="${{{name}:?}}"' for name in re.findall(r"-e (\w+)", PAGE.split("docker run")[1]))
    allowed, refused = origin.url("a.test"), origin.url("b.test")
    script = f"""
        curl -sS {allowed}
        python3 -c 'import urllib.request as u; print(u.urlopen("{allowed}").read().decode())'
        curl -sS -o /dev/null -w '%{{http_code}}' {refused}
    """
    start = f'exec env -i PATH="$PATH" {copied} "$@"'
    done = proxy.run("Bash", "sh", "-c", start, "sh", *container, "sh", "-ec", script, call_id="boxed")
    assert done.stdout == "hellohello\n403", done.stderr
    records = proxy.records(3, call_id="boxed")
    assert [record["verdict"] for record in records] == ["allow", "allow", "block"]
    assert all(record["client"].startswith("10.200.0.2:") for record in records)


def test_mitmproxys_own_limit_on_who_may_connect_still_applies(container, make_proxy, origin):
    proxy = make_proxy('tools: {default: {allow: ["a.test:*"]}}', start=False)
    start_stock(proxy, "--listen-host=0.0.0.0", "--set=block_private=true")
    url = origin.url("a.test", tls=False)
    assert proxy.request(None, url).text == "hello"
    done = subprocess.run([*container, "curl", "-sS", "-x", f"{GATEWAY}:{proxy.port}", url], capture_output=True)
    assert done.returncode in (52, 56), done  # connected, then cut off
