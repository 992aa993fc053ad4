"""Real package managers, each in a project and a home folder of its own.

`run` is a function from a command, its folder and its environment to a finished process, so the same project is
installed directly or through the proxy. Every client is set to run install scripts, as it would for a trusted project.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv

from tests.support.tools import tool

_NEWER = {"npm12": "npm12/bin/npm-cli.js", "pnpm11": "pnpm11/bin/pnpm.mjs", "pnpm12": "@pnpm/exe.*/pnpm"}
NODE_CLIENTS = ("npm", "pnpm", "yarn1", "yarn4", "bun", *_NEWER)
PYTHON_CLIENTS = ("pip", "uv", "poetry")

# No client may call home.
_QUIET = {
    "npm_config_update_notifier": "false",
    "npm_config_fund": "false",
    "npm_config_audit": "false",
    "npm_config_fetch_retries": "0",
    "YARN_ENABLE_TELEMETRY": "0",
    "DO_NOT_TRACK": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_CONFIG_FILE": os.devnull,
    "PIP_RETRIES": "0",
    "UV_PYTHON_DOWNLOADS": "never",
    "POETRY_KEYRING_ENABLED": "false",
    "NO_COLOR": "1",
}


def directly(command, cwd, env):
    return subprocess.run(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def said(done):
    return " ".join(f"{done.stdout} {done.stderr}".split())


def clients_words(done):
    """What the client printed, without the summary that `run` adds or the frames that it wraps lines in."""
    return " ".join(said(done).partition("egressproxy refused")[0].replace("│", "").split())


class Project:
    def __init__(self, client, folder, registry):
        """`registry` is what the user's own configuration names."""
        self.client, self.registry = client, registry
        self.folder, self.home = folder / "project", folder / "home"
        self.folder.mkdir(parents=True)
        self.home.mkdir()
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(self.home), **_QUIET}

    def use(self):
        """Whatever makes an installed package's start-up code run."""

    def execute(self, run, *arguments):
        return run([str(part) for part in (*self.program(), *arguments)], self.folder, self.environment)


class NodeProject(Project):
    def __init__(self, client, folder, registry):
        super().__init__(client, folder, registry)
        (self.home / ".npmrc").write_text(f"registry={registry}\n")
        (self.home / ".yarnrc").write_text(f'registry "{registry}"\ndisable-self-update-check true\n')
        yarn = {"npmRegistryServer": registry, "unsafeHttpWhitelist": ["127.0.0.1"], "nodeLinker": "node-modules"}
        yarn |= {"enableScripts": True, "enableImmutableInstalls": False, "npmMinimalAgeGate": 0, "httpRetry": 0}
        (self.home / ".yarnrc.yml").write_text(json.dumps(yarn))
        names = {"npm": "package-lock.json", "pnpm": "pnpm-lock.yaml", "bun": "bun.lock"}
        family = client.rstrip("0123456789")
        self.lockfile = self.folder / names.get(family, "yarn.lock")
        if client == "npm12":
            self.environment["npm_config_dangerously_allow_all_scripts"] = "true"
            # Without these, node-gyp would download Node's headers and search for a Python.
            self.environment["npm_package_config_node_gyp_nodedir"] = str(tool("newer-npm-clients") / "node")
            self.environment["NODE_GYP_FORCE_PYTHON"] = sys.executable
        elif client in _NEWER:
            settings = {
                "dangerouslyAllowAllBuilds": True,
                "minimumReleaseAge": 0,
                "updateNotifier": False,
                "fetchRetries": 0,
            }
            (self.folder / "pnpm-workspace.yaml").write_text(json.dumps(settings))

    def program(self):
        if self.client == "npm":
            return ["npm"]
        if self.client in _NEWER:
            folder = tool("newer-npm-clients")
            program = next((folder / "node_modules").glob(_NEWER[self.client]))
            return [folder / "node/bin/node", program] if program.suffix else [program]
        modules = tool("npm-clients") / "node_modules"
        if self.client == "bun":
            return [next(modules.glob("@oven/*/bin/bun"))]
        scripts = {"pnpm": "pnpm/bin/pnpm.cjs", "yarn1": "yarn/bin/yarn.js", "yarn4": "@yarnpkg/cli-dist/bin/yarn.js"}
        return ["node", modules / scripts[self.client]]

    def require(self, wanted, field="dependencies"):
        manifest = {"name": "project", "version": "1.0.0", "private": True, field: wanted}
        manifest |= {"trustedDependencies": [*wanted, "inner"], "pnpm": {"onlyBuiltDependencies": [*wanted, "inner"]}}
        (self.folder / "package.json").write_text(json.dumps(manifest))
        return self

    def install(self, run, *options):
        return self.execute(run, "install", *options)

    def install_locked(self, run):
        shutil.rmtree(self.folder / "node_modules", ignore_errors=True)
        command = {"npm": ["ci"], "npm12": ["ci"], "yarn4": ["install", "--immutable"]}.get(
            self.client, ["install", "--frozen-lockfile"]
        )
        return self.execute(run, *command)

    def start_over(self, registry):
        """As a fresh checkout, by a user whose caches stay warm."""
        shutil.rmtree(self.folder / "node_modules", ignore_errors=True)
        shutil.rmtree(self.folder / ".yarn", ignore_errors=True)
        self.lockfile.unlink(missing_ok=True)

    def installed(self, name):
        # pnpm keeps indirect dependencies out of sight.
        places = (
            self.folder / folder / name / "package.json"
            for folder in ("node_modules", "node_modules/.pnpm/node_modules")
        )
        return next((json.loads(path.read_text("utf-8-sig"))["version"] for path in places if path.exists()), None)


