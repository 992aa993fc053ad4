"""The order of the checks. Nothing here knows mitmproxy: an Exchange goes in, and a decision comes out."""
