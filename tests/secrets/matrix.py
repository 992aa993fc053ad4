"""Every kind of credential, in every encoding that fits every place, sent through a real proxy."""

import base64
import gzip
import json
import re
import zipfile
from urllib.parse import urlencode

import re2

from egressproxy.trace.export import FORMATS
from tests.secrets.samples import ENCODINGS, credentials
from tests.secrets.wire import select

REGISTERED = "kept-in-a-file-" + "Zq81mnop"
POLICY = """
tools: {Bash: {allow: ["a.test:*", "*.cdn.test:*"]}}
secrets: {register: {mine: {env: MINE}}}
"""
ENV = {"MINE": REGISTERED}
PADDING = b"Some ordinary text, line after line.\n" * 40


def _multipart(text):
    return b'--b\r\nContent-Disposition: form-data; name="f"; filename="f"\r\n\r\n%s\r\n--b--\r\n' % text


def _socket(wire, text):
    wire.close()
    wire.open_socket()
    echo = wire.message(text[: len(text) // 2], text[len(text) // 2 :])
    wire.close()
    return None if echo else "credential_leak"


def _chunks(wire, text):
    return wire.send(body=[PADDING + b"x = " + text[: len(text) // 2], text[len(text) // 2 :] + b" " + PADDING])


PLACES = {
    "path": lambda wire, text: wire.send(f"/files/{text.decode()}"),
    "query": lambda wire, text: wire.send(f"/search?q={text.decode()}&page=1"),
    "header": lambda wire, text: wire.send(headers={"X-Note": text}),
    "JSON": lambda wire, text: wire.send(body=json.dumps({"note": text.decode()}).encode()),
    "form": lambda wire, text: wire.send(body=urlencode({"note": text}).encode()),
    "multipart": lambda wire, text: wire.send(body=_multipart(text)),
    "gzip": lambda wire, text: wire.send(headers={"Content-Encoding": "gzip"}, body=gzip.compress(PADDING + text)),
    "gzip file in multipart": lambda wire, text: wire.send(body=_multipart(gzip.compress(text))),
    "split across chunks": _chunks,
    "WebSocket fragments": _socket,
    "host name": lambda wire, text: wire.visit(text.decode()),
}
_HOST_ENCODINGS = {
    **{name: ENCODINGS[name] for name in ("plain", "hex", "base64url")},
    "base32": lambda text: base64.b32encode(text.encode()).decode().rstrip("=").lower(),
}


def _fitted(place, text):
    """The text as the place can carry it, or None if it cannot."""
    if place == "host name":
        labels = re.findall(r"[^.]{1,50}", text)
        fits = re.fullmatch(r"[\w-]+(\.[\w-]+)*", text) and len(text) < 230
        return ".".join([*labels, "cdn.test"]) if fits else None
    return None if re.search({"path": r"\s", "query": r"\s", "header": r"\n"}.get(place, r"\0"), text) else text


def secrets():
    return [*credentials(), ("registered_secret", REGISTERED, REGISTERED)]


def cases():
    for place in PLACES:
        for kind, text, _ in secrets():
            for encoding, encode in (_HOST_ENCODINGS if place == "host name" else ENCODINGS).items():
                if fitted := _fitted(place, encode(text)):
                    yield place, kind, encoding, fitted.encode()


def missed(proxy, origin, chosen):
    """The cases that were not refused as `credential_leak`."""
    passed = select(
        proxy, origin, "matrix", chosen, lambda wire, case: PLACES[case[0]](wire, case[3]) != "credential_leak"
    )
    return [case[:3] for case in passed]


def _pieces(chosen):
    """Sixteen bytes from each secret, and from the middle of each form that it was sent in."""
    pieces = {secret[at : at + 16].encode() for _, _, secret in secrets() for at in (0, len(secret) - 16)}
    for _, kind, encoding, text in chosen:
        if kind in ("database_url", "slack_webhook", "aws_secret_key"):
            continue
        if encoding == "JSON escapes":
            # Sixteen bytes would be two characters. A JSON store doubles each backslash.
            piece = text[len(text) // 9 * 6 - 24 :][:48]
            pieces |= {piece, piece.replace(b"\\", b"\\\\")}
        else:
            pieces.add(text[len(text) * 2 // 3 - 8 :][:16] if not text.endswith(b".test") else text[2:18])
    return pieces


def found_in(blobs, chosen):
    """The names of the blobs that hold a piece of any secret, in either case."""
    options = re2.Options()
    options.max_mem = 1 << 28
    pattern = re2.compile(
        b"|".join(re2.escape(piece.lower()) for piece in _pieces(chosen) if len(piece) >= 16), options
    )
    return {name: found.group() for name, data in blobs if (found := pattern.search(bytes(data).lower()))}


def at_origin(origin):
    return [(seen.path, repr((seen.path, seen.headers)).encode() + seen.body) for seen in origin.requests]


def at_rest(proxy):
    """Every file of the state folder, what the proxy printed, and every export."""
    yield "output", proxy.output.read_bytes()
    for name in FORMATS:
        path = proxy.folder / f"export.{name}"
        done = proxy.cli("export", "--format", name, "-o", path)
        assert done.returncode == 0, done.stderr
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                yield from ((f"{name}:{member}", archive.read(member)) for member in archive.namelist())
        else:
            data = path.read_bytes()
            yield name, gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    yield from ((str(path), path.read_bytes()) for path in proxy.state.root.rglob("*") if path.is_file())
