"""The product as a user installs it, away from the checkout."""

import os
import subprocess
import sys
import venv

import pytest

from tests.support.tools import ROOT


def test_the_demo_allows_refuses_and_stops_an_install_script(make_proxy):
    user = make_proxy("tools: {}", start=False)
    done = user.cli("demo")
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(word in done.stdout for word in ("allow", "not_allowed", "unsigned_script"))
    assert not user.state.trace.exists()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_with_its_presets(make_proxy, origin, tmp_path, source):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        (wanted,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "venv")
    scripts = tmp_path / "venv/bin"
    pip += ["--python", scripts / "python", "install", "--no-compile", "--constraint", ROOT / "constraints.txt"]
    subprocess.run([*pip, wanted], check=True)
    user = make_proxy('tools: {Bash: {include: [docs, github-read], allow: ["a.test:*"]}}', start=False)
    env = user.env | {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}"}

    def run(*arguments):
        done = subprocess.run([scripts / "egressproxy", *arguments], env=env, cwd=user.work, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    assert run("run", "--tool", "Bash", "--", "curl", "-fsS", origin.url()) == "hello"
    assert "preset/github-read.yaml" in run("explain", "--tool", "Bash", "https://github.com/org/repo")
    assert "a.test" in run("export", "--format", "html")
    assert "unsigned_script" in run("demo")
    assert (scripts / "egressproxy-hook").exists()
