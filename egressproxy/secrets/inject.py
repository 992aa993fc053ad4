"""Puts a real secret in the place of its placeholder, in request headers alone."""

import base64
import binascii

from egressproxy.policy.sections.secrets import Injection

# These route or frame the request, or are commonly stored and shown to others.
_NEVER = frozenset({"host", "content-length", "content-type", "content-disposition", "referer", "origin", "user-agent"})


def swapped(injection: Injection, header: str, text: str, value: bytes) -> str | None:
    """The header's text with the secret in it, or None if it holds no placeholder that may be replaced."""
    header = header.lower()
    if header in _NEVER if injection.headers is None else header not in injection.headers:
        return None
    if injection.placeholder in text:
        return text.replace(injection.placeholder, value.decode())
    # git, curl -u and most registry clients send the placeholder as a Basic password.
    if text[:6].lower() == "basic ":
        try:
            pair = base64.b64decode(text[6:].strip().encode(errors="replace"), validate=True)
        except binascii.Error:
            return None
        if (placeholder := injection.placeholder.encode()) in pair:
            return text[:6] + base64.b64encode(pair.replace(placeholder, value)).decode()
    return None
