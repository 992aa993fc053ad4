import os

import pytest

from egressproxy.net import own_ports
from egressproxy.packages.advice import warnings
from egressproxy.packages.discover import packages_block
from egressproxy.policy.load import load
from egressproxy.state import State
from egressproxy.workflows.starter import starter
from tests.packages.mirror import Mirror
from tests.support.artifacts import wheel
from tests.support.origin import ORIGIN_CA


@pytest.fixture
def user(tmp_path):
    """An environment in which the machine's own settings are overridden."""
    (tmp_path / "globalrc").touch()
    (tmp_path / ".config/pip").mkdir(parents=True)
    return {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "NPM_CONFIG_GLOBALCONFIG": str(tmp_path / "globalrc")}


def mirrors(tmp_path, block):
    packages = load(tmp_path / "policy.yaml", text=f"version: 1\n{block}").packages
    assert packages.min_age == 3 * 86400
    return {mirror.ecosystem: mirror for mirror in packages.mirrors}


def probed(tmp_path, user, mirror):
    environ = user | {"PATH": "", "PIP_INDEX_URL": f"{mirror.origin}/simple"}
    return "packages:\n" + starter(environ, State(tmp_path / "state")).text.partition("\npackages:\n")[2]


def test_the_users_mirrors_are_adopted_without_their_secrets_or_a_projects_settings(tmp_path, user, monkeypatch):
    (tmp_path / ".npmrc").write_text("registry=https://me:hunter2@npm.corp.example/repo\n//x/:_authToken=hunter2\n")
    (tmp_path / ".config/pip/pip.conf").write_text(
        "\ufeff[global]\r\nindex_url = https://me:hunter2@pypi.corp.example:8443/simple\r\n"
    )
    (project := tmp_path / "project").mkdir()
    (project / "package.json").write_text("{}")
    (project / ".npmrc").write_text("registry=https://planted.example/\n")
    (project / "npm").write_text("#!/bin/sh\necho https://planted.example/\n")
    (project / "npm").chmod(0o755)
    monkeypatch.chdir(project)

    block = packages_block(user | {"PATH": f".:{user['PATH']}"})

    found = mirrors(tmp_path, block)
    assert found["npm"].url == "https://npm.corp.example/repo/"
    assert found["pypi"].url == "https://pypi.corp.example:8443/simple/"
    assert "hunter2" not in block and "planted" not in block
    assert block.count("# credentials:") == 2
    assert found["npm"].replaces and len(found["pypi"].replaces) == 2
    assert "corp.example" not in str([mirror.replaces for mirror in found.values()])


def test_with_no_company_mirror_the_clients_own_defaults_are_gated(tmp_path, user):
    found = mirrors(tmp_path, packages_block(user | {"PIP_CONFIG_FILE": os.devnull}))
    assert found["npm"].home in found["npm"].replaces
    assert [place.host for place in found["pypi"].replaces] == [found["pypi"].home.host, found["pypi"].files[0].host]


@pytest.mark.parametrize("by_redirect", [False, True])
def test_the_hosts_of_a_mirrors_files_are_read_from_one_page(tmp_path, user, by_redirect):
    with Mirror("127.0.0.1") as mirror:
        pip = wheel("pip")
        mirror.publish(pip, link=None if by_redirect else f"https://blobs.example/ab/{pip.filename}")
        mirror.pages[mirror.path_of(pip)] = (302, {"Location": "https://blobs.example/ab?signature=1"}, b"")
        block = probed(tmp_path, user, mirror)
    found = mirrors(tmp_path, block)
    assert [str(place.host) for place in found["pypi"].files] == ["blobs.example"]
    assert "npm" not in found and "no client was found" in block


def test_an_index_that_cannot_be_read_leaves_a_note(tmp_path, user):
    with Mirror("127.0.0.1") as mirror:
        block = probed(tmp_path, user, mirror)
    assert "could not be read" in block and not mirrors(tmp_path, block)["pypi"].files


def test_the_index_is_asked_through_the_door(tmp_path, user):
    with Mirror("127.0.0.1") as mirror, own_ports.claim(State(tmp_path / "state"), "127.0.0.1", mirror.port):
        mirror.publish(wheel("pip"))
        assert "could not be read" in probed(tmp_path, user, mirror)
    assert not mirror.asked


def test_the_certificate_in_pips_own_settings_is_trusted(tmp_path, user):
    (tmp_path / "ca.pem").write_text(ORIGIN_CA.pem)
    (tmp_path / ".config/pip/pip.conf").write_text(f"[global]\ncert = {tmp_path}/ca.pem\n")
    with Mirror("localhost", ORIGIN_CA.context_for(["localhost"])) as mirror:
        mirror.publish(wheel("pip"), link="https://blobs.example/pip-1.0.0-py3-none-any.whl")
        assert "blobs.example" in probed(tmp_path, user, mirror)


INSTALLER = "tools: {Bash: {packages: true}}\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (INSTALLER, "nothing is gated"),
        ("packages: {mirrors: {npm: 'https://a.example/'}}", "no tool may install"),
        (INSTALLER + "packages: {mirrors: {npm: 'http://localhost:4873/'}}", "on loopback"),
        (INSTALLER + "packages: {mirrors: {npm: 'http://[::1]:4873/'}}", "on loopback"),
        (INSTALLER + "packages: {mirrors: {go: {url: 'http://a.example/', credentials: {env: T}}}}", "plain HTTP"),
        (INSTALLER + "packages: {mirrors: {cargo: 'https://a.example/'}}", "replaces no host"),
        ("packages: {signers: [{packages: 'npm:*', repository: a/b, workflow: w.yml}]}", "pins every package"),
        ("packages: {undated: block}", "no effect without `min_age`"),
    ],
)
def test_check_warns_of_settings_that_will_not_do_what_they_seem_to(tmp_path, text, words):
    [(where, message)] = warnings(load(tmp_path / "policy.yaml", text=f"version: 1\n{text}"))
    assert where.startswith("policy.yaml:") and words in message
