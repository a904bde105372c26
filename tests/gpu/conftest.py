import pytest

from support.bots import Bots
from support.gpus import StandInGpus
from support.h100 import H100, Jobs
from trainmon.sources.host.namespace import sees_host_pids


@pytest.fixture
def gpus(tmp_path):
    return StandInGpus(tmp_path / "gpus", 2)


@pytest.fixture
def card(tmp_path):
    if not sees_host_pids():
        pytest.skip("in a container, the driver's PIDs are not trusted")
    return H100(tmp_path / "gpus", 2)


@pytest.fixture
def bots():
    with Bots() as started:
        yield started


@pytest.fixture
def jobs(tmp_path, bots, serve):
    """They end before the exporters do, and those before the chats."""
    started = Jobs(tmp_path)
    yield started
    started.close()


@pytest.fixture
def watching(jobs, card, bots, serve):
    """Starts an exporter that reads the card, takes the jobs' pushes, and sends to a stand-in chat."""

    def start(stall_after=120):
        exporter = serve("--stall-after", stall_after, env=card.env | bots.env("wecom"))
        exporter.wait_value(0, "DCGM_FI_DEV_XID_ERRORS", gpu="1")
        jobs.env = {"TRAINMON_URL": exporter.url}
        return exporter

    return start
