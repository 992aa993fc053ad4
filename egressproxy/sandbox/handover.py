"""How a launcher gives a cell's listening sockets to the proxy.

One connection carries one cell: a claim with four descriptors, then an answer. The proxy serves the listeners until
that connection closes. The socket lies in the state folder, so nothing in a cell can make a claim.
"""

import json
import socket
from dataclasses import asdict, dataclass
from pathlib import Path

from egressproxy.files import socket_address
from egressproxy.sandbox.host import CannotIsolate

VERSION = 1
ACCEPTED = b"ok"
MAX_MESSAGE = 65536
LISTENERS = 4  # proxy, captured connections, DNS over UDP, DNS over TCP


@dataclass(frozen=True)
class Claim:
    tool: str
    session: str | None
    call_id: str | None = None  # set when the cell serves one call only

    def encode(self) -> bytes:
        return json.dumps({"version": VERSION, "claim": asdict(self)}).encode()

    @classmethod
    def decode(cls, message: bytes) -> "Claim":
        try:
            fields = json.loads(message)
            if fields["version"] != VERSION:
                raise ValueError("the running proxy is another version of egressproxy; restart it")
            return cls(**fields["claim"])
        except (KeyError, TypeError) as error:
            raise ValueError("the claim is malformed") from error


def socket_path(control_socket: Path) -> Path:
    return control_socket.with_suffix(".capture")


def hand_over(path: Path, claim: Claim, listeners: list[int]) -> socket.socket:
    proxy = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    proxy.settimeout(60)
    try:
        with socket_address(path) as name:
            proxy.connect(name)
        socket.send_fds(proxy, [claim.encode()], listeners)
        if (answer := proxy.recv(MAX_MESSAGE)) != ACCEPTED:
            raise OSError(answer.decode(errors="replace") or "it closed the connection")
    except OSError as error:
        proxy.close()
        raise CannotIsolate(f"the proxy at {path} did not take the sandbox's connections: {error}.") from error
    return proxy
