"""Lockfiles as the package managers write them, scanned against the registries that they were made from."""

import json
import subprocess

import pytest

from tests.inspect.desk import Desk
from tests.packages.registries import PypiServer, Verdaccio
from tests.support.artifacts import NPM_TRIGGERS, npm_package, wheel
from tests.support.tools import tool

pytestmark = pytest.mark.slow

NODE_CLIENTS = {
    "npm": (None, "install --package-lock-only --no-audit", "package-lock.json"),
    "npm-format-1": (None, "install --package-lock-only --no-audit --lockfile-version=1", "package-lock.json"),
    "pnpm": (".bin/pnpm", "install --lockfile-only", "pnpm-lock.yaml"),
    "yarn1": ("yarn/bin/yarn.js", "install --ignore-scripts --registry {registry}", "yarn.lock"),
    "yarn4": ("@yarnpkg/cli-dist/bin/yarn.js", "install --mode=update-lockfile", "yarn.lock"),
}
PYTHON_CLIENTS = {
    "uv": ("uv lock", "uv.lock"),
    "uv-compile": (
        "uv pip compile pyproject.toml --universal --generate-hashes -o requirements.txt",
        "requirements.txt",
    ),
    "poetry": ("poetry lock", "poetry.lock"),
}
PYPROJECT = """\
[project]
name = "project"
version = "1"
requires-python = ">=3.12"
dependencies = ["top-level"]

[[tool.poetry.source]]
name = "mirror"
url = "{index}"
"""


@pytest.fixture(scope="module")
def registries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registries")
    with Verdaccio(folder / "npm") as npm, PypiServer(folder / "pypi") as pypi:
        npm.publish(NPM_TRIGGERS["postinstall"]("native", "M"))
        npm.publish(npm_package("plain"))
        npm.publish(
            npm_package("@scope/top", manifest={"dependencies": {"native": "^1"}, "peerDependencies": {"plain": "*"}})
        )
        pypi.publish(wheel("top-level", requires=["starter", "elsewhere; sys_platform == 'win32'"]))
        for name in "starter", "elsewhere":
            pypi.publish(wheel(name, files={"a.pth": "import os"}))
        yield npm.ready().url(), pypi.ready().url()


def run(desk, command, **variables):
    environment = {"PATH": desk.environment["PATH"], "HOME": str(desk.folder), **variables}
    subprocess.run(command, cwd=desk.folder, env=environment, stdin=subprocess.DEVNULL, check=True)


@pytest.mark.parametrize("client", NODE_CLIENTS)
def test_a_node_lockfile_is_scanned(tmp_path, registries, client):
    desk, (program, arguments, lockfile) = Desk(tmp_path, *registries), NODE_CLIENTS[client]
    dependencies = {"@scope/top": "1", "plain": "1", "alias": "npm:plain@1", "lib": "file:./lib"}
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/package.json").write_text('{"name": "lib", "version": "1.0.0"}')
    (tmp_path / "package.json").write_text(json.dumps({"name": "project", "dependencies": dependencies}))
    run(
        desk,
        [
            tool("npm-clients") / "node_modules" / program if program else "npm",
            *arguments.format(registry=registries[0]).split(),
        ],
        npm_config_registry=registries[0],
        npm_config_update_notifier="false",
        YARN_NPM_REGISTRY_SERVER=registries[0],
        YARN_UNSAFE_HTTP_WHITELIST="127.0.0.1",
        YARN_ENABLE_TELEMETRY="0",
        YARN_CACHE_FOLDER=str(tmp_path / "cache"),
        **({"YARN_DISABLE_SELF_UPDATE_CHECK": "true"} if client == "yarn1" else {}),
    )
    expected = {"top-1.0.0.tgz": None, "native-1.0.0.tgz": "unsigned_script", "plain-1.0.0.tgz": None}
    assert desk.verdicts("scan", lockfile, code=1) == expected
    assert [json.loads(desk.last.stdout)[key] for key in ("unchecked", "off_mirror", "direct")] == [[], {}, []]


@pytest.mark.parametrize("client", PYTHON_CLIENTS)
def test_a_python_lockfile_is_scanned(tmp_path, registries, client):
    desk, (command, lockfile) = Desk(tmp_path, *registries), PYTHON_CLIENTS[client]
    (tmp_path / "pyproject.toml").write_text(PYPROJECT.format(index=registries[1]))
    programs, (program, *arguments) = tool("pypi-clients") / "bin", command.split()
    run(
        desk,
        [programs / program, *arguments],
        PATH=f"{programs}:{desk.environment['PATH']}",
        UV_DEFAULT_INDEX=registries[1],
        UV_PYTHON=str(programs / "python"),
        POETRY_VIRTUALENVS_CREATE="false",
        POETRY_KEYRING_ENABLED="false",
    )
    expected = {"top_level-1.0.0-py3-none-any.whl": None, "starter-1.0.0-py3-none-any.whl": "unsigned_script"}
    assert desk.verdicts("scan", lockfile, code=1) == expected
    assert [json.loads(desk.last.stdout)[key] for key in ("unchecked", "off_mirror", "direct")] == [[], {}, []]
