"""git over SSH through a `tunnel` rule, against a real sshd."""

import os
import shutil
import socket
import subprocess

import pytest

from tests.sandbox.commands import shell
from tests.support.proxy import free_port, wait_for

COMMIT = "git -c user.name=t -c user.email=t@example.test commit -qm"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sshd")
    (folder / "data").write_bytes(os.urandom(3_000_000))
    script = f"""
        ssh-keygen -q -t ed25519 -N '' -f host && ssh-keygen -q -t ed25519 -N '' -f user
        git init -q -b main source && cp data source && git -C source add data && cd source && {COMMIT} first
        git clone -q --bare . ../repo.git
    """
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True)
    port = free_port("127.0.0.2")
    options = {"ListenAddress": f"127.0.0.2:{port}", "HostKey": folder / "host", "PidFile": "none"}
    options |= {"AuthorizedKeysFile": folder / "user.pub", "StrictModes": "no", "LogLevel": "ERROR"}
    argv = [shutil.which("sshd"), "-De", "-f", os.devnull, *(f"-o{name}={value}" for name, value in options.items())]

    def up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.2", port)) == 0

    with subprocess.Popen(argv) as sshd:
        try:
            wait_for(up, what="sshd")
            yield folder, port
        finally:
            sshd.terminate()


@pytest.fixture(scope="module")
def proxy(make_proxy, server):
    folder, port = server
    proxy = make_proxy(
        {"tools": {"Bash": {"allow": [{"host": f"git.test:{port}", "tunnel": True}, f"web.test:{port}"]}}}
    )
    (ssh := proxy.home / ".ssh").mkdir()
    shutil.copy(folder / "user", ssh / "key")
    (ssh / "known_hosts").write_text(f"[git.test]:{port} {(folder / 'host.pub').read_text()}")
    proxy.env["GIT_SSH_COMMAND"] = f"ssh -i {ssh}/key -o UserKnownHostsFile={ssh}/known_hosts -o BatchMode=yes"
    return proxy


def url(server, host):
    return f"ssh://{host}:{server[1]}{server[0]}/repo.git"


@pytest.mark.parametrize("how", ["cooperative", "isolated", "captured"])
def test_git_clones_and_pushes_over_ssh(proxy, server, how):
    script = f"git clone -q {url(server, 'git.test')} {how} && cd {how} && {COMMIT} x --allow-empty"
    script += f" && git push -q origin HEAD:{how}"
    if how == "cooperative":
        done = proxy.run("Bash", "sh", "-c", script, call_id=how)
        done.call_id = how
    else:
        direct = f"export GIT_SSH_COMMAND='{proxy.env['GIT_SSH_COMMAND']}'; " if how == "captured" else ""
        done = shell(proxy, direct + script)
    assert done.returncode == 0, done.stderr
    assert (proxy.work / how / "data").read_bytes() == (server[0] / "data").read_bytes()
    assert (server[0] / "repo.git/refs/heads" / how).exists()

    def tunnels():
        found = [one for one in proxy.records(call_id=done.call_id) if one["kind"] == "tunnel"]
        return found if not any(one["interrupted"] for one in found) else None

    clone, push = wait_for(tunnels)
    assert (clone["verdict"], push["verdict"], clone["host"]) == ("allow", "allow", "git.test")
    assert clone["isolated"] == (how != "cooperative")
    assert clone["bytes_in"] > 3_000_000


@pytest.mark.parametrize(("host", "reason"), [("other.test", "is not allowed"), ("web.test", "has `tunnel`")])
def test_git_prints_why_a_host_without_a_tunnel_rule_is_refused(proxy, server, dns, host, reason):
    done = proxy.run("Bash", "sh", "-c", f"git ls-remote {url(server, host)} 2>&1")
    assert done.returncode == 128
    assert f"No tunnel to {host}" in done.stdout
    assert reason in done.stdout
    assert host not in dns.names
