import pytest

from tests.inspect.attested import samples  # noqa: F401
from tests.packages.site import open_site


@pytest.fixture(scope="module")
def site(make_proxy):
    with open_site(make_proxy("tools: {}", start=False)) as opened:
        yield opened
