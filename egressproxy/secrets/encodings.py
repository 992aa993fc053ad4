"""The encodings that a credential is looked for under.

Decoding everything would be slow, so each encoding has a trigger: a pattern for what *printable text* looks
like once encoded. Hashes and images do not match it, and are never decoded.
"""

import base64
import binascii
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from egressproxy.policy.credential_kinds import ALNUM
from egressproxy.secrets.engine import Pattern

_BASE64 = ALNUM[26:52] + ALNUM[:26] + ALNUM[52:] + b"+/"
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_BREAKS = b"\r\n"
UNBROKEN = bytes(range(0x21, 0x7F)).translate(None, b'"')
#: The longest credential, as encoded, that is sure to be seen whole.
REACH = 16 * 1024
_WINDOW = 2048


@dataclass(slots=True)
class Decoded:
    """`data` is one reading of the source's bytes from `start` to `end`."""

    data: bytes
    start: int
    end: int
    #: Matches the source's escapes, each of which became one byte. None when positions cannot be mapped back.
    escapes: re.Pattern[bytes] | None = None

    def source_spans(self, source: bytes, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
        if self.escapes is None:
            return [(self.start, self.end)] * len(spans)
        offsets: list[int] = []
        position = self.start
        for escape in self.escapes.finditer(source, self.start, self.end):
            offsets.extend(range(position, escape.start() + 1))
            position = escape.end()
        offsets.extend(range(position, self.end + 1))
        return [(offsets[start], offsets[end]) for start, end in spans]


@dataclass(frozen=True)
class Encoding:
    name: str
    trigger: Pattern
    #: Given the data, a trigger's span and how far earlier readings got, yields the readings around the trigger.
    decode: Callable[[bytes, int, int, int], Iterator[Decoded]]
    #: Text between its escapes stands for itself, so any stretch of data can be decoded.
    sparse: bool = False

    def next_trigger(self, data: bytes, position: int) -> tuple[int, int] | None:
        """In data that is known to hold one. A URL or a request's head costs less to decode whole than to search."""
        if position >= len(data):
            return None
        if self.sparse and len(data) <= _WINDOW:
            return 0, len(data)
        return self.trigger.search(data, position)


@functools.cache
def _membership(alphabet: bytes) -> bytes:
    return bytes(byte in alphabet for byte in range(256))


def run_start(data: bytes, position: int, alphabet: bytes, floor: int = 0) -> int:
    """Where the run of `alphabet` that ends at `position` begins. It costs the run's length, not the data's."""
    step = 128
    while position > floor:
        low = max(floor, position - step)
        if (outsider := data[low:position].translate(_membership(alphabet)).rfind(0)) >= 0:
            return low + outsider + 1
        position, step = low, step * 4
    return position


def run_end(data: bytes, position: int, alphabet: bytes) -> int:
    step = 128
    while piece := data[position : position + step]:
        if (outsider := piece.translate(_membership(alphabet)).find(0)) >= 0:
            return position + outsider
        position, step = position + len(piece), step * 4
    return position


def _unwrapped(data: bytes) -> bytes:
    if b"\\" in data:
        data = data.replace(b"\\n", b"").replace(b"\\r", b"")
    return data.translate(_URL_SAFE, _BREAKS + b"\\")


def _wrapped_run(data: bytes, start: int, end: int, floor: int, alphabet: bytes) -> tuple[int, int]:
    alphabet += _BREAKS + b"\\"
    low, high = run_start(data, start, alphabet, floor), run_end(data, end, alphabet)
    return low, low + len(data[low:high].rstrip(_BREAKS + b"\\ "))


def _base64(data: bytes, start: int, end: int, floor: int) -> Iterator[Decoded]:
    low, high = _wrapped_run(data, start, end, floor, _BASE64 + b"-_")
    text = _unwrapped(data[low:high])
    likely = len(_unwrapped(data[low:start])) % 4
    for shift in range(4):
        aligned = text[(likely + shift) % 4 :]
        decoded = binascii.a2b_base64((aligned[:-1] if len(aligned) % 4 == 1 else aligned) + b"==")
        yield Decoded(decoded, low, high)
        # A run can join several values, each with its own alignment. One that reads as text throughout does not.
        if shift == 0 and decoded.isascii():
            return


_NOT_HEX = bytes(range(256)).translate(None, b"0123456789abcdefABCDEF")


def _hex(data: bytes, start: int, end: int, floor: int) -> Iterator[Decoded]:
    separator = data[start + 2 : start + 3].translate(None, ALNUM)
    # The n and r are those of line breaks escaped in JSON.
    low, high = _wrapped_run(data, start, end, floor, b"0123456789abcdefABCDEFnr" + separator)
    digits = data[low:high].translate(None, _NOT_HEX)
    for aligned in (digits, digits[1:]):
        yield Decoded(binascii.a2b_hex(aligned[: len(aligned) & ~1]), low, high)


def _utf16(data: bytes, start: int, end: int, floor: int) -> Iterator[Decoded]:
    # In big-endian text the last character follows the match.
    yield Decoded(data[start : end + 1].replace(b"\0", b""), start, end)


def _window(data: bytes, start: int, end: int) -> tuple[int, int]:
    """Escapes come in crowds, so one reading takes in the next few KiB, and a little of what came before."""
    if end - start == len(data):
        return start, end
    low = run_start(data, max(0, start - 256), UNBROKEN, max(0, start - REACH))
    return low, run_end(data, min(len(data), end + _WINDOW), UNBROKEN)


_PERCENT_ESCAPE = re.compile(rb"%[0-9a-fA-F]{2}")
_STRAY_PERCENT = re.compile(rb"%(?![0-9a-fA-F]{2})")


def _percent(data: bytes, start: int, end: int, floor: int) -> Iterator[Decoded]:
    low, high = _window(data, start, end)
    # Quoted-printable is the same code with another escape character, and its decoder is written in C.
    quoted = _STRAY_PERCENT.sub(b"%25", data[low:high]).replace(b"=", b"=3D").replace(b"%", b"=")
    yield Decoded(binascii.a2b_qp(quoted), low, high, _PERCENT_ESCAPE)


_BACKSLASH_ESCAPE = re.compile(rb"\\(?:([/\\])|(?:u00|x)([0-7][0-9a-fA-F]))")


def _backslash(data: bytes, start: int, end: int, floor: int) -> Iterator[Decoded]:
    low, high = _window(data, start, end)
    decoded = _BACKSLASH_ESCAPE.sub(lambda found: found[1] or binascii.a2b_hex(found[2]), data[low:high])
    yield Decoded(decoded, low, high, _BACKSLASH_ESCAPE)


def _sextets(wanted: Callable[[int], bool]) -> str:
    return "[" + "".join(chr(_BASE64[value]) for value in range(64) if wanted(value)) + "]"


_WRAP = r"(?:\r?\n|(?:\\r)?\\n)?"
# Three bytes of text, in base64: each is printable ASCII or white space, which fixes its top bits.
_TEXT_QUAD = (
    _sextets(lambda value: 8 <= value < 32 or value in (2, 3))
    + _sextets(lambda value: 2 <= value % 16 < 8 or value % 16 == 0)
    + _sextets(lambda value: value % 4 < 2)
    + "[A-Za-z0-9+/_-]"
)
_TEXT_PAIR = "[2-7][0-9a-fA-F]"
_ESCAPED_PAIR = rf"\\x{_TEXT_PAIR}"
# Three characters of UTF-16, as in PowerShell's -EncodedCommand: every other byte is zero.
_WIDE_QUADS = f"[I-Za-f][AQgw][AB][A-Za-z0-9+/_-]{_WRAP}A[C-H][AEIMQUYcgkosw048]A{_WRAP}"
# How gzip begins, and each container that the detector reports as unscanned.
_SIGNATURES_IN_BASE64 = (
    "H4sI[A-H]|UEFDSwAAAA|UEsDB|[/_]Td6WF|Qlpo..FBWSZT|KLUv[/_]|N3q8ryc|UmFyIRoH|BCJNG|[/_]wYAAHNOYVBw"
)
_SIGNATURES_IN_HEX = (
    "1f8b080[08]|5041434b0000|504b0304|fd377a585a00|425a683.3141|28b52ffd|377abcaf271c|526172211a07|04224d18"
    "|ff060000734e"
)


def encodings(values: Iterable[bytes]) -> tuple[Encoding, ...]:
    """All encodings. The general triggers need 20 printable bytes, so other exact `values` add their own."""
    odd = [value[:40] for value in values if len(value) < 20 or not (value.isascii() and value.decode().isprintable())]
    odd += [core for value in odd if len(value) < 16 for core in base64_cores(value)]
    in_base64 = "".join(
        "|" + _WRAP.join(form.decode()).replace("+", "[+-]").replace("/", "[/_]")
        for value in odd
        for form in base64_cores(value)
    )
    in_hex = "".join(f"|(?i:{value.hex(' ').replace(' ', _WRAP + '[ :+]?')})" for value in odd)
    in_base64 = f"(?:{_TEXT_QUAD}{_WRAP}){{6}}|(?:{_WIDE_QUADS}){{3}}|{_SIGNATURES_IN_BASE64}{in_base64}"
    in_hex = f"|(?:{_TEXT_PAIR}00){{8}}|(?i:{_SIGNATURES_IN_HEX}){in_hex}"
    in_hex = f"(?:{_TEXT_PAIR}{_WRAP}){{20}}|(?:{_TEXT_PAIR}[ :+]){{19}}{in_hex}"
    return (
        Encoding("base64", Pattern(in_base64), _base64),
        Encoding("hex", Pattern(in_hex), _hex),
        Encoding("percent", Pattern("%(?:[0-7][0-9a-fA-F]|[c-fC-F][0-9a-fA-F]%)"), _percent, sparse=True),
        # JSON may escape any character. Escaped control characters, as in source code, hide nothing.
        Encoding("escape", Pattern(rf"\\(?:/|u00{_TEXT_PAIR}|x{_TEXT_PAIR}(?:{_ESCAPED_PAIR}){{7}})"), _backslash),
        Encoding("utf-16", Pattern(r"(?:[\t-~]\x00){8,}"), _utf16),
    )


def base64_cores(value: bytes) -> Iterator[bytes]:
    """The characters of `value` in base64 that its neighbours do not affect, at each alignment."""
    for lead, skipped in ((0, 0), (1, 2), (2, 3)):
        yield base64.b64encode(bytes(lead) + value)[skipped : (lead + len(value)) * 4 // 3]
