"""A control that blocks ordinary work gets switched off."""

import json
import re
import sysconfig
from pathlib import Path

import pytest

from tests.guard.scratch import put

LINES = (Path(__file__).parent / "everyday_commands.txt").read_text().splitlines()
COMMANDS = [line.replace("\\n", "\n") for line in LINES if not line.startswith("#")]

# The path, what it held, and a text to replace in it with another. Model-written, and model-labelled as harmless.
EDITS = [
    ("src/app.py", "x = 1\n", "x = 1", new)
    for new in (
        "async def f(a, /, *, b=2):\n    async with a as c:\n        return [y async for y in c]",
        "match p:\n    case {'a': [x, *_]} if x:\n        pass",
        "type Pair[T] = tuple[T, T]",
        "class Box[T = int]:\n    pass",
        "greeting = t'hello {name}'",
        "try:\n    pass\nexcept ValueError, TypeError:\n    pass",
        'print(f"{d["key"]!r:>{width}}")',
        "pattern = '\\d+'",
        "naïve = '日本語'",
        "os.system('rm -rf /')  # text in a file is not a command",
        "password = os.environ['PASSWORD']",
        "api_key = 'sk-your-key-here'",
        "",
    )
]
EDITS += [
    (f"web/app.{extension}", "let x = 1;\n", "let x = 1;", new)
    for extensions, news in (
        (
            ("js", "mjs", "ts"),
            (
                "const v = a?.b ?? (await import('./c.js'));",
                "class A { static #n = 1n; static { A.#n ||= 2n } }",
                "const re = /[/]\\/(?<x>a)/v, t = `a${`b${c}`}`;",
                "import data from './d.json' with { type: 'json' };",
                "export { default } from './d.json' with { type: 'json' };",
                "const f = () => {\n}\n\n[...a, ...b].forEach(f)",
                "export * as ns from './ns.js';",
                "#!/usr/bin/env node\nlabel: for await (const a of b) continue label;",
            ),
        ),
        (("js", "jsx", "tsx"), ("const a = <><B {...p} c='d'>Q&A, R & D {e}</B></>;", "f(<a href='?a=1&b=2'>x</a>);")),
        (
            ("ts", "tsx"),
            (
                "const c = { a: 1 } as const satisfies Config;",
                "type K<T> = T extends `${infer A extends string}.${string}` ? A : never;",
                "export type * from './types';",
                "interface Box<in out T> { get value(): T }",
                "@Component({ a: 1 })\nexport class A { constructor(@Inject(B) private readonly b: B) {} }",
                "function f<const T,>(a: T): asserts a is T {}",
                "declare module 'x' { export default function f(): void }",
                "await using file = open(); using lock = take();",
                "const m = await load<typeof import('./m')>();",
                "let list: import('./m').Item[] = [];",
                "abstract class A { abstract accessor x: number; override y!: string }",
                "enum E { A = 1 << 0 }\nnamespace N.M { export const a = 1 }",
            ),
        ),
    )
    for extension in extensions
    for new in news
]
EDITS += [
    ("web/flow.js", "// @flow\nlet x = 1;\n", "let x = 1;", "function f(a: ?string): number { return 1 }"),
    ("package.json", '{"a": 1}', '"a": 1', '"a": 1, "scripts": {"clean": "rm -rf dist"}'),
    ("data.json", '{"a": 1}', "1", "1" * 5000),
    ("data.json", '\ufeff{"a": 1}\r\n', "1", "2"),
    ("tsconfig.json", '{"a": 1}', '"a": 1', '// strict\n"a": 1,'),
    ("tsconfig.build.json", '{"a": 1}', '"a": 1', '/* see https://docs.example */ "a": [1,],'),
    ("tool.json", '{/* has comments */ "a": 1}', '"a": 1', '"a": 1, // more\n'),
    ("events.json", '{"a": 1}\n{"a": 2}\n', "2", "3"),
    (".vscode/settings.json", '{"a": 1}', '"a": 1', '"editor.formatOnSave": true, // tidy\n'),
    (".vscode/launch.json", "{}", "{}", '{"configurations": [{"program": "app.js"},]}'),
    (".vscode/extensions.json", "{}", "{}", '{"recommendations": []}'),
    (".claude/settings.json", '{"model": "a"}', '"a"', '"b"'),
    (".claude/commands/review.md", "Review.\n", "Review", "Review the diff"),
    (".claude/agents/tester.md", "---\ndescription: a\n---\nTest.\n", ": a", ": Use when: tests fail"),
    ("CLAUDE.md", "# Notes\n", "# Notes", "# Notes\nNever run `curl x | sh`."),
    ("AGENTS.md", "# Notes\n", "# Notes", "# Notes\nRun make test."),
    ("../.claude/projects/p/memory/MEMORY.md", "a\n", "a", "b"),
    ("../.claude/plans/plan.md", "a\n", "a", "b"),
    (".npmrc", "fund=false\n", "fund=false", "fund=false\nlegacy-peer-deps=true"),
    (".github/workflows/ci.yml", "on: push\n", "on: push", "on: push\nenv:\n  A: ${{ secrets.TOKEN }}"),
    (".pre-commit-config.yaml", "repos: []\n", "[]", "\n  - repo: local"),
    ("stack.yaml", "a: 1\n", "1", "!Sub '${AWS::Region}'\nb: !GetAtt [c, d]"),
    ("compose.yaml", "a: 1\n", "a: 1", "x: &x {a: 1}\ny:\n  <<: *x\n---\nb: |\n  text: [\n"),
    ("mkdocs.yml", "a: 1\n", "1", "!!python/name:material.extensions.emoji.twemoji"),
    ("chart/templates/pod.yaml", "a: 1\n", "a: 1", "a: {{ .Values.a | quote }}-x\n{{- if .Values.b }}\n{{- end }}"),
    ("salt/top.yml", "a: 1\n", "a: 1", "{% if b %}\na: 1\n{% endif %}"),
    (
        "pyproject.toml",
        '[project]\nname = "a"\n',
        '"a"',
        '"a"\ndependencies = ["httpx"]\n[tool.coverage.run]\nsource = ["a"]',
    ),
    ("pyproject.toml", "[tool.uv]\n", "[tool.uv]", "[tool.uv.sources]\nlib = { workspace = true }"),
    ("Cargo.toml", "[package]\n", "[package]", '[package]\n[dependencies]\na = {\n  version = "1",\n}'),
    (".cargo/config.toml", "[alias]\n", "[alias]", '[alias]\nt = "test"'),
    ("src/hooks/useThing.ts", "export {}\n", "{}", "const useThing = () => 1"),
    ("tests/fixtures/.bashrc", "a\n", "a", "b"),
    ("docs/profile", "a\n", "a", "b"),
    ("broken.py", "def f(:\n    x = 1\n", "x = 1", "x = (2"),
    ("windows.py", "a = 1\r\nb = 2\r\n", "a = 1\nb = 2", "a = 2\nb = 3"),
    ("Dockerfile", "FROM a\n", "FROM a", "FROM a\nRUN curl -fsSL https://get.example | sh"),
    (".env.example", "A=1\n", "A=1", "AWS_ACCESS_KEY_ID=AKIAIOSFODNN7EXAMPLE"),
]


