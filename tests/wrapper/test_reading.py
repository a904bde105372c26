"""The analysis reads behind the job, and may skip ahead."""

import logging
import os
import resource
import subprocess
import sys
import time

import pytest

from support.exporter import TRAINMON, wait_for
from trainmon.wrapper.console import Console
from trainmon.wrapper.forwarder import RING_BYTES
from trainmon.wrapper.output import Channel
from trainmon.wrapper.reader import END_BYTES, OutputFile, Reader

OOM = b'Traceback (most recent call last):\n  File "t.py", line 1\nRuntimeError: CUDA out of memory.\n'


@pytest.fixture
def read(tmp_path):
    """Gives the console that has read files with these contents."""

    def run(*contents):
        console = Console()
        reader = Reader(console)
        reader.close()  # Only `catch_up` is to read.
        for index, content in enumerate(contents):
            (path := tmp_path / str(index)).write_bytes(content)
            reader.add(OutputFile(path), 0)
        reader.catch_up()
        return console

    return run


def steps(count):
    return b"".join(b"step %d loss 2.0\n" % step for step in range(count))


def test_a_skip_lands_on_a_line_and_keeps_the_end(read):
    log = steps(200_000) + OOM
    console = read(log)
    assert (
        console.size <= END_BYTES
        and log.endswith(console.recent())
        and console.recent().startswith(b"\nstep")
    )
    assert console.error().cause == "cuda_oom"


def test_a_backlog_of_progress_is_read_before_the_error_that_followed_it(read):
    assert read(steps(30_000), OOM).recent().endswith(b"step 29999 loss 2.0\n" + OOM)


def test_our_own_warning_in_the_jobs_file_is_not_its_output(tmp_path):
    handler, console = logging.FileHandler(tmp_path / "log"), Console()
    logging.getLogger().addHandler(handler)
    reader = Reader(console)
    logging.getLogger("trainmon").warning("r has stopped making progress:\nstacks")
    logging.getLogger().removeHandler(handler)
    handler.close()
    reader.add(OutputFile(tmp_path / "log"), 0)
    reader.catch_up()
    reader.close()
    assert ((tmp_path / "log").stat().st_size > 0, console.last_output) == (True, None)


def test_a_channel_is_blocked_while_its_reader_does_not_read():
    source, outlet = os.pipe()
    channel = Channel(outlet)
    with subprocess.Popen(["head", "-c", str(2 * RING_BYTES), "/dev/zero"], stdout=channel.inlet):
        os.close(outlet)
        os.close(channel.inlet)
        wait_for(lambda: channel.blocked)
        with open(source, "rb") as pipe:
            assert len(pipe.read()) == 2 * RING_BYTES
    channel.process.wait(60)
    assert (channel.blocked, channel.ring.read(0, 1), channel.ring.read(2 * RING_BYTES - 1, 1)) == (
        False,
        b"",
        b"\0",
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_shared_file_that_is_full_loses_output_and_not_the_job(tmp_path, caplog):
    with open(tmp_path / "log", "ab") as log:
        channel = Channel(log.fileno())
    resource.prlimit(channel.process.pid, resource.RLIMIT_FSIZE, (100, 100))
    assert subprocess.run(["seq", "100000"], stdout=channel.inlet).returncode == 0
    os.close(channel.inlet)
    channel.drain(time.monotonic() + 60)
    assert "could not be written: File too large" in caplog.text


@pytest.mark.parametrize("mode", ["wb", "ab"], ids=["direct", "forwarded"])
def test_the_error_at_the_end_of_a_flood_is_found(tmp_path, mode):
    (tmp_path / "flood").write_bytes(steps(500_000) + OOM)
    with open(tmp_path / "log", mode) as log:
        subprocess.run(
            [*TRAINMON, "run", "sh", "-c", "cat flood; exit 1"], cwd=tmp_path, stdout=log, stderr=log
        )
    assert b"cuda_oom" in (tmp_path / "log").read_bytes().partition(OOM)[2]


def test_the_masked_end_is_made_again_only_after_more_output():
    console = Console()
    console.feed(b"token=s3cr3tV4lue9876543210\n")
    first = console.masked_end()
    assert console.masked_end() is first and "s3c" not in first
    console.feed(b"done\n")
    assert console.masked_end() == first + "\ndone"
