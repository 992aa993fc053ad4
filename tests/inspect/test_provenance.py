import base64
import json
import random
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, date, datetime

import pytest

from egressproxy.errors import EgressError
from egressproxy.packages.trust import Identity, Pin, Provenance, verify_provenance
from tests.inspect.attested import OLD, PLAYWRIGHT, PYPI, STAGING
from tests.support.approvals import subject_of
from tests.support.artifacts import npm_package

BOTH = pytest.mark.parametrize("case", [PLAYWRIGHT, PYPI], ids=["npm", "pypi"])


@pytest.mark.slow
@BOTH
def test_real_provenance_verifies_against_its_pin_and_no_other(case):
    provenance = verify_provenance(case.document(), subject_of(case.artifact()))
    assert provenance.matching([Pin("org/other", "release.yml"), case.pin]).pin == case.pin
    assert provenance.logged_at.date() == (date(2026, 2, 14) if case is PLAYWRIGHT else date(2024, 12, 4))
    for change in {"repository": "org/other"}, {"workflow": "ci.yml"}, {"issuer": "https://ci.example"}:
        other = replace(case.pin, **change)
        assert provenance.matching([other]) is None
        assert provenance.shortfall([other]) == f"its provenance is from {case.pin}, not from the pinned {other}"
    assert provenance.matching([]) is None


@pytest.mark.slow
@BOTH
def test_provenance_is_for_one_name_and_one_sequence_of_bytes(case):
    artifact = case.artifact()
    changed = replace(artifact, data=artifact.data[:-1] + b"\1")
    renamed = replace(artifact, version="9.9.9", filename=artifact.filename.replace(artifact.version, "9.9.9"))
    for other, reason in (changed, "digest differs"), (renamed, "9.9.9"):
        provenance = verify_provenance(case.document(), subject_of(other))
        assert (provenance.state, provenance.identities) == ("invalid", ())
        assert reason in provenance.detail


@pytest.mark.slow
def test_a_statement_rewritten_for_other_bytes_is_invalid():
    subject, document = subject_of(PLAYWRIGHT.artifact()), json.loads(PLAYWRIGHT.document())
    envelope = document["attestations"][1]["bundle"]["dsseEnvelope"]
    statement = base64.b64decode(envelope["payload"]).replace(subject.sha512.encode(), b"0" * 128)
    envelope["payload"] = base64.b64encode(statement).decode()
    assert verify_provenance(json.dumps(document).encode(), replace(subject, sha512="0" * 128)).state == "invalid"


@pytest.mark.slow
def test_the_unsigned_publisher_field_is_ignored():
    document = json.loads(PYPI.document())
    document["attestation_bundles"][0]["publisher"]["repository"] = "org/other"
    provenance = verify_provenance(json.dumps(document).encode(), subject_of(PYPI.artifact()))
    assert [identity.pin for identity in provenance.identities] == [PYPI.pin]


@pytest.mark.slow
def test_the_registry_s_own_signature_is_not_provenance():
    document = json.loads(PLAYWRIGHT.document())
    del document["attestations"][1]
    subject = subject_of(PLAYWRIGHT.artifact())
    assert verify_provenance(json.dumps(document).encode(), subject).state == "absent"
    document["attestations"][0]["predicateType"] = "https://slsa.dev/provenance/v1"
    assert verify_provenance(json.dumps(document).encode(), subject).state == "invalid"


@pytest.mark.slow
def test_absent_unreachable_old_and_invalid_are_four_messages():
    results = {
        "absent": verify_provenance(None, subject_of(OLD.artifact())),
        "unreachable": Provenance.unreachable("the mirror answered 503"),
        "old format": verify_provenance(OLD.document(), subject_of(OLD.artifact())),
        "invalid": verify_provenance(STAGING.document(), subject_of(STAGING.artifact())),
    }
    for word, provenance in results.items():
        assert provenance.state == word.replace(" ", "_")
        assert [other for other in results if other in provenance.shortfall([OLD.pin])] == [word]


@pytest.mark.slow
def test_the_trust_root_is_the_named_file(tmp_path):
    from egressproxy.packages.trust.provenance import SHIPPED_ROOT

    subject, root = subject_of(PYPI.artifact()), tmp_path / "root.json"
    with pytest.raises(EgressError, match="No such file"):
        verify_provenance(PYPI.document(), subject, root)
    root.write_text("{}")
    with pytest.raises(EgressError, match="not a Sigstore"):
        verify_provenance(PYPI.document(), subject, root)
    root.write_bytes(SHIPPED_ROOT.read_bytes())
    assert verify_provenance(PYPI.document(), subject, root).state == "verified"
    (staging,) = SHIPPED_ROOT.parents[1].glob("*sigstage*/trusted_root.json")
    assert verify_provenance(PYPI.document(), subject, staging).state == "invalid"


@pytest.mark.slow
@BOTH
def test_a_damaged_document_never_raises_or_yields_another_identity(case):
    rng, document, subject = random.Random(1), case.document(), subject_of(case.artifact())
    states = set()
    for _ in range(120):
        at = rng.randrange(len(document))
        provenance = verify_provenance(document[:at] + bytes([document[at] ^ 1]) + document[at + 1 :], subject)
        assert all(identity.pin == case.pin for identity in provenance.identities)
        assert provenance.detail.isprintable()
        states.add(provenance.state)
    assert "invalid" in states


@pytest.mark.parametrize("ecosystem", ["npm", "pypi"])
@pytest.mark.parametrize(
    "document", [b"", b"<html>", b"\xff\xff\xff", b"null", b"[" * 100_000, b'{"attestations": [1]}']
)
def test_something_that_is_no_attestation_is_invalid(ecosystem, document):
    subject = replace(subject_of(npm_package("demo")), ecosystem=ecosystem)
    assert verify_provenance(document, subject).state == "invalid"


def test_a_pin_may_be_written_in_full_or_in_short():
    now = datetime.now(UTC)
    github = Identity(Pin("", "").issuer, "https://github.com/Org/Tool", ".github/workflows/release.yml", now)
    assert github.satisfies(Pin("org/tool", "release.yml"))
    assert github.satisfies(Pin("https://github.com/org/tool/", ".github/workflows/release.yml"))
    assert not github.satisfies(Pin("https://forge.example/org/tool", "release.yml"))
    assert not github.satisfies(Pin("org/tool", "Release.yml"))
    gitlab = Identity("https://forge.example", "https://forge.example/org/group/tool", "ci/release.yml", now)
    assert gitlab.satisfies(Pin("org/group/tool", "ci/release.yml", "https://forge.example"))
    assert not gitlab.satisfies(Pin("org/group/tool", "release.yml", "https://forge.example"))


def test_sigstore_is_not_imported_until_there_is_something_to_verify():
    code = (
        "import sys, egressproxy.packages.trust as t; t.verify_provenance(None, None); print('sigstore' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
