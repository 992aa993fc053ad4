"""Tells a credential from text of the same shape: a documentation placeholder, or a stretch of encoded data.

A placeholder excuses only itself. Each test asks what is left once the filler is taken out, so writing
EXAMPLE beside or after a real credential changes nothing. Python's `re` sees only short, bounded input here.
"""

import re

from egressproxy.policy.credential_kinds import ALNUM, Kind

_LONGEST_JUDGED = 512
_FILLER = re.compile(
    rb"(?i)example|placeholder|redacted|changeme|replace|insert|sample|dummy|fake|your|here|goes|token|secret"
    rb"|access|private|test|api(?:03)?|key|(.)\1{3,}|[_-]"
)
_PASSWORD_WORDS = re.compile(
    rb"(?i)pass(?:word|wd)?|pwd?|secret|example|placeholder|redacted|change|user(?:name)?|your|my|me|here|some|db"
    rb"|test|admin|root|guest|postgres|mysql|redis|tiger|foo|bar|x{3,}|1234?5?6?|[*._-]"
)
_VARIABLE = re.compile(
    rb"\$\{[^}]*\}+|\$\([^)]*\)|\$[A-Z_]+\d?|\$[a-z_]+|#?\{[^}]*\}+|<[^>]*>|\[\w*\]|%(?:\(\w+\))?[sv]"
)
_LEFT_FILLER = re.compile(rb"(?i).*(?:example|xxxx)")
_RIGHT_FILLER = re.compile(rb"(?i)(?:AKIA.*)?(?:example|xxxx).*")
_SIGNATURE_SCOPE = re.compile(rb"(?i)(\\?/|%(?:25)?2f)\d{8}\1[\w-]+\1(?:[\w-]+\1)?aws4_request")
_ENCODED = ALNUM + b"+/_-"
_UPPER = bytes(range(ord("A"), ord("Z") + 1))
_LOWER = _UPPER.lower()
_NEIGHBOURS = 32
# The examples that AWS and jwt.io print in their own documentation.
_PUBLISHED = (
    b"IOSFODNN7EXAMPLE",
    b"I44QH8DHBEXAMPLE",
    b"wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY",
    b"wJalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY",
    b"wJalrXUtnFEMI/K7MDENG/bPxRfiCYzEXAMPLEKE",
    b"je7MtGbClwBF/2Zp9Utk/h3yCo8nvbEXAMPLEKEY",
)
_PUBLISHED_JWT_CLAIMS = b"eyJzdWIiOiIxMjM0NTY3ODkwIiwibmFtZSI6IkpvaG4gRG9lIiwiaWF0IjoxNTE2MjM5MDIyfQ"
_PUBLISHED_JWT_SIGNATURE = b"SflKxwRJSMeKKF2QT4fwpMeJf36POk6yJV_adQssw5c"


def is_placeholder(kind: Kind, body: bytes) -> bool:
    """Whether `body`, the part of a match after its prefix, holds nothing secret."""
    if kind.name == "database_url":
        password = body.partition(b"@")[0]
        return len(password) <= _LONGEST_JUDGED and not _PASSWORD_WORDS.sub(b"", _VARIABLE.sub(b"", password))
    if kind.name == "jwt":
        _, claims, body = body.split(b".", 2)
        if claims == _PUBLISHED_JWT_CLAIMS and body == _PUBLISHED_JWT_SIGNATURE:
            return True
    if body in _PUBLISHED or (kind.name == "aws_access_key" and body.endswith(b"EXAMPLE")):
        return True
    return len(body) <= _LONGEST_JUDGED and len(_FILLER.sub(b"", body)) < 8


def is_inside_encoded_data(kind: Kind, data: bytes, start: int, end: int) -> bool:
    """Whether the match is fused to random-looking text, as a chance hit inside a hash or an image is."""
    before, after = data[max(0, start - _NEIGHBOURS) : start], data[end : end + _NEIGHBOURS]
    if not before[-1:].isalnum() and not after[:1].isalnum():
        return False
    before = _LEFT_FILLER.sub(b"", before[len(before.rstrip(_ENCODED)) :])
    if kind.prefix.endswith(("_", "-")):
        # These cannot occur in a hash, only deep in base64url, so nothing that follows them is an excuse.
        return len(before) >= 12 and _varied(before, _UPPER) and _varied(before, _LOWER)
    rest = after.lstrip(_ENCODED)
    fused = before + _RIGHT_FILLER.sub(b"", after[: len(after) - len(rest)])
    if len(fused) < 24:
        # A SHA-256 hash in base64 is little longer than a key, and ends in one padding character.
        return rest.startswith(b"=") and len(before.rpartition(b"-")[2]) + end - start + len(after) - len(rest) == 43
    # Capitals alone are what base32, and base64 of sparse binary data, look like.
    return _varied(fused, _UPPER) and (data[start:end].isupper() or _varied(fused, _LOWER))


def _varied(text: bytes, alphabet: bytes) -> bool:
    return len(set(text).intersection(alphabet)) >= 3


def is_signature_scope(data: bytes, end: int) -> bool:
    """Whether the AWS key id ending here only says who signed a request, as it does in every presigned URL."""
    return _SIGNATURE_SCOPE.match(data, end, end + 160) is not None
