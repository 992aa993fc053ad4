"""Notices host names that are used to carry data, under a wildcard whose owner reads the DNS queries.

Cloud services put identifiers of up to about 165 bits in their names, so one name may hold that much. The
limit on distinct names then bounds what many of them can carry.
"""

import base64
import binascii
import functools
import re
from collections import OrderedDict

MAX_RANDOM_BITS = 192
MAX_LENGTH = 120
_TRACKED = 4096
_SEPARATORS = re.compile(r"[._-]")
_HEX = re.compile(r"[0-9a-f]+")
_BASE32 = re.compile(r"[a-z2-7]{20,}")
_TEXT = re.compile(rb"[ -~\t\r\n]{10,}")
_WORDLIKE = re.compile(r"([a-z]+)\d{0,4}")
_UNSPEAKABLE = re.compile(r"[^aeiouy]{6}|[qxzj].{0,6}[qxzj].{0,6}[qxzj]")


@functools.lru_cache(maxsize=4096)
def encoded_data(labels: str) -> str | None:
    """Why the labels that a wildcard matched, in the case they were sent in, look like data and not a name."""
    if len(labels) > MAX_LENGTH:
        return f"are {len(labels)} characters long"
    words = _SEPARATORS.split(labels)
    for word in {*words, "".join(words), labels.replace(".", "")}:
        for encoding, decoded in _decodings(word):
            if _TEXT.fullmatch(decoded):
                return f"hold text in {encoding}"
    bits = sum(_random_bits(word) for word in words)
    return f"hold about {bits / 8:.0f} bytes of random-looking data" if bits >= MAX_RANDOM_BITS else None


def _decodings(word: str) -> list[tuple[str, bytes]]:
    found = []
    lower = word.lower()
    # Shorter identifiers, decimal ones above all, read as text by chance too often.
    if _HEX.fullmatch(lower) and len(word) >= (32 if word.isdigit() else 22):
        found.append(("hex", binascii.a2b_hex(word[: len(word) & ~1])))
    if _BASE32.fullmatch(lower):
        found.append(("base32", from_base32(word)))
    if len(word) >= 16 and word not in (lower, word.upper()) and word.isascii():
        whole = word[: len(word) - (len(word) % 4 == 1)]
        found.append(("base64", base64.urlsafe_b64decode(whole + "==")))
    return found


def from_base32(text: str) -> bytes:
    return base64.b32decode(text.upper() + "A" * (-len(text) % 8))[: len(text) * 5 // 8]


def _random_bits(word: str) -> float:
    # Clients write names in one case or with a capital first, so any other mix is data.
    if word[1:] not in (word[1:].lower(), word[1:].upper()):
        return 6.0 * len(word)
    word = word.lower()
    if word.isdigit():
        return 3.32 * len(word)
    if len(word) >= 6 and _HEX.fullmatch(word):
        return 4.0 * len(word)
    if (spoken := _WORDLIKE.fullmatch(word)) and not _UNSPEAKABLE.search(spoken[1]):
        letters = spoken[1]
        if len(letters) <= 3 or sum(map(letters.count, "aeiouy")) >= len(letters) / (3.5 if len(letters) > 12 else 7):
            return 3.32 * (len(word) - len(letters))
    return (4.0 if _HEX.fullmatch(word) else 5.1) * len(word)


class Flood:
    """Counts the distinct names that each asker used lately under each wildcard."""

    def __init__(self) -> None:
        self._seen: OrderedDict[tuple[str, str], dict[str, float]] = OrderedDict()

    def admits(self, asker: str, zone: str, labels: str, limit: int, window: float, now: float) -> bool:
        """A name already admitted stays usable, so a flood does not take the ordinary names down with it."""
        key = (asker, zone)
        names = self._seen.setdefault(key, {})
        self._seen.move_to_end(key)
        if len(self._seen) > _TRACKED:
            self._seen.popitem(last=False)
        if names.pop(labels, None) is None:
            while names and names[oldest := next(iter(names))] < now - window:
                del names[oldest]
            if len(names) >= limit:
                return False
        names[labels] = now
        return True
