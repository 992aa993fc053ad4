"""Claude Code. Hooks come from `--settings`; shells, hooks and MCP servers all start through its shell prefix."""

import json
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from egressproxy.agents import scripts
from egressproxy.agents.adapter import Adapter, Plan, Role, Setup, Spawn, with_hooks
from egressproxy.agents.model import UNKNOWN_SERVER, mcp_tool
from egressproxy.agents.servers import Server, declared, identify
from egressproxy.agents.settings import (
    Layer,
    listed_after,
    merged,
    options,
    overrides,
    parse_layer,
    project_folders,
    read_layer,
    take_option,
    winner,
)
from egressproxy.agents.wire import WrapRequest
from egressproxy.errors import EgressError

PREFIX = "CLAUDE_CODE_SHELL_PREFIX"
INSTALLED_PREFIX = "egressproxy/shell-prefix"
_NO_HOOKS = ("CLAUDE_CODE_SIMPLE", "CLAUDE_CODE_SAFE_MODE")
_FLAGS = {
    "--bare": "skips hooks",
    "--safe-mode": "skips hooks",
    "--bg": "runs the session in a process that outlives this proxy",
    "--background": "runs the session in a process that outlives this proxy",
    "--desktop": "runs the session in another program",
    "--cloud": "runs the session on another machine",
}
_SHELL_CALL = re.compile(r"&& pwd -P >\| [^\n]+\Z")


def prefix_script(hook: str, own_hooks: str) -> str:
    return f'case $1 in {own_hooks}) eval "exec $1";; esac\nexec {hook} --wrap prefix "$@"'


