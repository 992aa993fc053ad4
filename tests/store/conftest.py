import pytest

from egressproxy.state import State
from tests.store.postgres import Postgres


@pytest.fixture(scope="session")
def _server():
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres(_server):
    """Running, even if the last test left it stopped."""
    _server.start()
    return _server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def state(request, tmp_path):
    """An empty store of each kind."""
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    return State(tmp_path / "state", url)
