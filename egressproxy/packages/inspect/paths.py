"""Where an archive's entry lands, on any file system that a client may unpack it to."""

import unicodedata

from egressproxy.packages.inspect.limits import MAX_DEPTH, Malformed, quoted

type Parts = tuple[str, ...]

_AGENT_NAMES = frozenset(
    {
        ".clinerules",
        ".cursorrules",
        ".mcp.json",
        ".windsurfrules",
        "agents.md",
        "agents.override.md",
        "claude.local.md",
        "claude.md",
        "gemini.md",
        "skill.md",
        "copilot-instructions.md",
    }
)
_AGENT_FOLDERS = frozenset({".agents", ".claude", ".clinerules", ".codex", ".cursor", ".gemini", ".windsurf"})
_AGENT_PAIRS = frozenset(
    {(".vscode", "tasks.json"), (".vscode", "mcp.json"), (".github", "hooks"), (".github", "instructions")}
)


def split(name: str) -> Parts:
    steps = name.replace("\\", "/").split("/", MAX_DEPTH)
    if len(steps) > MAX_DEPTH:
        raise Malformed(f"the entry {quoted(name)} is more than {MAX_DEPTH} folders deep")
    parts = tuple(step for step in steps if step not in ("", "."))
    if ".." in parts:
        raise Malformed(f"the entry {quoted(name)} climbs out of its folder")
    return parts


def fold(parts: Parts) -> Parts:
    """One spelling for the names that macOS or Windows would take for the same file."""
    return tuple(map(_fold, parts))


def _fold(part: str) -> str:
    if not part.isascii():
        part = unicodedata.normalize("NFKC", part)
    return part.casefold().removesuffix("::$data").rstrip(". ") or part


def inside(base: Parts, relative: str) -> Parts | None:
    """Follow a relative path from a folder. None if it is absolute or leaves the tree."""
    relative = relative.replace("\\", "/")
    if relative.startswith(("/", "~")) or ":" in relative:
        return None
    parts = list(base)
    for part in relative.split("/"):
        if part == "..":
            if not parts:
                return None
            parts.pop()
        elif part not in ("", "."):
            parts.append(_fold(part))
    return tuple(parts)


def is_agent_file(parts: Parts) -> bool:
    """Whether a coding agent or its editor takes this file for instructions, hooks or tasks."""
    parts = tuple(map(str.lower, parts))
    if parts and parts[-1] in _AGENT_NAMES:
        return True
    return any(
        part in _AGENT_FOLDERS or (part, parts[index + 1]) in _AGENT_PAIRS
        for index, part in enumerate(parts[:-1])
        if part[0] == "."
    )
