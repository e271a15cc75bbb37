import pytest

from tests.mcp_proxy.shop import Shop


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)
