"""The web console: a static page, and the JSON API that it reads."""

from egressproxy.control.console.server import Console, PolicyOnDisk, open_console, serve_console

__all__ = ["Console", "PolicyOnDisk", "open_console", "serve_console"]
