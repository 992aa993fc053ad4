"""Reads the JSON files that the guard keeps, and refuses damaged or newer ones in the same words."""

import json
from pathlib import Path
from typing import Any

from egressproxy.errors import EgressError
from egressproxy.guard.disk import as_text, read_bytes

VERSION = 1
_LARGEST = 256 << 20


def read_document(path: Path, what: str) -> dict[str, Any] | None:
    try:
        data = read_bytes(str(path), _LARGEST)
        document = None if data is None else json.loads(as_text(data))
    except OSError as error:
        raise EgressError(f"Cannot read {what} {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise EgressError(
            f"{path}, {what}, is damaged: it is not JSON. Put back a good copy, or make it anew."
        ) from error
    return None if data is None else current(document, path)


def current(document: object, path: Path) -> dict[str, Any]:
    if not isinstance(document, dict) or document.get("version") != VERSION:
        raise EgressError(f"{path} is damaged, or is from a newer egressproxy. Upgrade, or put back a good copy.")
    return document
