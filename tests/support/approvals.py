"""Sign or revoke a test artifact as `egressproxy packages sign` and `revoke` do."""

import hashlib
from pathlib import Path

from egressproxy import signing
from egressproxy.packages.trust import SignatureFolder, Subject


def subject_of(artifact):
    digests = hashlib.sha256(artifact.data).hexdigest(), hashlib.sha512(artifact.data).hexdigest()
    return Subject(artifact.ecosystem, artifact.name, artifact.version, artifact.filename, *digests)


def approve(folder, key, artifact):
    """`key` is a private key or the path of one."""
    return SignatureFolder(folder).approve(_private(key), subject_of(artifact))


def revoke(folder, key, artifact, reason=""):
    return SignatureFolder(folder).revoke(_private(key), subject_of(artifact), reason=reason)


def _private(key):
    return signing.load_private(key) if isinstance(key, Path) else key
