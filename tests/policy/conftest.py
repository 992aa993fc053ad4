import textwrap

import pytest

from egressproxy.policy.load import load


@pytest.fixture
def policy(tmp_path):
    def make(text):
        (tmp_path / "policy.yaml").write_text("version: 1\n" + textwrap.dedent(text).lstrip("\n"))
        return load(tmp_path / "policy.yaml")

    return make
