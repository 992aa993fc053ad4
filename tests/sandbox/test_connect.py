import socket
import threading

import pytest

from tests.support.proxy import EGRESSPROXY, free_port


@pytest.fixture(scope="module")
def proxy(make_proxy):
    return make_proxy('tools: {Bash: {allow: [{host: "raw.test:*", tunnel: true}]}}')


def test_bytes_pass_both_ways_and_the_answer_outlives_the_input(proxy):
    def reverse():
        with server.accept()[0] as peer:
            peer.sendall(peer.makefile("rb").read()[::-1])

    text = "".join(f"{number} " for number in range(200_000))
    with socket.create_server(("127.0.0.2", 0)) as server:
        threading.Thread(target=reverse, daemon=True).start()
        done = proxy.run("Bash", *EGRESSPROXY, "connect", "RAW.test", server.getsockname()[1], input=text)
    assert (done.returncode, done.stdout == text[::-1]) == (0, True), done.stderr


@pytest.mark.parametrize(("host", "reason"), [("other.test", "Do not try to work around"), ("raw.test", "refused")])
def test_a_refusal_or_a_dead_server_is_explained_and_never_reaches_the_client_as_data(proxy, host, reason):
    with proxy.client.call("Bash") as call:
        env = {"HTTPS_PROXY": call.proxy_url}
        done = proxy.cli("connect", host, free_port("127.0.0.2"), env=env, input="SSH-2.0-test\r\n")
    assert (done.returncode, done.stdout) == (2, "")
    assert f"No tunnel to {host}" in done.stderr
    assert reason in done.stderr


@pytest.mark.parametrize(
    ("host", "url", "reason"),
    [
        ("raw.test", "", "HTTPS_PROXY is not set"),
        ("raw.test", "socks5://call:hunter2@127.0.0.1:1", "not of the form"),
        ("raw.test", "http://call:hunter2@127.0.0.1:{port}", "Cannot reach the proxy"),
        ("raw.test\r\nX: y", "http://127.0.0.1:{port}", "Cannot connect"),
    ],
)
def test_bad_input_is_a_clear_error_without_the_credential(proxy, host, url, reason):
    done = proxy.cli("connect", host, 22, env={"HTTPS_PROXY": url.format(port=free_port())})
    assert done.returncode == 2
    assert reason in done.stderr
    assert "hunter2" not in done.stderr
