import csv
import json
import subprocess

import pytest

from tests.support.proxy import EGRESSPROXY, wait_for


@pytest.fixture(scope="module")
def proxy(make_proxy):
    return make_proxy('tools: {Bash: {allow: ["a.test:*"]}}')


def test_500_retries_are_one_line_in_the_review_and_500_records_in_the_export(proxy, origin):
    done = proxy.run("Bash", "curl", "-s", origin.url("evil.test", "/?try=[1-500]"), call_id="retries")
    for text in (done.stderr, proxy.cli("log", "--blocked", "--call", "retries").stdout):
        (line,) = [line for line in text.splitlines() if "GET https://evil.test" in line]
        assert line.endswith("x500")
    assert "curl -s" in text and "egressproxy allow" in text
    assert "egressproxy allow" not in done.stdout + done.stderr
    assert len(proxy.cli("export", "--format", "jsonl", "--call", "retries").stdout.splitlines()) == 500
    rows = list(csv.DictReader(proxy.cli("export", "--format", "csv", "--call", "retries").stdout.splitlines()))
    assert [row["verdict"] for row in rows] == ["block"] * 500
    assert proxy.output.read_text().count("evil.test") < 20


def test_log_filters(proxy, origin):
    for tool, host in (("Bash", "a.test"), ("Bash", "b.test"), ("other", "a.test")):
        proxy.request(tool, origin.url(host), session="filters")
    proxy.records(3, session="filters")

    def found(*flags):
        lines = proxy.cli("log", "--json", "--session", "filters", *flags).stdout.splitlines()
        return [(record["tool"], record["host"]) for record in map(json.loads, lines)]

    assert len(found("--since", "1h")) == 3
    assert found("--blocked", "--tool", "Bash") == [("Bash", "b.test")]
    assert found("--host", "A.test.") == [("Bash", "a.test"), ("other", "a.test")]
    assert proxy.cli("log", "--since", "soon").returncode == 2


def test_log_follows_new_records(proxy, origin, tmp_path):
    proxy.request("Bash", origin.url(path="/old"), session="follow")
    argv, output = [*EGRESSPROXY, "log", "--follow", "--json", "--session", "follow"], tmp_path / "output"
    with output.open("w") as file, subprocess.Popen(argv, env=proxy.env, stdout=file) as log:
        try:
            wait_for(lambda: "/old" in output.read_text())
            proxy.request("Bash", origin.url(path="/new"), session="follow")
            wait_for(lambda: "/new" in output.read_text())
        finally:
            log.terminate()
    assert len(output.read_text().splitlines()) == 2


def test_a_command_stays_text_in_the_log(proxy, origin):
    proxy.run("Bash", "curl", "-s", "-o", "\x1b]0;title\x07", origin.url(), call_id="escapes")
    text = proxy.cli("log", "--call", "escapes").stdout
    assert "title" in text and not {"\x1b", "\x07"} & set(text)


@pytest.mark.parametrize("form", ["sh", "dotenv", "json"])
def test_the_variables_of_env_put_a_shell_behind_the_proxy(proxy, origin, form):
    text = proxy.cli("env", "--tool", "Bash", "--call-id", f"env-{form}", "--format", form).stdout
    setup, env = ("", json.loads(text)) if form == "json" else (f"set -a\n{text}", {})
    done = subprocess.run(["sh", "-c", f"{setup}curl -fsS {origin.url()}"], env=proxy.env | env, capture_output=True)
    assert done.stdout == b"hello", done.stderr
    assert proxy.records(1, call_id=f"env-{form}")[0]["attribution"] == "credential"


def test_the_exports_that_serve_prints_work_as_the_default_tool(make_proxy, origin):
    bare = make_proxy('tools: {default: {allow: ["a.test:*"]}}')
    wait_for(lambda: "Refusals appear" in bare.output.read_text())
    exports = [line for line in bare.output.read_text().splitlines() if line.startswith("  export")]
    script = "\n".join([*exports, f"curl -fsS {origin.url()}"])
    assert subprocess.run(["sh", "-c", script], env=bare.env, capture_output=True).stdout == b"hello"
    assert bare.records(1)[0]["tool"] == "default"


def test_env_without_a_proxy_says_how_to_start_one(make_proxy):
    done = make_proxy("tools: {}", start=False).cli("env", "--tool", "Bash")
    assert done.returncode == 2 and "egressproxy serve" in done.stderr