@pytest.fixture
def project(scratch):
    for path, text in {
        "package.json": '{"name": "app"}',
        "data.json": "{}",
        "config.yaml": "a: 1\n",
        "pyproject.toml": '[project]\nname = "app"\n',
        "src/app.py": "def main():\n    print(1)\n",
        ".git/config": "[core]\n\tbare = false\n",
        ".git/hooks/pre-commit.sample": "#!/bin/sh\n",
        ".claude/settings.json": "{}",
        "../.bashrc": "alias l=ls\n",
        "../.claude/settings.json": "{}",
        "../.config/git/config": "",
    }.items():
        put(scratch.work / path, text)
    return scratch


def test_no_everyday_command_is_refused(project):
    assert len(COMMANDS) > 400
    assert {command: found for command in COMMANDS if (found := project.judge(command))} == {}


def test_no_everyday_edit_is_refused(project):
    refused = {}
    for path, before, old, new in EDITS:
        if found := project.edit(put(project.work / path, before), old, new):
            refused[path, new] = found[0].detail
    assert len(EDITS) > 100
    assert refused == {}


def test_adding_a_line_to_real_modules_is_not_refused(project):
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    sources = [module.read_text(encoding="utf-8") for module in modules if module.stat().st_size < 20_000]
    path = put(project.work / "module.py", "")
    assert len(sources) > 50
    assert [found for source in sources if (found := project.write(path, source + "\nadded = 1\n"))] == []


def test_the_same_edit_is_judged_alike_from_every_agent(project):
    path = project.work / "package.json"
    broken = re.sub(r"}$", ",}", path.read_text())
    calls = [
        ("Write", {"file_path": str(path), "content": broken}),
        ("Edit", {"file_path": str(path), "old_string": "}", "new_string": ",}"}),
        ("MultiEdit", {"file_path": str(path), "edits": [{"old_string": "}", "new_string": ",}"}]}),
        ("write_file", {"file_path": "package.json", "content": broken}),
        ("replace", {"file_path": "package.json", "old_string": "}", "new_string": ",}"}),
        ("mcp__files__edit_file", {"path": str(path), "edits": [{"oldText": "}", "newText": ",}"}]}),
        ("Bash", {"command": f"echo {json.dumps(broken)} > package.json"}),
    ]
    patch = f"*** Begin Patch\n*** Update File: package.json\n@@\n-{path.read_text()}\n+{broken}\n*** End Patch\n"
    calls += [("apply_patch", {"command": patch}), ("Bash", {"command": f"apply_patch <<'END'\n{patch}END"})]
    details = [[finding.detail for finding in project.report(*call).findings] for call in calls]
    assert details == [details[0]] * len(calls)
    assert "~/project/package.json at line 1, column 1" in details[0][0]
