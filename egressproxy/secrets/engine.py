"""RE2 over bytes, set up one way for every pattern that meets untrusted input."""

import functools
from collections.abc import Iterable
from typing import Any

import re2


def _options() -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    options.max_mem = 32 << 20
    # RE2 logs the pattern with an error, and some patterns are registered secrets.
    options.log_errors = False
    return options


def literal(value: bytes) -> str:
    """A pattern that matches exactly these bytes."""
    return "".join(f"\\x{byte:02x}" for byte in value)


class Pattern:
    """One expression, compiled on first use: most never match in a process's life."""

    def __init__(self, source: str) -> None:
        self.source = source

    @functools.cached_property
    def _compiled(self) -> Any:
        return re2.compile(self.source.encode(), _options())

    def search(self, data: bytes, position: int = 0) -> tuple[int, int] | None:
        """The span of the next match, or of the group that took part in it if the pattern has groups."""
        found = self._compiled.search(data, position)
        return None if found is None else found.span(found.lastindex or 0)


class PatternSet:
    """Says which of many expressions occur, in one pass over the data."""

    def __init__(self, patterns: Iterable[Pattern]) -> None:
        self._set = re2.Set.SearchSet(_options())
        for pattern in patterns:
            self._set.Add(pattern.source.encode())
        # RE2 reports a failed search as no match. This always matches, so a failure cannot read as clean.
        self._witness = self._set.Add(rb"\z")
        self._set.Compile()

    def occurring(self, data: bytes) -> list[int]:
        found: list[int] | None = self._set.Match(data)
        if found is None:
            raise MemoryError("RE2 ran out of memory while scanning")
        found.remove(self._witness)
        found.sort()
        return found
