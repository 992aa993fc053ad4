"""Settings that would defeat the proxy are named, and ordinary ones are not."""

import json

import pytest

from egressproxy.agents import install
from egressproxy.agents.adapter import Setup
from egressproxy.agents.adapters import ADAPTERS, adapter_for
from egressproxy.errors import EgressError

OPEN = ["-s", "danger-full-access"]
NETWORK = ["-c", "sandbox_workspace_write.network_access=true"]
TRUST = '[projects."PROJECT"]\ntrust_level = "trusted"\n'


def setup_with(folder, files, args=(), env=None, isolated=False):
    (folder / "project").mkdir()
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_text(text.replace("PROJECT", str(folder / "project")))
    return Setup({"HOME": str(folder / "home"), **(env or {})}, folder / "project", tuple(args), isolated, folder)


@pytest.mark.parametrize(
    ("agent", "files", "args", "named"),
    [
        (
            "claude",
            {"project/.claude/settings.json": {"env": {"HTTPS_PROXY": ""}}},
            [],
            "settings.json sets HTTPS_PROXY",
        ),
        ("claude", {"project/.claude/settings.local.json": {"env": {"no_proxy": "*"}}}, [], "local.json sets no_proxy"),
        ("claude", {"home/.claude/settings.json": {"disableAllHooks": True}}, [], "sets disableAllHooks"),
        ("claude", {"home/.claude/settings.json": {"sandbox": {"enabled": True}}}, [], "sets sandbox.enabled"),
        ("claude", {"etc/claude-code/managed-settings.json": {"allowManagedHooksOnly": True}}, [], "only managed"),
        ("claude", {}, ['--settings={"env": {"CLAUDE_CODE_SHELL_PREFIX": "x"}}'], "--settings sets CLAUDE_CODE_SHELL"),
        ("claude", {}, ["--bare"], "--bare skips hooks"),
        ("codex", {}, [], "own sandbox (on by default)"),
        ("codex", {"home/.codex/config.toml": 'sandbox_mode = "workspace-write"'}, [], "config.toml) keeps commands"),
        ("codex", {}, ["exec", "-sread-only", *NETWORK], "(read-only, from --sandbox)"),
        ("codex", {"project/.codex/config.toml": 'sandbox_mode = "danger-full-access"'}, [], "on by default"),
        ("codex", {}, [*OPEN, "--disable", "hooks"], "--disable turns features.hooks off"),
        ("codex", {"home/.codex/.env": "export https_proxy=x"}, OPEN, ".env sets https_proxy"),
        (
            "codex",
            {
                "home/.codex/config.toml": TRUST,
                "project/.codex/config.toml": 'shell_environment_policy.set.BASH_ENV=""',
            },
            OPEN,
            "project/.codex/config.toml sets BASH_ENV",
        ),
        ("gemini", {"project/.gemini/settings.json": {"hooksConfig": {"enabled": False}}}, [], "hooksConfig.enabled"),
        ("gemini", {"project/.gemini/settings.json": {"hooksConfig": {"disabled": ["egressproxy"]}}}, [], "disabled"),
        ("gemini", {"project/.gemini/settings.json": {"mcpServers": {"x": {"command": "./x"}}}}, [], "server x by a"),
        ("gemini", {}, ["--sandbox"], "--sandbox turns on"),
    ],
)
def test_a_setting_that_defeats_the_proxy_is_named(tmp_path, agent, files, args, named):
    (conflict,) = ADAPTERS[agent].conflicts(setup_with(tmp_path, files, args))
    assert named in conflict


@pytest.mark.parametrize(
    ("agent", "files", "args"),
    [
        ("claude", {"project/.claude/settings.json": {"env": {"GOPROXY": "off"}, "disableAllHooks": False}}, []),
        (
            "claude",
            {"home/.claude/settings.json": "\ufeff{}\r\n", "project/.claude/settings.json": ""},
            ["--", "--bare"],
        ),
        ("codex", {}, ["exec", "--sandbox=workspace-write", *NETWORK]),
        ("codex", {"home/.codex/fast.config.toml": 'sandbox_mode = "danger-full-access"'}, ["-p", "fast"]),
        ("codex", {}, ["login"]),
        ("gemini", {"project/.gemini/settings.json": '// ours\n{"mcpServers": {"x": {"command": "npx"}}}'}, []),
        ("gemini", {"home/.gemini/settings.json": {"mcpServers": {"x": {"command": "/opt/x"}}}}, []),
    ],
)
def test_ordinary_settings_are_accepted(tmp_path, agent, files, args):
    assert ADAPTERS[agent].conflicts(setup_with(tmp_path, files, args)) == []


@pytest.mark.parametrize("managed", [False, True])
@pytest.mark.parametrize("agent", ADAPTERS)
def test_installed_hooks_are_no_conflict(tmp_path, agent, managed):
    setup = setup_with(tmp_path, {}, OPEN if agent == "codex" else [])
    for change in install.install(ADAPTERS[agent], setup, managed, None).changes:
        change.apply()
    assert ADAPTERS[agent].conflicts(setup) == []


@pytest.mark.parametrize("isolated", [False, True])
def test_an_agents_own_sandbox_is_turned_off_only_under_isolation(tmp_path, isolated):
    setup = setup_with(tmp_path, {}, isolated=isolated)
    codex = ADAPTERS["codex"].plan(setup, tmp_path, tmp_path / "s")
    ADAPTERS["claude"].plan(setup, tmp_path, tmp_path / "s")
    assert ('sandbox_mode="danger-full-access"' in codex.args) == isolated
    assert ("sandbox" in json.loads((tmp_path / "settings.json").read_text())) == isolated


def test_codex_starts_no_server_of_an_untrusted_project(tmp_path):
    setup = setup_with(tmp_path, {"project/.codex/config.toml": '[mcp_servers.x]\ncommand = "x"'})
    plan = ADAPTERS["codex"].plan(setup, tmp_path, tmp_path / "s")
    assert '"enabled"=false' in plan.args[-1]
    assert plan.notes == ["MCP server x stays off until you trust this project and restart."]


def test_what_gemini_saves_in_a_session_reaches_the_users_own_files(tmp_path):
    mine = '{\n  // mine\n  "mcpServers": {"x": {"command": "x"}}\n}\n'
    setup = setup_with(tmp_path, {"home/.gemini/settings.json": mine})
    plan = ADAPTERS["gemini"].plan(setup, tmp_path / "launch", tmp_path / "s")
    copy = tmp_path / "launch/home/.gemini"
    (copy / "oauth_creds.json").write_text("login")
    (copy / "settings.json").write_text(json.dumps(json.loads((copy / "settings.json").read_text()) | {"vim": True}))
    plan.finish()
    assert (setup.home / ".gemini/oauth_creds.json").read_text() == "login"
    assert (setup.home / ".gemini/settings.json").read_text() == mine.replace("}}\n}", '}},\n  "vim": true\n}')


def test_an_agent_is_known_by_its_programs_name():
    assert adapter_for("/opt/bin/codex.js").name == "codex"
    with pytest.raises(EgressError, match="egressproxy run --tool"):
        adapter_for("cursor")
