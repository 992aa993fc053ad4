"""Codex's apply_patch format: which files a patch touches, and what they would then hold."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

_HEADER = re.compile(r"(?m)^[ \t]*\*\*\* (Add|Update|Delete) File: (.+?)[ \t\r]*$\n?")
_MOVE = re.compile(r"\*\*\* Move to: (.+?)[ \t\r]*\n")


@dataclass(frozen=True)
class FilePatch:
    verb: str
    path: str
    moved_to: str | None
    lines: list[str]

    @property
    def added(self) -> str:
        return "".join(line[1:] + "\n" for line in self.lines if line.startswith("+"))

    def applied(self, before: str) -> str | None:
        """None when a hunk's context is not in the file, in which case Codex refuses the patch too."""
        if self.verb == "Add":
            return self.added
        text, at = before.removesuffix("\n").split("\n") if before else [], 0
        for anchor, old, new, at_end in self._hunks():
            if anchor:
                found = _find(text, [anchor], at)
                if found is None:
                    return None
                at = found + 1
            start = _find(text, old, max(at, len(text) - len(old)) if at_end else at) if old else len(text)
            if start is None:
                return None
            text[start : start + len(old)] = new
            at = start + len(new) if old else at
        return "\n".join(text) + "\n"

    def _hunks(self) -> Iterator[tuple[str, list[str], list[str], bool]]:
        anchor, at_end = "", False
        old: list[str] = []
        new: list[str] = []
        for line in [*self.lines, "@@"]:
            if line.startswith("@@"):
                if old or new:
                    yield anchor, old, new, at_end
                anchor, old, new, at_end = line[2:].strip(), [], [], False
            elif line.startswith("*** End of File"):
                at_end = True
            else:
                if not line.startswith("+"):
                    old.append(line[1:])
                if not line.startswith("-"):
                    new.append(line[1:])


def read_patch(text: str) -> Iterator[FilePatch]:
    parts = _HEADER.split(re.split(r"(?m)^\*\*\* End Patch", text)[0])
    for verb, path, body in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        move = _MOVE.match(body)
        body = body[move.end() :] if move else body
        yield FilePatch(verb, path, move[1] if move else None, body.rstrip("\n").split("\n") if body.strip() else [])


def _find(text: list[str], wanted: list[str], start: int) -> int | None:
    # Codex tries an exact match, then ignores trailing blanks, then leading ones too.
    trims: tuple[Callable[[str], str], ...] = (str, str.rstrip, str.strip)
    for trim in trims:
        lines, needle = [trim(line) for line in text], [trim(line) for line in wanted]
        for index in range(start, len(lines) - len(needle) + 1):
            if lines[index] == needle[0] and lines[index : index + len(needle)] == needle:
                return index
    return None
