"""Every use of mitmproxy's private API.

mitmproxy's HTTP/1, HTTP/2 and WebSocket state machines do no I/O, and are driven here from asyncio protocols. Its own
connection handler is left out: it opens sockets by name, buffers bodies and forwards a request when a hook fails.
tests/mitm/test_private_api.py fails when a mitmproxy release changes what this package relies on.
"""
