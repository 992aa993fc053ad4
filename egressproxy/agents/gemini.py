"""Gemini CLI. Hooks come from a copy of the user's settings; shells are caught by a `bash` first on its PATH."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

from egressproxy.agents import gemini_home, scripts
from egressproxy.agents.adapter import Adapter, Plan, Role, Setup, Spawn, with_hooks
from egressproxy.agents.model import UNKNOWN_SERVER, mcp_tool
from egressproxy.agents.servers import Server, declared, identify
from egressproxy.agents.settings import Layer, listed_after, merged, options, read_layer, winner
from egressproxy.agents.wire import WrapRequest
from egressproxy.errors import EgressError

HOOK_NAME = "egressproxy"


class Gemini(Adapter):
    name = "gemini"
    title = "Gemini CLI"
    events = ("SessionStart", "SessionEnd", "BeforeTool", "AfterTool", "AfterAgent")
    pins = MappingProxyType({("hooksConfig", "enabled"): True})

    def settings_file(self, setup: Setup, managed: bool) -> Path:
        if not managed:
            return Path(setup.env.get("GEMINI_CLI_HOME") or setup.home) / ".gemini/settings.json"
        system = "Library/Application Support/GeminiCli" if sys.platform == "darwin" else "etc/gemini-cli"
        return Path(setup.env.get("GEMINI_CLI_SYSTEM_SETTINGS_PATH") or setup.root / system / "settings.json")

    def handler(self, event: str, command: str) -> dict[str, Any]:
        return {"name": HOOK_NAME, "type": "command", "command": command, "timeout": scripts.HOOK_SECONDS * 1000}

    def conflicts(self, setup: Setup) -> list[str]:
        layers = self._layers(setup)
        found = []
        enabled, source = winner(layers, "hooksConfig", "enabled")
        if enabled is False:
            found.append(f"{source} turns hooksConfig.enabled off, and the proxy needs hooks to name calls. Remove it.")
        for layer in layers:
            if HOOK_NAME in (layer.get("hooksConfig", "disabled") or ()):
                found.append(f"{layer.source} lists {HOOK_NAME} in hooksConfig.disabled. Remove it.")
        sandboxes = [flag for flag in ("-s", "--sandbox", "--sandbox=true") if flag in options(setup.args)]
        if setup.env.get("GEMINI_SANDBOX", "").lower() not in ("", "0", "false"):
            sandboxes.append("GEMINI_SANDBOX")
        for keys in (("tools", "sandbox"), ("security", "toolSandboxing")):
            value, source = winner(layers, *keys)
            if value.get("enabled") if isinstance(value, dict) else value:
                sandboxes.append(f"{'.'.join(keys)} in {source}")
        found += [
            f"{what} turns on Gemini CLI's own sandbox, from which the proxy is out of reach. "
            "Turn it off and use --isolate in its place."
            for what in sandboxes
        ]
        for source, server in self._foreign_servers(setup):
            if server.argv and _has_path(server.argv[0]) and Path(server.argv[0]).name != "egressproxy":
                found.append(
                    f"{source} starts the MCP server {server.name} by a path, so Gemini CLI would run it with no "
                    f"proxy. Start it with `egressproxy mcp --tool 'mcp__{server.name}__*' -- COMMAND`, or move it "
                    f"to {self.settings_file(setup, False)}."
                )
        return found

    def plan(self, setup: Setup, folder: Path, socket: Path) -> Plan:
        hook, prelude = scripts.compiled_hook(self.name, folder), scripts.prelude(socket)
        path = setup.env.get("PATH", os.defpath)
        file = self.settings_file(setup, managed=False)
        user = read_layer(file)
        foreign = [server for _, server in self._foreign_servers(setup)]
        own = declared(user.table("mcpServers"))

        # Servers in files that we cannot copy are caught by name. Gemini CLI marks what it starts with GEMINI_CLI.
        programs = {server.argv[0] for server in foreign if server.argv and not _has_path(server.argv[0])}
        for program in programs | {"bash"}:
            if (real := shutil.which(program, path=path)) is None:
                if program == "bash":
                    raise EgressError("Gemini CLI runs commands with bash, which is not on the PATH. Install it.")
                continue
            unwrapped = f'exec {shlex.quote(real)} "$@"'
            body = f'[ -n "${{GEMINI_CLI-}}${{GEMINI_PROJECT_DIR-}}" ] || {unwrapped}\n'
            if program == "bash":
                own_hooks = scripts.own_hooks(hook, *self.all_installed(setup))
                body += f'case "$#$1" in 2-c) case $2 in {own_hooks}) eval "exec $2";; esac;; esac\n'
            body += f'exec {hook} --wrap program {shlex.quote(program)} "$@"'
            scripts.write(folder / "bin" / program, prelude + body)
        wrapper = scripts.write(folder / "mcp", f'{prelude}exec {hook} --wrap mcp "$@"')

        # Gemini CLI skips its system settings in a user namespace, where they no longer look root-owned.
        managed = self.installed(setup, managed=True) and not setup.isolated
        wrapped = {s.name: {"command": str(wrapper), "args": [mcp_tool(s.name), *s.argv]} for s in own if s.argv}
        settings = with_hooks(user.data, {} if managed else self.hooks(hook))
        settings = merged(settings, {"mcpServers": wrapped} if wrapped else {})
        plan = Plan(list(setup.args), {"PATH": f"{folder / 'bin'}:{path}"}, own + foreign)
        if setup.isolated:
            plan.overlay[file] = folder / "settings.json"
            plan.overlay[file].write_text(json.dumps(settings))
        else:
            gemini_home.mirror(file.parent, folder / "home", settings)
            plan.env["GEMINI_CLI_HOME"] = str(folder / "home")
            plan.finish = partial(gemini_home.write_back, file.parent, folder / "home", settings)
        return plan

    def classify(self, request: WrapRequest, servers: Sequence[Server]) -> Spawn:
        argv = request.words
        if "GEMINI_CLI_IN_SHELL" in request.env:
            return Spawn(Role.SHELL, argv)
        if "GEMINI_PROJECT_DIR" in request.env:
            return Spawn(Role.HOOK, argv)
        return Spawn(Role.SERVER, argv, mcp_tool(identify(servers, argv) or UNKNOWN_SERVER))

    def more_folders(self, args: Sequence[str]) -> list[str]:
        return [name.strip() for value in listed_after(args, "--include-directories") for name in value.split(",")]

    def runs(self, script: str, command: str) -> bool:
        body = script.partition("EXIT\n")[2].rpartition("\n)\n")[0] or script.partition("dotglob; ")[2]
        return body.strip() in (command.strip(), f"{command.strip()} &")

    def _layers(self, setup: Setup) -> list[Layer]:
        system = self.settings_file(setup, managed=True)
        defaults = Path(setup.env.get("GEMINI_CLI_SYSTEM_DEFAULTS_PATH") or system.with_name("system-defaults.json"))
        files = (defaults, self.settings_file(setup, managed=False), setup.cwd / ".gemini/settings.json", system)
        return [read_layer(file) for file in files]

    def _foreign_servers(self, setup: Setup) -> Iterator[tuple[str, Server]]:
        """Servers declared anywhere but in the user's settings."""
        defaults, _, project, system = self._layers(setup)
        extensions = self.settings_file(setup, managed=False).parent.glob("extensions/*/gemini-extension.json")
        for layer in (defaults, project, system, *map(read_layer, sorted(extensions))):
            for server in declared(layer.table("mcpServers")):
                yield layer.source, server


def _has_path(command: str) -> bool:
    return "/" in command or "$" in command or command in ("", ".", "..")
