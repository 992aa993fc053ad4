import pytest

from egressproxy import signing
from tests.guard.scratch import Scratch


@pytest.fixture
def scratch(tmp_path):
    return Scratch(tmp_path)


@pytest.fixture
def keys(tmp_path):
    """The paths of a private and a public key."""
    return signing.generate(tmp_path / "keys/operator")
