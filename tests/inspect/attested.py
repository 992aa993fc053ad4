"""Published artifacts with their real Sigstore bundles."""

from dataclasses import dataclass

import pytest

from egressproxy.packages.trust import Pin
from tests.support.artifacts import Artifact
from tests.support.tools import ROOT, tool

BUNDLES = ROOT.parent / "shared" / "data" / "attestations"


@dataclass(frozen=True)
class Attested:
    ecosystem: str
    name: str
    version: str
    filename: str
    bundle: str
    pin: Pin

    def document(self):
        if not BUNDLES.is_dir():
            pytest.skip(f"the real attestations are not in {BUNDLES}")
        return (BUNDLES / self.bundle).read_bytes()

    def artifact(self):
        data = (tool("real-artifacts") / self.filename).read_bytes()
        manifest = {"name": self.name, "version": self.version}
        return Artifact(self.ecosystem, self.name, self.version, self.filename, data, manifest)


PLAYWRIGHT = Attested(
    "npm",
    "@playwright/cli",
    "0.1.1",
    "playwright-cli-0.1.1.tgz",
    "playwright-cli-0.1.1-attestations.json",
    Pin("microsoft/playwright-cli", "publish.yml"),
)
OLD = Attested(
    "npm",
    "sigstore",
    "0.4.0",
    "sigstore-0.4.0.tgz",
    "sigstore-0.4.0-attestations.json",
    Pin("sigstore/sigstore-js", "publish.yml"),
)
PYPI = Attested(
    "pypi",
    "pypi-attestations",
    "0.0.19",
    "pypi_attestations-0.0.19.tar.gz",
    "pypi_attestations-0.0.19.tar.gz.provenance",
    Pin("trailofbits/pypi-attestations", "release.yml"),
)
STAGING = Attested(
    "pypi",
    "rfc8785",
    "0.1.2",
    "rfc8785-0.1.2-py3-none-any.whl",
    "rfc8785-0.1.2-py3-none-any.whl.publish.attestation",
    Pin("trailofbits/rfc8785.py", "release.yml"),
)
