import pytest

from support.gpus import StandInGpus


@pytest.fixture
def gpus(tmp_path):
    return StandInGpus(tmp_path / "gpus", 2)
