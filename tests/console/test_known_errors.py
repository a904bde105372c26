import json
import re
import textwrap
from pathlib import Path

import pytest

from trainmon.detect.console.advice import failure_finding
from trainmon.detect.console.diagnoser import Diagnoser
from trainmon.detect.console.known import lookup
from trainmon.detect.console.known.lookup import KNOWN_ERRORS
from trainmon.detect.console.patterns import phrases
from trainmon.detect.outcome import Evidence
from trainmon.model.diagnosis import MAX_KNOWN_ERROR_LENGTH, Diagnosis
from trainmon.wrapper.attempts import is_curable
from trainmon.wrapper.senders import end_of

FAILING = Path(__file__).parents[1] / "data" / "failing"
EXPECTED = json.loads((FAILING / "expected-logs.json").read_text())
HEAD = 'Traceback (most recent call last):\n  File "/srv/train.py", line 41, in main\n    run()\n'
CASES = {}
for case in Path(__file__).with_name("known_errors.txt").read_text(encoding="utf-8").split("\n=== ")[1:]:
    heading, _, text = case.partition("\n")
    CASES[heading.split()[0]] = text if heading.endswith(" bare") else HEAD + text
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
CAPACITY = f"{OOM}. GPU 0 has a total capacity of 80.00 GiB of which 1.00 GiB is free."


def diagnose(log):
    diagnoser = Diagnoser()
    diagnoser.feed(log.encode())
    return diagnoser.result()


def advice(diagnosis):
    return [each.en for each in failure_finding(diagnosis, None, {}, 0).advice]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_reported_log_gets_its_fix(name):
    expected, found = EXPECTED[name], diagnose((FAILING / name).read_text(encoding="utf-8"))
    assert (found.cause, found.rank) == (expected["cause"], expected["rank"])
    texts = {
        "first_advice_matches": advice(found)[0],
        "advice_matches": " ".join(advice(found)),
        "advice_or_evidence_matches": " ".join([*advice(found), found.evidence]),
    }
    for key in texts.keys() & expected.keys():
        assert re.search(expected[key], texts[key], re.IGNORECASE)
    assert expected.get("evidence_lacks", "\n") not in found.evidence


@pytest.mark.parametrize("key", KNOWN_ERRORS)
def test_a_known_error_gets_its_fix_alone(key):
    known, log = KNOWN_ERRORS[key], CASES[key]
    for dressed in (log, textwrap.indent(log, "\x1b[36m(Worker pid=31)\x1b[0m ")):
        found = diagnose(dressed)
        assert (found.known_error, advice(found)) == (key, [known.en])
    assert known.en.isascii() and re.search("[一-龥]", known.zh) and len(key) <= MAX_KNOWN_ERROR_LENGTH
    for regex, _ in (*phrases(known.signature), *phrases(known.near)):
        assert not re.search(r"(?<!\\)[A-Z]", regex)
        assert not re.search(regex, "")


def test_no_key_is_used_twice():
    assert [known.key for table in lookup._TABLES for known in table.ERRORS] == list(CASES)


def test_an_error_that_was_survived_lends_no_fix_to_the_next():
    steps = "".join(f"step {n} loss 0.{n}\n" for n in range(1, 9))
    found = diagnose(f"{CASES['missing_module']}\n{steps}{HEAD}KeyError: 'x'\n")
    assert (found.evidence, found.known_error) == ("KeyError: 'x'", "")


def test_the_evidence_is_the_line_with_the_signature():
    assert "NCCL_ALGO was set" in diagnose(CASES["nccl_algorithm"]).evidence


def test_a_key_from_another_version_gets_the_causes_advice():
    assert advice(Diagnosis("disk_full", known_error="newer")) == advice(Diagnosis("disk_full"))


@pytest.mark.parametrize(
    ("key", "restarted"),
    [("no_launcher", False), ("nccl_algorithm", False), ("port_in_use", True), ("hub_rate_limit", True)],
)
def test_the_known_error_decides_on_a_restart(key, restarted):
    seen = Evidence(exit_status=1, error=diagnose(CASES[key]))
    assert is_curable(end_of(seen), seen, b"") == restarted


@pytest.mark.parametrize(
    ("message", "crowded"),
    [
        (f"{CAPACITY} Process 7 has 50.00 GiB memory in use. Including non-PyTorch memory, this process has 29.00 GiB", True),
        (f"{CAPACITY} Process 7 has 400.00 MiB memory in use. Including non-PyTorch memory, this process has 78.60 GiB", False),
        (f"{CAPACITY} Process 7 has 79.00 GiB memory in use. Of that, 60.00 GiB is allocated by PyTorch", False),
        (f"{CAPACITY} Process 7 has 9.00 GiB memory in use. Of that, 8.00 GiB is allocated by PyTorch", True),
        (f"{OOM} (GPU 0; 24.00 GiB total capacity; 3.00 GiB already allocated; 0 bytes free; 3.10 GiB reserved in total", True),
        (f"{OOM} (GPU 0; 24.00 GiB total capacity; 21.0 GiB already allocated; 0 bytes free; 22.0 GiB reserved in total", False),
        (CAPACITY, False),
    ],
)  # fmt: skip
def test_another_process_leads_only_when_the_figures_show_it(message, crowded):
    assert advice(diagnose(message))[0].startswith("Another process") == crowded


def test_a_library_is_not_blamed_for_an_error_in_the_users_callback():
    log = (
        f'{HEAD}  File "/env/lib/python3.10/site-packages/accelerate/optimizer.py", line 128, in train\n'
        '  File "/srv/hook.py", line 3, in on\nAttributeError: no train\n'
    )
    assert advice(diagnose(log))[0].startswith("Start at hook.py:3 in on")


@pytest.mark.parametrize(
    "log",
    [
        f"{HEAD}KeyError: 'x'\nlib.py:3: UserWarning: No module named 'apex'\n",
        f"{HEAD}subprocess.CalledProcessError: Command '['train', 'trust_remote_code=True']' returned non-zero exit status 1.",
        f'{HEAD}  File "/envs/vllm/lib/python3.11/site-packages/torch/a.py", line 1, in f\n{OOM}',
    ],
)
def test_words_that_are_only_nearby_name_no_known_error(log):
    found = diagnose(log)
    assert found.cause != "none" and not found.known_error
