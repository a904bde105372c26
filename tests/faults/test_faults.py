"""Trouble on the monitor's own side. tests/history has the disks, and tests/cluster the kills."""

import asyncio
import shutil
import signal
import socket
import time

import pytest
from aiohttp import web

import trainmon
from support.cluster import Job
from support.events import EventFile
from support.exporter import wait_for
from support.pushes import Pusher, api
from support.scripts import running_first
from trainmon.model.address import Address
from trainmon.model.push_protocol import Entry
from trainmon.web import server

HUNG_MOUNT = """
    import os, pathlib, time  # pathlib of Python 3.10 must bind the real one
    real_stat = os.stat
    def stat(path, **options):
        while "/mount/" in str(path) and os.access(os.environ["HUNG"], os.F_OK):
            time.sleep(0.05)
        return real_stat(path, **options)
    os.stat = stat
"""


def live_files(exporter, directory):
    events = EventFile(directory, time.time()).text("args", '{"max_steps": 99}', time.time())
    for step in range(1, 4):
        events.log(step, time.time(), {"train/loss": 1})
    exporter.wait_value(3, "training_step", run=directory.name)
    return events


def test_a_directory_that_hangs_holds_up_nothing_and_stalls_no_run(serve, tmp_path):
    hung, mount = tmp_path / "hung", tmp_path / "mount"
    exporter = serve(
        "--logdir",
        mount,
        "--logdir",
        tmp_path / "local",
        "--stall-after",
        2,
        env=running_first(tmp_path, HUNG_MOUNT) | {"HUNG": str(hung)},
    )
    events = live_files(exporter, mount / "far")
    hung.touch()
    wait_for(lambda: exporter.value("trainmon_source_age_seconds", path=str(mount)) > 6)
    live_files(exporter, tmp_path / "local/near")
    assert exporter.value("trainmon_source_up", path=str(mount)) == 0
    assert "does not answer" in str(api(exporter, "overview")["problems"])
    events.log(4, time.time(), {"train/loss": 1})
    hung.unlink()
    exporter.wait_value(4, "training_step", run="far")
    assert exporter.value("training_findings_total", run="far", kind="stall") == 0
    hung.touch()
    wait_for(lambda: exporter.value("trainmon_source_age_seconds", path=str(mount)) > 0.5)
    assert exporter.stop() == 0


def test_a_directory_that_vanishes_is_a_source_down_and_no_stall(serve, tmp_path):
    exporter = serve("--logdir", tmp_path / "mount")
    live_files(exporter, tmp_path / "mount/far")
    shutil.move(tmp_path / "mount", tmp_path / "away")
    exporter.wait_value(0, "trainmon_source_up", source="logdir")
    assert (
        exporter.samples("training_last_finding_timestamp_seconds") == exporter.samples("training_step") == []
    )
    shutil.move(tmp_path / "away", tmp_path / "mount")
    exporter.wait_value(3, "training_step")


def test_an_exporter_that_was_asleep_raises_no_stall(serve):
    exporter = serve("--stall-after", 2)
    pusher = Pusher(exporter)
    pusher.train([1, 2, 3])
    exporter.process.send_signal(signal.SIGSTOP)
    time.sleep(3)
    exporter.process.send_signal(signal.SIGCONT)
    wait_for(lambda: exporter.value("trainmon_source_up", source="history"))
    assert exporter.value("training_findings_total", kind="stall") == 0
    exporter.wait_value(1, "training_findings_total", kind="stall")  # a true silence still counts


@pytest.mark.parametrize("jump", [-86_400, -300, 300, 86_400])
def test_a_clock_jump_is_no_stall(jump):
    job = Job()
    job.train(50)
    logged_before = Entry(51, job.now, {"loss": 1.5})
    job.now, job.jumped = job.now + jump, jump
    job.step += 1
    job.push([logged_before])
    job.train(300)
    assert (job.state, job.findings) == ("running", [])
    job.wait(130)
    assert job.state == "stalled"


def test_a_jump_of_the_trainers_clock_leaves_its_speed_right(exporter, monkeypatch):
    real_time = time.time
    with trainmon.init("r") as run:
        run.log(step=1)
        monkeypatch.setattr(time, "time", lambda: real_time() + 86_400)
        run.log(step=2)
        exporter.wait_value(2, "training_step")
        assert exporter.value("training_steps_per_second") > 1 / 60


def test_clients_that_are_slow_or_gone_hold_up_nobody_and_change_nothing(serve):
    exporter = serve()
    half_pushes = [
        b"",
        b"POST /api/pu",
        b"POST /api/push HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{",
    ]
    half_pushes.append(
        b"PUT /metrics/job/j HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\ncut_off 12\n"
    )
    clients = [socket.create_connection(("127.0.0.1", exporter.port)) for _ in range(100)]
    for number, client in enumerate(clients):
        client.sendall(half_pushes[number % len(half_pushes)])
    Pusher(exporter).train([1])
    for client in clients:
        client.close()
    Pusher(exporter, "next").train([1])
    assert (len(exporter.samples("training_step")), exporter.value("cut_off")) == (2, None)


def test_a_half_open_connection_is_closed_in_time(monkeypatch):
    monkeypatch.setattr(server, "IDLE_TIMEOUT", 0.1)

    async def what_it_hears():
        async with server.serving(web.Application(), Address("127.0.0.1", 0)) as address:
            reader, writer = await asyncio.open_connection(*address)
            writer.write(b"GET /met")
            return await asyncio.wait_for(reader.read(), 30)

    assert asyncio.run(what_it_hears()) == b""
