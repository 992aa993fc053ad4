import os
import socket

import pytest


@pytest.fixture(scope="session", autouse=True)
def cut_off():
    """These checks try ways out. They may only do that where there is no network to reach."""
    assert os.getuid() != 0, "run these through tests.sandbox.unprivileged"
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run these through tests.sandbox.unprivileged"
