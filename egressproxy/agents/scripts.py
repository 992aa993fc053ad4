"""The commands and small scripts that lead from an agent to egressproxy_hook.py."""

import py_compile
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import egressproxy_hook
from egressproxy.agents.wire import SOCKET_VARIABLE

HOOK_SECONDS = 60
_HOOK_FILE = Path(egressproxy_hook.__file__)
_COMPILED = "egressproxy_hook.pyc"


def hook_command(agent: str, socket: Path | None = None, file: Path = _HOOK_FILE) -> str:
    """Skips `site`, which costs more than the hook itself, and ignores any PYTHONPATH that a project sets."""
    words = [sys.executable, "-I", "-S", str(file), agent]
    return shlex.join([*words, "--socket", str(socket)] if socket else words)


def compiled_hook(agent: str, folder: Path) -> str:
    """The command of a launch's own copy. Python compiles a script at every start, which is a tenth of its time."""
    py_compile.compile(str(_HOOK_FILE), str(folder / _COMPILED), doraise=True)
    return hook_command(agent, file=folder / _COMPILED)


def is_ours(handler: Any) -> bool:
    """Whether a hook in a settings file is egressproxy's, from this installation or from another."""
    if not isinstance(handler, Mapping):
        return False
    try:
        words = shlex.split(str(handler.get("command", "")))
    except ValueError:
        return False
    programs = words[:1] + (words[3:4] if words[1:3] == ["-I", "-S"] else [])
    return any(Path(word).name in (_HOOK_FILE.name, _COMPILED, "egressproxy-hook") for word in programs)


def own_hooks(*commands: str) -> str:
    """A `case` pattern for our own hook, the one command that is not wrapped."""
    return "|".join(shlex.quote(command) for command in dict.fromkeys(commands))


def prelude(socket: Path) -> str:
    """Agents strip variables from some of the processes that they start, so each script names the socket itself."""
    return f"export {SOCKET_VARIABLE}={shlex.quote(str(socket))}\n"


def write(path: Path, body: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o700)
    return path
