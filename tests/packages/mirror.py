"""A mirror whose behaviour a test dictates, for what real registries will not do on request.

npm is at /npm/, PyPI at /simple/ with its files at /files/, and anything else is put at a path of its own.
"""

import hashlib
import json
import threading
from collections import defaultdict
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.packages.registries import days_ago, dist_of


@dataclass
class Asked:
    method: str
    host: str
    path: str
    headers: dict
    body: bytes


class Mirror:
    def __init__(self, host="mirror.test", tls=None):
        self.pages = {}
        """By decoded path: bytes, (status, headers, bytes), or a function from an Asked to either."""
        self.asked = []
        self._documents, self._files = {}, defaultdict(dict)
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.mirror = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True, do_handshake_on_connect=False)
        self.port, self._scheme = self._server.server_port, "https" if tls else "http"
        self.origin = self.at(host)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def at(self, host):
        return f"{self._scheme}://{host}:{self.port}"

    def path_of(self, artifact):
        if artifact.ecosystem == "npm":
            return f"/npm/{artifact.name}/-/{artifact.filename}"
        return f"/files/{artifact.filename}"

    def url_of(self, artifact):
        return self.origin + self.path_of(artifact)

    def requests_for(self, path):
        return [asked for asked in self.asked if unquote(asked.path.partition("?")[0]) == path]

    def publish(self, artifact, age=30, link=None, **listed):
        """`age` is in days, or None for no date. `listed` adds to the file's entry on a Python index."""
        self.pages[self.path_of(artifact)] = artifact.data
        link, name = link or self.url_of(artifact), artifact.name
        if artifact.ecosystem == "npm":
            document = self._documents.setdefault(name, {"name": name, "versions": {}, "time": {}})
            document["versions"][artifact.version] = {**artifact.manifest, "dist": dist_of(artifact, link)}
            document["time"] |= {} if age is None else {artifact.version: days_ago(age)}
            document["dist-tags"] = {"latest": artifact.version}
            self.pages[f"/npm/{name}"] = json.dumps(document).encode()
        else:
            file = {"filename": artifact.filename, "url": link, "size": len(artifact.data)}
            file["hashes"] = {"sha256": hashlib.sha256(artifact.data).hexdigest()}
            self._files[name][artifact.filename] = (
                file | listed | ({} if age is None else {"upload-time": days_ago(age)})
            )
            page = {"meta": {"api-version": "1.1"}, "name": name, "files": list(self._files[name].values())}
            content_type = {"Content-Type": "application/vnd.pypi.simple.v1+json"}
            self.pages[f"/simple/{name}/"] = (200, content_type, json.dumps(page).encode())
        return artifact


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """A client that hangs up is part of several tests."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _answer(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        asked = Asked(self.command, headers["host"].rpartition(":")[0], self.path, headers, body)
        self.server.mirror.asked.append(asked)
        page = self.server.mirror.pages.get(unquote(self.path.partition("?")[0]), (404, {}, b""))
        page = page(asked) if callable(page) else page
        status, sent, content = page if isinstance(page, tuple) else (200, {}, page)
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | sent).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = _answer

    def log_message(self, *_):
        pass
