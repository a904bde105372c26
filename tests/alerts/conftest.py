import pytest

from support.bots import Bots


@pytest.fixture
def bots():
    with Bots() as bots:
        yield bots
