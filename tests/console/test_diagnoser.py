import json
import random
import re
import textwrap
import tracemalloc
from pathlib import Path

import pytest

from trainmon.detect.console.causes import DECLARATIONS
from trainmon.detect.console.diagnoser import Diagnoser
from trainmon.detect.console.patterns import PATTERNS
from trainmon.model.diagnosis import CAUSES

SAMPLES = Path(__file__).parents[1] / "data" / "console-logs"
LOGS = {
    name: ((SAMPLES / name).read_bytes(), label["cause"], label["rank"])
    for name, label in json.loads((SAMPLES / "expected.json").read_text()).items()
}
for case in Path(__file__).with_name("cases.txt").read_text(encoding="utf-8").split("\n=== ")[1:]:
    heading, _, text = case.partition("\n")
    cause, rank, _ = heading.split(" ", 2)
    LOGS[heading] = (text.encode(), cause, None if rank == "-" else int(rank))
every_log = pytest.mark.parametrize("name", LOGS)
PREFIXES = [
    b"2025-03-01T10:00:00.123456789Z ",
    b"2025-03-01T10:00:00.1Z stderr F ",
    b"[2025-03-01 10:00:00,120] ",
    b"[pod/trainer-0/main] ",
    b"(EngineCore_0 pid=1284) INFO 10-14 17:48:53 [core.py:700] ",
    b"worker-1: ",
    b"10.0.0.12: ",
    b"trainer-1  | ",
    b"\x1b[36m(TrainWorker pid=311, ip=10.0.0.4)\x1b[0m ",
]
OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.74 GiB. GPU 6 has a total capacity of 39.39 GiB."
    " Of the allocated memory 33.02 GiB is allocated by PyTorch, and 4.17 GiB is reserved by PyTorch but unallocated."
)


def read(*pieces):
    diagnoser = Diagnoser()
    for piece in pieces:
        diagnoser.feed(piece)
    return diagnoser


def verdict(data):
    diagnosis = read(data).result()
    return diagnosis.cause, diagnosis.rank


@every_log
def test_cause_and_rank(name):
    data, cause, rank = LOGS[name]
    assert verdict(data) == (cause, rank)
    assert bool(read(data).result().evidence) == (cause != "none")


@every_log
def test_pieces_and_early_verdicts_change_nothing(name):
    data, chance = LOGS[name][0], random.Random(name)
    for most in (7, 300):
        diagnoser, start = Diagnoser(), 0
        while start < len(data):
            end = start + chance.randint(1, most)
            diagnoser.feed(data[start:end])
            if chance.random() < 0.2:
                diagnoser.result()
            start = end
        assert diagnoser.result() == read(data).result()


@every_log
def test_prefixes_colours_and_line_ends_change_nothing(name):
    (data, cause, rank), chance = LOGS[name], random.Random(name)
    for _ in range(6):
        prefix = b"".join(chance.sample(PREFIXES, chance.randint(0, 3)))
        colour, end = (
            chance.choice([b"%b", b"\x1b[1;31m%b\x1b[0m"]),
            chance.choice([b"\n", b"\r\n", b"\r\r\n"]),
        )
        dressed = b"".join(prefix + colour % line + end for line in data.split(b"\n"))
        assert verdict(chance.choice([b"", b"\xef\xbb\xbf"]) + dressed) == (cause, rank), prefix


@every_log
@pytest.mark.parametrize("width", [80, 120])
def test_wrapping_keeps_the_cause(name, width):
    data, cause, _ = LOGS[name]
    lines = re.split("[\r\n]", data.decode())
    # A progress bar fits itself to the terminal.
    lines = [" ".join(line.split())[:width] if line.endswith("it/s]") else line for line in lines]
    cut = [line[start : start + width] for line in lines for start in range(0, len(line), width)]
    at_words = [part for line in lines for part in textwrap.wrap(line, width)]
    assert [verdict("\n".join(each).encode())[0] for each in (cut, at_words)] == [cause, cause]


def test_wrapped_evidence_keeps_the_figures():
    evidence = read(textwrap.fill(OOM, 60).encode()).result().evidence
    assert evidence == OOM


def test_every_cause_is_declared_and_has_a_case():
    assert set(DECLARATIONS) == set(CAUSES) == {cause for _, cause, _ in LOGS.values()}


def test_every_phrase_compiles_and_can_be_looked_for_quickly():
    for pattern in PATTERNS:
        assert not re.search(pattern.regex, ""), pattern
        assert pattern.regex == pattern.regex.lower(), pattern
        assert pattern.weight == "exception" or len(pattern.literal) >= 3, pattern


@pytest.mark.parametrize(
    "secret",
    [
        "https://ann:{}@git.example/x",
        "token={}",
        "--api-key {}",
        "Authorization: Bearer {}",
        "'password': '{}'",
        "wandb login {}",
        "密码：{}",
        "Cookie: id={}",
    ],
)
@pytest.mark.parametrize("padding", [0, 560])
def test_evidence_is_masked(secret, padding):
    line = f"ValueError: {'x' * padding} {secret.format('s3cr3tV4lue9876543210')} was refused"
    evidence = read(line.encode()).result().evidence
    assert evidence.startswith("ValueError")
    assert "s3c" not in evidence


def test_settings_that_the_log_prints():
    log = (
        b"  Instantaneous batch size per device = 32\n  Gradient Accumulation steps = 4\n"
        b"  micro_batch_size ........ 2\npython t.py --num-workers 8 --eval_batch_size 64\n"
    )
    assert read(log).settings == {
        "per_device_train_batch_size": 32,
        "gradient_accumulation_steps": 4,
        "micro_batch_size": 2,
        "num_workers": 8,
    }


def test_an_endless_line_takes_flat_memory_and_its_end_is_read():
    diagnoser, block = Diagnoser(), b"." * 2**20
    tracemalloc.start()
    for _ in range(100):
        diagnoser.feed(block)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    diagnoser.feed(OOM.encode())
    assert peak < 2**20
    assert diagnoser.result().cause == "cuda_oom"
    assert "4.17 GiB" in diagnoser.result().evidence


def test_random_bytes_are_no_failure():
    assert verdict(random.Random(0).randbytes(200_000)) == ("none", None)
