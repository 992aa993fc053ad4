import json
from pathlib import Path

import pytest

from egressproxy.agents import payloads
from egressproxy.agents.model import Phase, mcp_tool
from egressproxy.agents.servers import Server, identify

RECORDED = Path(__file__).parents[3] / "shared/data/hook-payloads"


@pytest.mark.skipif(not RECORDED.is_dir(), reason="the recorded hook payloads are not beside this checkout")
@pytest.mark.parametrize("folder", ["claude-code", "codex", "gemini"])
def test_recorded_payloads_get_the_same_tool_names_from_every_agent(folder):
    names = {"run_shell_command": "Bash", "mcp_demo_get": "mcp__demo__get"}
    files = [file for file in (RECORDED / folder).glob("*.json") if not file.name.startswith("mcp-")]
    assert len(files) >= 5
    for file in files:
        raw, event = json.loads(file.read_text()), payloads.parse(folder.partition("-")[0], file.read_bytes())
        assert event.phase is not Phase.OTHER
        assert event.tool == names.get(raw.get("tool_name"), raw.get("tool_name", ""))
        assert (event.call_id, event.subagent) == (raw.get("tool_use_id"), raw.get("agent_id"))
        assert (event.command is not None) == (event.tool == "Bash")
        assert event.background == ("background" in file.name)
        assert bool(event.urls) == ("WebFetch" in file.name)
        assert event.mcp_server == ("demo" if "demo" in file.name else None)


def test_a_server_cannot_be_named_into_another_servers_rules():
    assert mcp_tool("tracker__evil") == "mcp__tracker_evil__*"
    assert mcp_tool("tracker_") != "mcp__tracker___*"
    assert mcp_tool("de.mo") == "mcp__de_mo__*"


@pytest.mark.parametrize(
    ("argv", "name"),
    [
        (["npx", "docs"], "docs"),
        (["node", "/plugins/a/server.js", "--key=s3"], "plugin"),
        (["npx", "twin"], "unknown"),
        (["npx", "docs", "--more"], None),
        (["node", "/plugins/a/other.js", "--key=s3"], None),
    ],
)
def test_a_server_is_known_by_its_whole_command_line(argv, name):
    servers = [
        Server("docs", ("npx", "docs")),
        Server("plugin", ("node", "${ROOT}/server.js", "--key=$KEY")),
        Server("one", ("npx", "twin")),
        Server("other", ("npx", "twin")),
    ]
    assert identify(servers, argv) == name
