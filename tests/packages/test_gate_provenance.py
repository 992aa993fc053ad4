"""Real provenance, through the proxy."""

import shutil
from dataclasses import replace

import pytest

from tests.packages.registries import unpacked
from tests.packages.site import refused
from tests.support.artifacts import Artifact, npm_package
from tests.support.tools import ROOT, tool

BUNDLES = ROOT.parent / "shared/data/attestations"
PLAYWRIGHT = {"packages": ["npm:@playwright/cli"], "repository": "microsoft/playwright-cli", "workflow": "publish.yml"}
SDIST = {
    "packages": ["pypi:pypi_attestations"],
    "repository": "trailofbits/pypi-attestations",
    "workflow": "release.yml",
}
ENDPOINT = "/npm/-/npm/v1/attestations/@playwright/cli@0.1.1"

needs_bundles = pytest.mark.skipif(not BUNDLES.is_dir(), reason="the real attestations in ../shared/data are absent")


@needs_bundles
@pytest.mark.slow
def test_a_pinned_npm_package_needs_provenance_from_its_own_repository(site):
    package = site.mirror.publish(unpacked(tool("real-artifacts") / "playwright-cli-0.1.1.tgz"))
    with site.changed(signers=[PLAYWRIGHT]):
        assert "absent" in refused(site.download(package), "trust_downgrade")
        site.mirror.pages[ENDPOINT] = (500, {}, b"")
        assert "unreachable" in refused(site.download(package), "trust_downgrade")
        site.mirror.pages[ENDPOINT] = (BUNDLES / "pypi_attestations-0.0.19.tar.gz.provenance").read_bytes()
        assert "invalid" in refused(site.download(package), "trust_downgrade")
        site.mirror.pages[ENDPOINT] = (BUNDLES / "playwright-cli-0.1.1-attestations.json").read_bytes()
        assert site.download(package).content == package.data
    assert "microsoft/playwright-cli" in site.record_of(site.mirror.url_of(package), 4)["package"]["signer"]
    with site.changed(signers=[PLAYWRIGHT | {"repository": "someone/else"}]):
        assert "not from the pinned someone/else" in refused(site.download(package), "trust_downgrade")


@needs_bundles
@pytest.mark.slow
def test_provenance_admits_an_sdist_from_the_mirror_or_the_attestations_folder_and_dates_it(site):
    path = tool("real-artifacts") / "pypi_attestations-0.0.19.tar.gz"
    package = site.mirror.publish(Artifact("pypi", "pypi-attestations", "0.0.19", path.name, path.read_bytes()), None)
    bundle, endpoint = (
        BUNDLES / f"{package.filename}.provenance",
        f"/integrity/{package.name}/0.0.19/{package.filename}",
    )
    site.mirror.pages[f"{endpoint}/provenance"] = bundle.read_bytes()
    refused(site.download(package), "unsigned_script")
    with site.changed(signers=[SDIST]):
        assert site.download(package).ok
        del site.mirror.pages[f"{endpoint}/provenance"]
        (site.attestations / "provenance/pypi").mkdir(parents=True)
        shutil.copy(bundle, site.attestations / "provenance/pypi")
        assert site.download(package).ok
    with site.changed(signers=[SDIST], min_age="5000w"):
        refused(site.download(package), "package_too_new")


def test_signatures_can_come_from_a_url_which_only_packages_that_need_one_depend_on(site):
    clean = site.mirror.publish(npm_package("needs-none"))
    package = site.mirror.publish(replace(npm_package("needs-one"), manifest={"scripts": {"install": "make"}}))
    signature = site.sign(package)
    path = f"/signed/{signature.relative_to(site.attestations)}"
    with site.changed(attestations=f"{site.mirror.at('blobs.test')}/signed"):
        refused(site.download(package), "unsigned_script")
        site.mirror.pages[path] = signature.read_bytes()
        assert site.download(package).ok
        site.mirror.pages[path] = (503, {}, b"")
        assert site.download(package).status_code == 502
        assert site.download(clean).ok
    assert {asked.path for asked in site.mirror.asked if asked.host == "blobs.test"} == {path}