class Claude(Adapter):
    name = "claude"
    title = "Claude Code"
    events = (
        *("SessionStart", "SessionEnd", "PreToolUse", "PostToolUse", "PostToolUseFailure", "PostToolBatch"),
        *("Stop", "SubagentStop"),
    )
    pins = MappingProxyType({("allowManagedHooksOnly",): True})

    def settings_file(self, setup: Setup, managed: bool) -> Path:
        if not managed:
            return Path(setup.env.get("CLAUDE_CONFIG_DIR") or setup.home / ".claude") / "settings.json"
        system = "Library/Application Support/ClaudeCode" if sys.platform == "darwin" else "etc/claude-code"
        return setup.root / system / "managed-settings.json"

    def handler(self, event: str, command: str) -> dict[str, Any]:
        return super().handler(event, command) | ({"onFailure": "block"} if event == "PreToolUse" else {})

    def conflicts(self, setup: Setup) -> list[str]:
        managed = self._managed(setup)
        layers = [*self._ordinary(setup), *managed]
        found = [f"{flag} {effect}. Leave it out." for flag, effect in _FLAGS.items() if flag in options(setup.args)]
        found += [f"{name} is set, which skips hooks. Unset it." for name in _NO_HOOKS if setup.env.get(name)]
        for layer in [*layers, Layer(str(self._state(setup).source), {"env": self._state(setup).table("env")})]:
            env = layer.table("env")
            if str(env.get(PREFIX)).endswith(INSTALLED_PREFIX):
                del env[PREFIX]
            found += overrides(layer.source, env, PREFIX, "NODE_EXTRA_CA_CERTS", *_NO_HOOKS)
        if not setup.env.get(PREFIX, INSTALLED_PREFIX).endswith(INSTALLED_PREFIX):
            found.append(f"{PREFIX} is set, and the proxy needs it to tell tools apart. Unset it.")
        has_managed_hooks = bool(self.installed(setup, managed=True))
        disabled, source = winner(managed if has_managed_hooks else layers, "disableAllHooks")
        if disabled:
            found.append(f"{source} sets disableAllHooks, and the proxy needs hooks to name calls. Remove it.")
        only_managed, source = winner(managed, "allowManagedHooksOnly")
        if only_managed and not has_managed_hooks:
            found.append(f"{source} allows only managed hooks. Ask its owner to install egressproxy's with --managed.")
        sandboxed, source = winner(managed if setup.isolated else layers, "sandbox", "enabled")
        if sandboxed:
            found.append(
                f"{source} sets sandbox.enabled, and Claude Code's sandbox sends commands to a proxy of its own. "
                + ("Ask its owner to turn it off." if setup.isolated else "Use --isolate, which takes its place.")
            )
        return found

    def plan(self, setup: Setup, folder: Path, socket: Path) -> Plan:
        hook = scripts.compiled_hook(self.name, folder)
        body = prefix_script(hook, scripts.own_hooks(hook, *self.all_installed(setup)))
        prefix = str(scripts.write(folder / "shell-prefix", scripts.prelude(socket) + body))
        given, args = take_option(setup.args, "--settings")
        # Claude Code reads only the last --settings, so the user's own goes into ours.
        settings = with_hooks(_argument(setup, given[-1], "--settings").data if given else {}, self.hooks(hook))
        settings = merged(settings, {"env": {PREFIX: prefix}})
        if setup.isolated:
            settings = merged(settings, {"sandbox": {"enabled": False}})
        file = folder / "settings.json"
        file.write_text(json.dumps(settings))
        return Plan(["--settings", str(file), *args], {PREFIX: prefix}, self.servers(setup))

    def classify(self, request: WrapRequest, servers: Sequence[Server]) -> Spawn:
        script = request.words[-1]
        if _SHELL_CALL.search(script):
            shell = request.env.get("SHELL", "")
            return Spawn(Role.SHELL, (shell if shell.endswith(("bash", "zsh")) else "bash", "-c", script))
        # Set for hooks and shells, and not for MCP servers.
        if "CLAUDE_CODE_CHILD_SESSION" in request.env:
            return Spawn(Role.HOOK, ("/bin/sh", "-c", script))
        try:
            server = identify(servers, shlex.split(script))
        except ValueError:
            server = None
        if server is None and "CLAUDE_PID" in request.env:
            return Spawn(Role.HOOK, ("/bin/sh", "-c", script))
        return Spawn(Role.SERVER, ("/bin/sh", "-c", f"exec {script}"), mcp_tool(server or UNKNOWN_SERVER))

    def more_folders(self, args: Sequence[str]) -> list[str]:
        return list(listed_after(args, "--add-dir"))

    def runs(self, script: str, command: str) -> bool:
        quoted = command.replace("'", "'\"'\"'")
        return any(f"&& eval '{quoted}'{stdin} && pwd -P" in script for stdin in ("", " < /dev/null"))

    def servers(self, setup: Setup) -> list[Server]:
        state = self._state(setup)
        files = [folder / ".mcp.json" for folder in (*reversed(setup.cwd.parents), setup.cwd)]
        tables = [state.table("mcpServers"), *(read_layer(file).table("mcpServers") for file in files)]
        tables += [state.table("projects", str(folder), "mcpServers") for folder in project_folders(setup.cwd)]
        given = listed_after(setup.args, "--mcp-config")
        tables += [_argument(setup, value, "--mcp-config").table("mcpServers") for value in given]
        tables.append(read_layer(self.settings_file(setup, True).with_name("managed-mcp.json")).table("mcpServers"))
        return [server for table in tables for server in declared(table)] + list(self._plugin_servers(setup))

    def _plugin_servers(self, setup: Setup) -> Iterator[Server]:
        index = read_layer(self.settings_file(setup, False).parent / "plugins/installed_plugins.json")
        copies = [copy for entry in index.table("plugins").values() if isinstance(entry, list) for copy in entry]
        paths = [copy["installPath"] for copy in copies if isinstance(copy, Mapping) and "installPath" in copy]
        for path in [*paths, *take_option(setup.args, "--plugin-dir")[0]]:
            root = setup.cwd / path
            manifest, file = read_layer(root / ".claude-plugin/plugin.json"), read_layer(root / ".mcp.json")
            table = (file.table("mcpServers") or file.table()) | manifest.table("mcpServers")
            yield from declared(table, f"plugin_{manifest.get('name') or root.name}_")

    def _state(self, setup: Setup) -> Layer:
        return read_layer(Path(setup.env.get("CLAUDE_CONFIG_DIR") or setup.home) / ".claude.json")

    def _ordinary(self, setup: Setup) -> list[Layer]:
        files = [self.settings_file(setup, managed=False)]
        for folder in dict.fromkeys((project_folders(setup.cwd)[0], setup.cwd)):
            files += [folder / ".claude/settings.json", folder / ".claude/settings.local.json"]
        given = take_option(setup.args, "--settings")[0][-1:]
        return [*map(read_layer, dict.fromkeys(files)), *(_argument(setup, value, "--settings") for value in given)]

    def _managed(self, setup: Setup) -> list[Layer]:
        file = self.settings_file(setup, managed=True)
        return [read_layer(path) for path in (file, *sorted(file.parent.glob("managed-settings.d/*.json")))]


def _argument(setup: Setup, value: str, option: str) -> Layer:
    if value.lstrip().startswith("{"):
        return parse_layer(option, value)
    if not (setup.cwd / value).is_file():
        raise EgressError(f"{option} names {value}, which is not a file.")
    return read_layer(setup.cwd / value)
