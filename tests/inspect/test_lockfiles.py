import base64
import json
import random

import pytest

from egressproxy.errors import EgressError
from egressproxy.packages.lockfiles import Machine, read_lockfile

INTEGRITY = "sha512-" + base64.b64encode(bytes(64)).decode()
SHA256 = "sha256:" + "ab" * 32
URL = "https://mirror.example/@s/a/-/a-1.0.0.tgz"
GIT = "git+ssh://git.example/org/tool.git#0a1b"
LINUX = Machine((3, 12), "linux-x86_64")

# Each holds a scoped package, one installed under an alias, one with a peer, a git dependency and a local folder.
NODE = {
    "3/package-lock.json": json.dumps(
        {
            "lockfileVersion": 3,
            "packages": {
                "": {"name": "project"},
                "lib": {"version": "1.0.0"},
                "node_modules/lib": {"resolved": "lib", "link": True},
                "node_modules/@s/a": {"version": "1.0.0", "resolved": URL, "integrity": f"sha1-AAAA {INTEGRITY}"},
                "node_modules/@s/a/node_modules/inner": {"version": "1.0.0", "inBundle": True},
                "node_modules/alias": {"name": "b", "version": "2.0.0-rc.1"},
                "lib/node_modules/c": {"version": "1.10.0"},
                "node_modules/tool": {"version": "1.0.0", "resolved": GIT},
            },
        },
        indent=2,
    ),
    "1/npm-shrinkwrap.json": json.dumps(
        {
            "lockfileVersion": 1,
            "dependencies": {
                "@s/a": {"version": "1.0.0", "resolved": URL, "integrity": INTEGRITY},
                "alias": {"version": "npm:b@2.0.0-rc.1", "dependencies": {"c": {"version": "1.10.0"}}},
                "lib": {"version": "file:lib"},
                "tool": {"version": GIT},
            },
        }
    ),
    "9/pnpm-lock.yaml": f"""\
lockfileVersion: '9.0'
packages:
  '@s/a@1.0.0':
    resolution: {{integrity: {INTEGRITY}}}
  b@2.0.0-rc.1:
    resolution: {{tarball: https://mirror.example/b/-/b-2.0.0-rc.1.tgz}}
  lib@file:lib:
    resolution: {{directory: lib, type: directory}}
  tool@{GIT}:
    resolution: {{commit: 0a1b, repo: '{GIT}', type: git}}
    version: 1.0.0
---
lockfileVersion: '9.0'
packages:
  c@1.10.0:
    resolution: {{}}
""",
    "6/pnpm-lock.yaml": f"""\
lockfileVersion: '6.0'
packages:
  /@s/a@1.0.0: {{resolution: {{integrity: {INTEGRITY}}}}}
  /b@2.0.0-rc.1: {{resolution: {{}}}}
  /c@1.10.0(@s/a@1.0.0): {{resolution: {{}}}}
  git.example/org/tool/0a1b: {{resolution: {{repo: '{GIT}', type: git}}, name: tool, version: 1.0.0}}
""",
    "5/pnpm-lock.yaml": f"""\
lockfileVersion: 5.4
packages:
  /@s/a/1.0.0: {{resolution: {{integrity: {INTEGRITY}}}}}
  /b/2.0.0-rc.1: {{resolution: {{}}}}
  /c/1.10.0_@s+a@1.0.0: {{resolution: {{}}}}
  git.example/org/tool/0a1b: {{resolution: {{repo: '{GIT}', type: git}}, name: tool, version: 1.0.0}}
""",
    "1/yarn.lock": f"""\
# yarn lockfile v1

"@s/a@^1.0.0", "@s/a@~1.0.0":
  version "1.0.0"
  resolved "{URL}#0a1b"
  integrity {INTEGRITY}
  dependencies:
    version "^9"

"alias@npm:b@^2.0.0-rc":
  version "2.0.0-rc.1"

c@1:
  version "1.10.0"

"lib@file:./lib":
  version "1.0.0"

"tool@{GIT}":
  version "1.0.0"
  resolved "{GIT}"
""",
    "4/yarn.lock": f"""\
__metadata:
  version: 8
"@s/a@npm:^1.0.0":
  resolution: "@s/a@npm:1.0.0::__archiveUrl=https%3A%2F%2Fmirror.example%2F%40s%2Fa%2F-%2Fa-1.0.0.tgz"
"alias@npm:b@^2.0.0-rc":
  resolution: "b@npm:2.0.0-rc.1"
"c@npm:1":
  resolution: "c@npm:1.10.0"
"c@patch:c@npm%3A1#optional!builtin<compat/c>":
  resolution: "c@patch:c@npm%3A1.10.0#optional!builtin<compat/c>::version=1.10.0&hash=df0bf1"
"project@workspace:.":
  resolution: "project@workspace:."
"tool@{GIT}":
  resolution: "tool@{GIT}"
""",
}

