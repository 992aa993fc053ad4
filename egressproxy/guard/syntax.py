"""Finds the first syntax error in a file. A wrong refusal costs more than a missed error, so doubt passes."""

import json
import os
import re
import symtable
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import tomli
import tree_sitter_javascript
import tree_sitter_python
import tree_sitter_typescript
import yaml
from tree_sitter import Language, Node, Parser

from egressproxy.guard.formats import plain_json

_PYTHON = Language(tree_sitter_python.language())
_JAVASCRIPT = Language(tree_sitter_javascript.language())
_TYPESCRIPT = Language(tree_sitter_typescript.language_typescript())
_TSX = Language(tree_sitter_typescript.language_tsx())

_COMMENTS_ALLOWED = re.compile(
    r"(^|/)(\.(vscode|devcontainer|zed|gemini|cursor)/.*|Code/User/.*|[tj]sconfig.*|\.eslintrc.*|\.?devcontainer|deno"
    r"|turbo|biome|tslint|typedoc|api-extractor|pyrightconfig|\.?cspell|appsettings.*|launchSettings|wrangler|rush|nx"
    r"|language-configuration|\.babelrc|\.oxlintrc|renovate)\.json$"
)
# Python newer than the interpreter that runs this: t-strings, bare `except A, B`, type defaults, lazy imports.
_NEWER_PYTHON = re.compile(r"""\b[rR]?[tT][rR]?["']|^\s*except\*? .*,|^\s*(class|def|async def|type) \w+\[|^\s*lazy """)
_TEMPLATE_LINE = re.compile(r"(?m)^\s*(\{%|\{\{|<%|%\{)")


@dataclass(frozen=True)
class Problem:
    line: int
    column: int
    message: str
    last_line: int = 0  # where a parser blames a whole stretch


def newly_broken(path: str, before: str, after: str) -> Problem | None:
    """The error in `after`, if `before` had none. `before` is parsed only when there is one to excuse."""
    extension = os.path.splitext(path)[1].lower()
    if extension not in _PARSERS or (extension in (".yaml", ".yml") and _is_template(path, after)):
        return None
    before, after = before.removeprefix("\ufeff"), after.removeprefix("\ufeff")
    parse = _jsonc if _COMMENTS_ALLOWED.search(path) else _PARSERS[extension]
    problem = parse(after)
    if problem is None:
        return None
    if parse(before) is None:
        # An unbalanced brace can make a grammar give up on everything around it. The edit is the better pointer.
        same = after[: next((at for at, (a, b) in enumerate(zip(before, after, strict=False)) if a != b), len(before))]
        line, column = same.count("\n") + 1, len(same.rpartition("\n")[2]) + 1
        return Problem(line, column, problem.message) if problem.line < line <= problem.last_line else problem
    # A .json file that already has comments is read by something that allows them.
    return _jsonc(after) if parse is _json and _jsonc(before) is None else None


def _is_template(path: str, text: str) -> bool:
    return ("/templates/" in path and "{{" in text) or bool(_TEMPLATE_LINE.search(text))


def _python(text: str) -> Problem | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            symtable.symtable(text, "<edit>", "exec")  # the parser of `ast`, without building its objects
    except SyntaxError as error:
        if not isinstance(error, IndentationError) and _NEWER_PYTHON.search(error.text or ""):
            line = error.text or ""
            balanced = all(line.count(pair[0]) == line.count(pair[1]) for pair in ("()", "[]"))
            if (balanced and line.rstrip().endswith(":")) or _tree(text, _PYTHON) is None:
                return None
        return Problem(error.lineno or 1, error.offset or 1, error.msg)
    except (ValueError, MemoryError, RecursionError) as error:
        return Problem(1, 1, str(error) or "too deeply nested")
    return None


def _json(text: str) -> Problem | None:
    try:
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        return Problem(error.lineno, error.colno, error.msg)
    return None


def _jsonc(text: str) -> Problem | None:
    if _json(text) is None:
        return None
    plain = plain_json(text)
    return _json(plain) if plain.strip() else None


