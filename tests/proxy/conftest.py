import pytest


@pytest.fixture
def untouched(origin, dns):
    """Call it to assert that, since the test began, no origin was connected to and no name was looked up."""
    origin.forget()
    dns.queries.clear()

    def check():
        assert (origin.connections, origin.requests, dns.queries) == (0, [], [])

    return check