# Each holds a plain package, one for an extra, one for Windows only, a git dependency and the project itself.
PYTHON = {
    "uv.lock": f"""\
version = 1
requires-python = ">=3.10"

[[package]]
name = "project"
source = {{ editable = "." }}
dependencies = [{{ name = "my-lib" }}, {{ name = "tool" }}]
optional-dependencies = {{ fast = [{{ name = "extra" }}] }}

[[package]]
name = "my-lib"
version = "1.0"
source = {{ registry = "https://mirror.example/simple" }}
dependencies = [{{ name = "windows", marker = "sys_platform == 'win32'" }}]
wheels = [{{ url = "https://mirror.example/files/my_lib-1.0-py3-none-any.whl", hash = "{SHA256}" }}]

[[package]]
name = "extra"
version = "2.0rc1"
source = {{ registry = "https://mirror.example/simple" }}

[[package]]
name = "windows"
version = "3"
source = {{ registry = "https://mirror.example/simple" }}

[[package]]
name = "tool"
version = "1"
source = {{ git = "{GIT}" }}
""",
    "poetry.lock": f"""\
[[package]]
name = "My.Lib"
version = "1.0"
files = [{{ file = "my_lib-1.0-py3-none-any.whl", hash = "{SHA256}" }}]

[[package]]
name = "extra"
version = "2.0rc1"
groups = ["main", "dev"]
markers = {{ main = 'sys_platform == "win32"' }}
source = {{ type = "legacy", url = "https://mirror.example/simple" }}

[[package]]
name = "windows"
version = "3"
markers = 'sys_platform == "win32"'

[[package]]
name = "tool"
version = "1"
source = {{ type = "git", url = "{GIT}" }}

[[package]]
name = "project"
version = "1"
source = {{ type = "directory", url = "." }}

[metadata]
lock-version = "2.1"
content-hash = "0"
""",
    "requirements.txt": f"""\
# caf\u00e9
--index-url https://mirror.example/simple
-e .
./vendor/local.whl
My_Lib[fast] == 1.0 \\
    --hash={SHA256}
    # via project
extra==2.0RC1 ; extra == "fast"  # a comment
windows==3 ; sys_platform == "win32"
tool @ {GIT}
""",
}


@pytest.fixture
def read(tmp_path):
    def run(name, content, machine=LINUX):
        path = tmp_path / name.rpartition("/")[2]
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_lockfile(path, machine)

    return run


def labels(lockfile):
    return sorted(release.label for release in lockfile.releases)


@pytest.mark.parametrize("name", NODE)
def test_every_node_format_gives_the_same_releases(read, name):
    lockfile = read(name, NODE[name])
    assert labels(lockfile) == ["npm:@s/a@1.0.0", "npm:b@2.0.0-rc.1", "npm:c@1.10.0"]
    assert lockfile.direct == [f"tool from {GIT}"]
    assert lockfile.releases[0].digests == (set() if name == "4/yarn.lock" else {"sha512:" + "00" * 64})
    assert lockfile.releases[0].urls == (() if "pnpm" in name else (URL,))


@pytest.mark.parametrize("name", PYTHON)
def test_every_python_format_gives_the_releases_for_one_machine(read, name):
    lockfile = read(name, PYTHON[name])
    assert labels(lockfile) == ["pypi:extra==2.0rc1", "pypi:my-lib==1.0"]
    assert (lockfile.direct, lockfile.unpinned) == ([f"tool from {GIT}"], [])
    assert lockfile.releases[0].digests == {SHA256}
    for machine in Machine(platform="windows-x86_64"), Machine(any_machine=True):
        assert "pypi:windows==3" in labels(read(name, PYTHON[name], machine))


@pytest.mark.parametrize("name", NODE | PYTHON)
def test_a_lockfile_reads_the_same_however_it_was_saved_or_named(read, name):
    text = (NODE | PYTHON)[name]
    expected = read(name, text)
    for encoding in "utf-8-sig", "utf-16", "cp1252":
        assert read(name, text.replace("\n", "\r\n").encode(encoding)) == expected
    assert read("a copy.txt", text) == expected


