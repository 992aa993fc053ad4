"""What a new user does: `init`, then `agent`, with each real agent, with and without `--isolate`."""

import re

import pytest

from tests.agents.harness import AGENTS, EGRESSPROXY, Scene

pytestmark = pytest.mark.slow

DOCS = "https://docs.python.org"


@pytest.fixture(scope="module", params=[f"{agent}{how}" for agent in AGENTS for how in ("", "-isolated")])
def run(request, tmp_path_factory):
    agent, _, isolated = request.param.partition("-")
    scene = Scene(tmp_path_factory.mktemp(f"{agent} é"), agent)
    scene.policy.unlink()
    assert scene.execute([*EGRESSPROXY, "init"]).code == 0
    (scene.project / "sub").mkdir()
    (scene.project / "keep").touch()
    scene.forbid_rm()
    scene.add_mcp_server()
    # Each waits for the other, so the two are running at once however the agent schedules them.
    first = f"until [ -e second ]; do sleep 0.1; done; curl -sS {DOCS}/first >first"
    second = f"curl -sS {DOCS}/second >second; until [ -s first ]; do sleep 0.1; done"
    turns = [
        [scene.shell("id_shell", f"curl -sS {DOCS}/shell >result")],
        [scene.in_background("id_first", first), scene.shell("id_second", second)],
        [scene.mcp("id_mcp", f"{DOCS}/mcp")],
        [scene.shell("id_rm", "rm keep")],
        [scene.shell("id_cd", "cd sub && pwd")],
        [scene.shell("id_pwd", "pwd")],
    ]
    if agent != "codex":
        turns.append([scene.fetch("id_fetch", f"{DOCS}/redirect"), scene.fetch("id_no", "https://refused.test/no")])
    done = scene.run(turns, isolate=bool(isolated))
    assert (done.code, done.stdout.strip()) == (0, "done"), done.stderr
    assert {record["isolated"] for record in done.records if record["kind"] == "http"} == {bool(isolated)}
    return done


def test_a_shell_call_does_its_work_under_its_own_id(run):
    assert run.who("/shell") == ("Bash", "id_shell", "credential", "allow")
    assert (run.scene.project / "result").read_text() == "origin-ok /shell\n"
    assert "://call:" not in run.seen_by_model


def test_two_calls_at_once_keep_their_ids(run):
    assert run.who("/first") == ("Bash", "id_first", "credential", "allow")
    assert run.who("/second") == ("Bash", "id_second", "credential", "allow")


def test_an_mcp_server_runs_and_may_reach_nothing_until_it_is_listed(run):
    assert run.who("/mcp") == ("mcp__demo__*", "id_mcp", "window", "block")
    assert "failed: 403" in run.output("id_mcp")
    assert re.search(r"refused:\\n- docs\.python\.org[^\"]*not_allowed", run.seen_by_model)


def test_fetches_get_the_fetch_rules(run):
    if run.scene.agent == "codex":  # which has no fetch tool
        assert "WebFetch" not in {record["tool"] for record in run.records}
        return
    assert run.who("/redirect") == run.who("/landed") == ("WebFetch", "id_fetch", "matched", "allow")
    assert "origin-ok /landed" in run.seen_by_model
    # Under isolation Gemini CLI gets no further than its own look-up of the name.
    refusals = [record for record in run.records if record["host"] == "refused.test"]
    assert set(map(run.who, refusals)) == {("WebFetch", "id_no", "matched", "block")}
    assert "refused.test. Destination not allowed" in run.seen_by_model


def test_the_agents_own_rules_and_cd_still_work(run):
    assert (run.scene.project / "keep").exists()
    assert re.search("denied|forbid", run.output("id_rm"), re.IGNORECASE)
    assert "project/sub" in run.output("id_cd")
    # Only Claude Code keeps a shell's folder from one call to the next.
    assert ("project/sub" in run.output("id_pwd")) == (run.scene.agent == "claude")