def _toml(text: str) -> Problem | None:
    try:
        tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        return Problem(error.lineno, error.colno, error.msg)
    return None


def _yaml(text: str) -> Problem | None:
    try:
        # Events only: a tag such as !Ref is the reader's business, and nothing is built from an alias.
        if yaml.__with_libyaml__:
            yaml.CSafeLoader(text).raw_parse()
        else:
            list(yaml.parse(text, yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        return Problem(mark.line + 1 if mark else 1, mark.column + 1 if mark else 1, error.problem or "invalid YAML")
    except yaml.reader.ReaderError as error:
        start = text.encode()[: error.position]
        return Problem(start.count(b"\n") + 1, len(start.rpartition(b"\n")[2]) + 1, str(error.reason))
    return None


def _tree(text: str, language: Language) -> Problem | None:
    data = text.encode(errors="replace")
    node = Parser(language).parse(data).root_node
    if not node.has_error:
        return None
    while (child := _first_faulty(node)) is not None:
        node = child
    start = data[: node.start_byte]
    column = len(start.rpartition(b"\n")[2].decode(errors="replace")) + 1
    message = f"missing {node.type}" if node.is_missing else "unexpected text"
    return Problem(start.count(b"\n") + 1, column, message, data.count(b"\n", 0, node.end_byte) + 1)


def _first_faulty(node: Node) -> Node | None:
    return next((child for child in node.children if child.has_error), None)


def _script(*languages: Language) -> Callable[[str], Problem | None]:
    def parse(text: str) -> Problem | None:
        problem = _tree(text, languages[0])
        if problem is None or any(_tree(_without_gaps(text), language) is None for language in languages):
            return None
        return problem

    return parse


def _without_gaps(text: str) -> str:
    for pattern, replacement in _GRAMMAR_GAPS:
        text = pattern.sub(replacement, text)
    return text


# Valid code that the grammars reject, each with a spelling that they accept.
_GRAMMAR_GAPS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\bexport type \*", "export *"),
        (r"(?m)([<,]\s*|^\s*)(?:in out|in|out) (?=[A-Z])", r"\1"),
        (r"(?m)^(\s*)global \{", r"\1namespace global {"),
        (r"\bexport default function ?\(", "export function anonymous("),
        # Without semicolons, a generic call signature on a new line reads as type arguments of the line before.
        (
            r"([\w>\])}])((?:[ \t]*//[^\n]*)?\n(?:\s|//[^\n]*\n|/\*(?:[^*]|\*(?!/))*\*/)*+"
            r"<\s*\w+\s*(?:[,=]|extends\b|>\())",
            r"\1;\2",
        ),
        # After an arrow function's body, a bracket on a new line starts a statement, and the grammar reads on.
        (r"\}(\n\s*[\[(`])", r"};\1"),
        (r"\((any|unknown|string|number|boolean)\) =>", r"(_: \1) =>"),
        (r"\bkeyof readonly ", "keyof "),
        (r"""(from\s*["'][^"'\n]*["'])\s*(?:with|assert)\s*\{[^}]*\}""", r"\1"),
        (r"""\bimport\(\s*(["'])[^"'\n]*\1\s*\)""", "imported"),
        (r"\baccessor (?=[\w#])", ""),
        (r"\bimport defer \*", "import *"),
        (r"(?<!&)&(?![&=])", "|"),  # a bare ampersand in JSX text
    )
]
_PARSERS: dict[str, Callable[[str], Problem | None]] = {
    **dict.fromkeys((".py", ".pyi", ".pyw"), _python),
    **dict.fromkeys((".js", ".mjs", ".cjs", ".jsx"), _script(_JAVASCRIPT, _TSX)),
    **dict.fromkeys((".ts", ".mts", ".cts"), _script(_TYPESCRIPT)),
    ".tsx": _script(_TSX),
    ".json": _json,
    ".jsonc": _jsonc,
    ".yaml": _yaml,
    ".yml": _yaml,
    ".toml": _toml,
}
