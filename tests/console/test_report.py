import json
import subprocess
import sys

import msgspec
import pytest
from click.testing import CliRunner

from trainmon.cli.diagnose import diagnose
from trainmon.model.diagnosis import MAX_TRACEBACK_LENGTH, Diagnosis
from trainmon.model.errors import PushError
from trainmon.sources.push import parse_push

HEADING = "Traceback (most recent call last):\n"


def frame(path, number=7, function="call"):
    return f'  File "{path}", line {number}, in {function}\n    work()\n'


OUTER = HEADING + frame("/srv/train.py", 41, "main") + frame("/env/lib/python3.11/site-packages/torch/a.py")
INNER = frame("/srv/data.py", 9, "load") + frame("/usr/lib/python3.11/json/decoder.py") + "KeyError: 'text'\n"


def report(log):
    return json.loads(CliRunner().invoke(diagnose, ["-", "--json"], input=log).output)


@pytest.mark.parametrize(
    "path",
    ["/usr/lib/python3/dist-packages/a.py", "<frozen runpy>", "/env/bin/torchrun", r"C:\Python311\Lib\os.py"],
)
def test_the_place_is_the_last_frame_in_the_users_code(path):
    log = f"{OUTER}{frame(path)}KeyError: 'text'\n"
    found = report(f"starting\n{log}")
    assert (found["where"], found["traceback"]) == ("train.py:41 in main", log.rstrip())
    assert found["message"] == "The program raised an error (train.py:41 in main)."


@pytest.mark.parametrize(
    "log",
    [
        f"{OUTER}KeyError: Caught KeyError in DataLoader worker process 0.\nOriginal {HEADING}{INNER}",
        f"{OUTER}ray.exceptions.RayTaskError(KeyError): ray::Worker.step() (pid=7, ip=10.0.0.5)\n{INNER}",
        f"{OUTER}torch.multiprocessing.spawn.ProcessRaisedException: \n\n"
        f"-- Process 1 terminated with the following error:\n{HEADING}{INNER}",
        f"{HEADING}{INNER}\nThe above exception was the direct cause of the following exception:\n\n"
        f"{OUTER}RuntimeError: the step failed\n",
    ],
)
def test_a_nested_error_gives_the_inner_one(log):
    found = report(log)
    assert (found["evidence"], found["where"]) == ("KeyError: 'text'", "data.py:9 in load")
    assert "train.py" in found["traceback"] and "data.py" in found["traceback"]


def test_interleaved_ranks_are_kept_apart():
    first = (HEADING + INNER).splitlines()
    second = (HEADING + INNER.replace("data.py", "other.py")).splitlines()
    found = report("".join(f"[rank0]: {a}\n[rank1]: {b}\n" for a, b in zip(first, second, strict=True)))
    assert (found["where"], found["traceback"].splitlines()) == ("data.py:9 in load", first)


def test_a_launchers_traceback_is_not_the_jobs():
    found = report(f"Segmentation fault\n{OUTER}torch.distributed.elastic.errors.ChildFailedError:\n")
    assert (found["where"], found["traceback"]) == ("", "")


def test_a_long_traceback_keeps_its_end_and_is_masked():
    text = report(f"{OUTER}{frame('/srv/deep.py') * 400}ValueError: token=s3cr3tV4lue was refused\n")[
        "traceback"
    ]
    assert len(text) == MAX_TRACEBACK_LENGTH
    assert text.endswith("ValueError: token=*** was refused")


def test_a_real_traceback(tmp_path):
    script = tmp_path / "job.py"
    script.write_text("import json\ndef read():\n    json.loads('{')\nread()\n")
    assert (
        report(subprocess.run([sys.executable, script], capture_output=True).stderr)["where"]
        == "job.py:3 in read"
    )


def test_an_old_record_decodes():
    old = b'{"cause": "cuda_oom", "rank": 1, "evidence": "x"}'
    assert msgspec.json.decode(old, type=Diagnosis) == Diagnosis("cuda_oom", 1, "x")


@pytest.mark.parametrize("field", ["where", "traceback", "known_error"])
def test_a_pushed_diagnosis_is_bounded(field):
    end = {"outcome": "failed", "diagnosis": {field: "x" * (MAX_TRACEBACK_LENGTH + 1)}}
    with pytest.raises(PushError, match=f"`{field}` is too long"):
        parse_push(json.dumps({"run": "a", "client": "c", "started": 1, "sent": 2, "end": end}).encode())


@pytest.mark.parametrize(
    "prefix",
    [
        "(EngineCore_0 pid=1284) ERROR 10-14 17:48:53 [core.py:700] ",
        "(VllmWorker rank=5 pid=33503) ERROR 03-06 06:49:30 engine.py:139] ",
    ],
)
def test_vllms_logger_is_seen_through(prefix):
    found = report("".join(prefix + line for line in (HEADING + INNER).splitlines(keepends=True)))
    assert (found["evidence"], found["where"]) == ("KeyError: 'text'", "data.py:9 in load")