def test_a_requirement_without_one_version_is_reported_not_guessed(read):
    lockfile = read("requirements.txt", "a\nb>=1\nc==1.*\n-r https://files.example/more.txt\nd===2\n")
    assert lockfile.unpinned == ["a", "b>=1", "c==1.*", "-r https://files.example/more.txt"]
    assert labels(lockfile) == ["pypi:d==2"]


def test_included_requirements_are_read_once_and_constraints_install_nothing(read, tmp_path):
    (tmp_path / "base.txt").write_text("a==1\n-r dev.txt\n-c limits.txt\n")
    assert labels(read("dev.txt", "--requirement=base.txt\nb==2\na==1")) == ["pypi:a==1", "pypi:b==2"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("requirements.txt", "a==1\n\nb=2\n", "line 3: 'b=2' is not a requirement"),
        ("requirements.txt", "-r missing.txt", "missing.txt: No such file"),
        ("package-lock.json", '{\n<<<<<<< HEAD\n"lockfileVersion": 3', "package-lock.json:2 has a merge conflict"),
        ("package-lock.json", '{"lockfileVersion": 3,\n', "line 2"),
        ("package-lock.json", '{"lockfileVersion": 4}', "has format 4"),
        ("package-lock.json", '{"lockfileVersion": 3, "packages": {"node_modules/../x": {}}}', "not the name"),
        ("package-lock.json", "[" * 100_000, "wrong kind"),
        ("pnpm-lock.yaml", "", "is empty"),
        ("pnpm-lock.yaml", "- " * 100_000, "nesting"),
        ("pnpm-lock.yaml", "a: &a [x]\nb: [*a, *a]", "aliases"),
        ("yarn.lock", "<html>", "line 1"),
        ("uv.lock", "version = 2", "has format 2"),
        ("poetry.lock", "", "'metadata' is missing"),
        ("package.json", "{}", "is not a lockfile"),
        ("bun.lock", '{"lockfileVersion": 1, "packages": {}}', "is not a lockfile"),
        ("pyproject.toml", '[project]\nrequires-python = ">=3"', "is not a lockfile"),
    ],
    ids=lambda value: value[:30],
)
def test_a_file_that_cannot_be_read_says_why(read, name, text, message):
    with pytest.raises(EgressError, match=message):
        read(name, text)


@pytest.mark.parametrize("name", NODE | PYTHON)
def test_a_damaged_lockfile_is_read_or_refused_with_a_message(read, name):
    rng, text, refused = random.Random(1), (NODE | PYTHON)[name], 0
    for _ in range(150):
        at = rng.randrange(len(text))
        damaged = text[:at] + rng.choice(["", "\n", '"', "[", "1", "\0", "@", ": "]) + text[at + rng.randrange(12) :]
        try:
            assert all(
                " " not in release.label and ".." not in release.name for release in read(name, damaged).releases
            )
        except EgressError:
            refused += 1
    assert refused


FILES = [
    "a-1.tar.gz",
    "a-1-cp311-cp311-manylinux_2_17_x86_64.manylinux2014_x86_64.whl",
    "a-1-cp312-cp312-manylinux_2_28_x86_64.whl",
    "a-1-cp312-cp312-musllinux_1_2_x86_64.whl",
    "a-1-cp39-abi3-macosx_11_0_universal2.whl",
]


@pytest.mark.parametrize(
    ("machine", "files", "chosen"),
    [
        (Machine((3, 11), "linux-x86_64"), FILES, [FILES[1]]),
        (LINUX, [*FILES, "a-1-py3-none-any.whl"], [FILES[2]]),
        (Machine((3, 13), "macos-arm64"), FILES, [FILES[4]]),
        (Machine((3, 13), "linux-x86_64"), FILES, [FILES[0]]),
        (Machine((3, 12), "windows-x86_64"), FILES[1:], []),
        (Machine((3, 12), "windows-x86_64"), [*FILES, "a-1-py2.py3-none-any.whl"], ["a-1-py2.py3-none-any.whl"]),
        (Machine(), ["a-1.tar.gz", "a-1-py3-none-any.whl"], ["a-1-py3-none-any.whl"]),
        (Machine(any_machine=True), FILES, FILES),
    ],
)
def test_the_file_that_is_scanned_is_the_one_a_client_would_install(machine, files, chosen):
    assert machine.installs(files) == chosen
