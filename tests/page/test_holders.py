"""Who holds the GPUs, on the page."""

import os

import psutil
import pytest
from playwright.sync_api import expect

from support.h100 import H100, RESET
from trainmon.sources.host.namespace import sees_host_pids


@pytest.mark.skipif(not sees_host_pids(), reason="in a container, the driver's PIDs are not trusted")
def test_holders_hours_and_a_failed_card_are_shown(serve, visit, tmp_path):
    card, user = H100(tmp_path / "gpus", 2), psutil.Process().username()
    card.set(0, processes=[(os.getpid(), 2**33)], utilization=90, used_mib=8200)
    card.set(1, GET_GPU_RECOVERY_ACTION=RESET)
    page = visit(serve(env=card.env).url)
    expect(page.locator(".holder")).to_contain_text(f"{user} · PID {os.getpid()} · 8.0 GiB")
    expect(page.locator("table.hours tr").nth(1)).to_contain_text(user)
    expect(page.get_by_text("GPU 1 has failed, and needs a reset")).to_be_visible()
    expect(page.locator(".tiles .card").nth(1)).to_contain_text("60 °C")
