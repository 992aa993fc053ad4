"""A DNS server on loopback that remembers every question."""

import socket
import threading

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset


class DnsServer:
    """Every `.test` name is 127.0.0.2 unless `records` says otherwise.

    A value in `records` is a list of addresses, a name (CNAME), None (NXDOMAIN), or a function that returns one.
    """

    def __init__(self):
        self.records, self.queries, self.ttl = {}, [], 60
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 0))
        self.port = self._socket.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self._stopped = False
        threading.Thread(target=self._serve, daemon=True).start()

    @property
    def names(self):
        return {name for name, _ in self.queries}

    def _serve(self):
        with self._socket:
            while True:
                wire, peer = self._socket.recvfrom(4096)
                if self._stopped:
                    return
                self._socket.sendto(self._answer(dns.message.from_wire(wire)).to_wire(), peer)

    def _answer(self, query):
        response = dns.message.make_response(query)
        name = query.question[0].name.to_text(omit_final_dot=True)
        kind = dns.rdatatype.to_text(query.question[0].rdtype)
        self.queries.append((name, kind))
        while True:
            value = self.records.get(name, ["127.0.0.2"] if name.endswith(".test") else None)
            value = (value() if kind == "A" else []) if callable(value) else value
            if not isinstance(value, str):
                break
            response.answer.append(dns.rrset.from_text(f"{name}.", self.ttl, "IN", "CNAME", f"{value}."))
            name = value
        if value is None:
            response.set_rcode(dns.rcode.NXDOMAIN)
        elif addresses := [address for address in value if (":" in address) == (kind == "AAAA")]:
            response.answer.append(dns.rrset.from_text_list(f"{name}.", self.ttl, "IN", kind, addresses))
        return response

    def stop(self):
        self._stopped = True
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as nudge:
            nudge.sendto(b"", ("127.0.0.1", self.port))
