"""A TCP server on loopback whose behaviour is a function, for what no well-behaved origin would do."""

import socket
import threading
from contextlib import suppress


class RawServer:
    def __init__(self, handle, address="127.0.0.2", tls=None):
        self.connections = 0
        self._handle, self._tls = handle, tls
        self._listener = socket.create_server(
            (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET
        )
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                sock, _ = self._listener.accept()
                self.connections += 1
                threading.Thread(target=self._serve, args=(sock,), daemon=True).start()

    def _serve(self, sock):
        with suppress(OSError, AssertionError):
            sock = self._tls.wrap_socket(sock, server_side=True) if self._tls else sock
            with sock:
                self._handle(sock)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def echo(sock):
    while data := sock.recv(65536):
        sock.sendall(data)


def replying(response):
    """Answers each head with these bytes."""

    def handle(sock):
        while sock.recv(65536):
            sock.sendall(response)

    return handle
