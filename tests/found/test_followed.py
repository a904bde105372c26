"""Which files of a job that already runs are read."""

import socket
import subprocess
import sys
import time

import psutil

from support.events import EventFile
from trainmon.jobs.found import Followed, Reading, ref_of
from trainmon.model.logs import FoundJob
from trainmon.model.tags import TagRules
from trainmon.sources.host.jobs import OutputWriters


def test_an_earlier_training_is_left_alone_though_its_name_begins_with_the_latest(tmp_path):
    command = [sys.executable, "-c", "import sys; sys.stdin.read()"]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE) as job:
        files = {}
        for name, began in (("lr0.15", time.time()), ("lr0.1", time.time() + 60)):
            path = EventFile(tmp_path / name, began, job.pid).log(1, began, {"loss": 1.0}).path
            files[name] = path.rename(path.with_name(path.name.replace("host", socket.gethostname())))
        reading = Reading(lambda file: False, TagRules(), OutputWriters(), {})
        followed = Followed(FoundJob(ref_of(psutil.Process(job.pid)), "sweep", {}), reading)
        followed.look(1)
    assert (followed.job.training, followed.job.files) == (1, (str(files["lr0.1"]),))
