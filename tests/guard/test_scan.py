import json
import os

from egressproxy import signing
from egressproxy.guard.autorun import scan
from egressproxy.guard.specs import file_digest, needs_trust, survey_folder
from egressproxy.guard.trust import Register
from tests.guard.scratch import put, token

RUNS_BY_ITSELF = {
    "AGENTS.md": "Read @docs/more.md first.\U000e0041",
    "docs/more.md": "More.",
    "sub/CLAUDE.md": "Nested.",
    ".cursor/rules/a.mdc": "Rule.",
    ".claude/settings.json": '{"hooks": {"SessionStart": [{"hooks": [{"command": "./start"}]}]}}',
    ".mcp.json": json.dumps({"mcpServers": {"a": {"command": "./server", "env": {"KEY": token()}}}}),
    ".codex/config.toml": "not toml",
    ".vscode/tasks.json": '{"tasks": [ // a\n{"command": "./open", "runOptions": {"runOn": "folderOpen"}},]}',
    ".devcontainer/devcontainer.json": '{"initializeCommand": "./host"}',
    ".envrc": "./enter",
    ".git/hooks/post-checkout": "#!/bin/sh\n./checkout",
    ".git/config": "[core]\nfsmonitor = ./watch\n",
    "sub/package.json": '{"scripts": {"postinstall": "./install\\u001b[2J", "test": "./asked-for"}}',
    "setup.py": "import os",
    "conftest.py": "import os",
    "a.pth": "import os",
    ".npmrc": "registry=https://other.example/",
}
QUIET = {
    "README.md": "Hello.",
    "package.json": '{"scripts": {"test": "a"}}',
    "pyproject.toml": "[project]\n",
    ".git/hooks/pre-commit.sample": "a",
    ".vscode/settings.json": '{"editor.tabSize": 2}',
    "node_modules/a/CLAUDE.md": "The gate's business.",
}


def test_scan_lists_what_would_run_by_itself_and_nothing_else(scratch):
    for name, text in (RUNS_BY_ITSELF | QUIET).items():
        put(scratch.work / name, text)
    done = scratch.cli("scan", "--json", ".")
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert done.returncode == 1
    assert {row["path"] for row in rows} == set(RUNS_BY_ITSELF)
    text = scratch.cli("scan").stdout
    for expected in ("./start", "./server", "./open", "./host", "./watch", "1 invisible", "not valid TOML"):
        assert expected in text
    assert token() not in text and "\x1b" not in text and "./asked-for" not in text


def test_a_registered_folder_passes_until_a_file_changes(scratch):
    path = put(scratch.work / "AGENTS.md", "a\nb\n")
    assert scratch.cli("trust", "add", ".", env={"EGRESSPROXY_CALL": "a"}).returncode == 2
    assert scratch.cli("trust", "add", ".").returncode == 0
    put(path, "\ufeffa\r\nb\r\n")
    assert scratch.cli("scan").returncode == 0
    assert file_digest(str(path)) in scratch.cli("trust", "list").stdout
    put(path, "a\nc\n")
    assert scratch.cli("scan").returncode == 1
    assert scratch.cli("trust", "remove", ".").returncode == 0
    assert scratch.cli("trust", "list").stdout == ""


def test_under_a_policy_key_only_entries_that_it_signed_count(scratch, keys):
    key, register = signing.load_private(keys[0]), Register(scratch.state)
    register.add({"signed": "1" * 64}, key)
    register.add({"unsigned": "2" * 64})
    files = {"signed": "1" * 64, "unsigned": "2" * 64, "listed": "3" * 64}
    assert list(register.untrusted(files, ["3" * 64], [key.public_key()])) == ["unsigned"]


def test_instructions_above_the_folder_count_and_the_users_own_do_not(scratch):
    above = put(scratch.work / "CLAUDE.md", "a")
    put(scratch.home / ".claude/CLAUDE.md", "mine")
    folder = put(scratch.work / "sub/a.txt", "").parent
    assert list(survey_folder(str(folder), scratch.site).files) == [str(above)]
    assert list(survey_folder(str(scratch.home), scratch.site).files) == [str(above)]


def test_pipes_and_link_loops_neither_hang_the_scan_nor_pass_it(scratch):
    os.mkfifo(scratch.work / "AGENTS.md")
    (scratch.work / ".claude").symlink_to(put(scratch.root / "elsewhere/settings.json", "{}").parent)
    (scratch.root / "elsewhere/commands").symlink_to(scratch.root / "elsewhere")
    items = scan(str(scratch.work), scratch.site)[0]
    assert [os.path.basename(item.path) for item in items] == ["settings.json", "AGENTS.md"]
    assert "cannot be checked" in items[1].what
    assert scratch.cli("trust", "add", ".").returncode == 2


def test_the_download_folder_is_found_by_its_local_name_and_through_links(scratch):
    put(scratch.home / ".config/user-dirs.dirs", 'XDG_DOWNLOAD_DIR="$HOME/Téléchargements"\n'.encode())
    (scratch.work / "link").symlink_to(put(scratch.home / "Téléchargements/a/b", "").parent)
    assert needs_trust(str(scratch.work / "link"), scratch.site, ("downloads",))
    assert not needs_trust(str(scratch.work), scratch.site, ("downloads", "~/vendor"))
    assert needs_trust(str(scratch.work), scratch.site, ("everywhere",))