class PythonProject(Project):
    def __init__(self, client, folder, registry):
        super().__init__(client, folder, registry)
        self.venv = self.folder / ".venv"
        self.environment |= {"PIP_INDEX_URL": registry, "UV_DEFAULT_INDEX": registry, "VIRTUAL_ENV": str(self.venv)}
        self.lockfile = self.folder / {"pip": "requirements.txt", "uv": "uv.lock", "poetry": "poetry.lock"}[client]
        self._new_venv()

    def program(self):
        if self.client == "pip":
            # Run as a folder, pip installs into the interpreter that runs it.
            runner = next(tool("pypiserver").glob("lib/*/site-packages/pip/__pip-runner__.py"))
            return [self.venv / "bin/python", runner]
        return [tool("pypi-clients") / "bin" / self.client]

    def require(self, wanted):
        self._wanted = [f"{name}{spec}" for name, spec in wanted.items()]
        version = sysconfig.get_python_version()
        (self.folder / "pyproject.toml").write_text(
            f'[project]\nname = "project"\nversion = "1"\nrequires-python = "=={version}.*"\n'
            f"dependencies = {json.dumps(self._wanted)}\n"
            f'[tool.poetry]\npackage-mode = false\n[[tool.poetry.source]]\nname = "index"\nurl = "{self.registry}"\n'
        )
        return self

    def install(self, run, *options):
        if self.client == "pip":
            report = self.folder / "report.json"
            done = self.execute(run, "install", "--no-compile", "--report", report, *options, *self._wanted)
            if done.returncode == 0:
                self.lockfile.write_text("".join(map(_pinned, json.loads(report.read_text())["install"])))
            return done
        return self.execute(run, "sync" if self.client == "uv" else "install", *options)

    def install_locked(self, run):
        self._new_venv()
        commands = {"pip": ["install", "--no-compile", "-r", self.lockfile], "uv": ["sync", "--locked"]}
        return self.execute(run, *commands.get(self.client, ["install"]))

    def start_over(self, registry):
        self._new_venv()
        self.lockfile.unlink(missing_ok=True)
        pyproject = self.folder / "pyproject.toml"
        pyproject.write_text(pyproject.read_text().replace(self.registry, registry))
        self.registry = registry

    def installed(self, name):
        found = next(self.venv.glob(f"lib/*/site-packages/{name.replace('-', '_')}-*.dist-info"), None)
        return found and found.stem.partition("-")[2]

    def use(self):
        directly([self.venv / "bin/python", "-c", "pass"], self.folder, self.environment)

    def _new_venv(self):
        venv.EnvBuilder(clear=True, symlinks=True).create(self.venv)


def project(client, folder, registry):
    return (NodeProject if client in NODE_CLIENTS else PythonProject)(client, folder, registry)


def _pinned(item):
    source = item["download_info"]
    return f"{item['metadata']['name']} @ {source['url']} --hash=sha256:{source['archive_info']['hashes']['sha256']}\n"
