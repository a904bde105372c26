import gzip
import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from trainmon.cli.diagnose import diagnose
from trainmon.detect.console.advice import failure_finding
from trainmon.detect.console.causes import DECLARATIONS, restart_can_cure
from trainmon.model.diagnosis import CAUSES, Diagnosis

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests" / "data" / "console-logs"


def advice(cause, evidence="", **settings):
    return [each.en for each in failure_finding(Diagnosis(cause, None, evidence), None, settings, 0).advice]


@pytest.mark.parametrize("cause", CAUSES)
def test_every_cause_is_worded_in_both_languages(cause):
    finding = failure_finding(Diagnosis(cause), 3, {}, 0)
    assert finding.advice
    for text in (finding.message, *finding.advice):
        assert text.en.isascii()
        assert re.search("[一-龥]", text.zh)


def test_the_message_gives_rank_step_and_history():
    message = failure_finding(Diagnosis("cuda_oom", 0), 1200, {}, 2).message.en
    assert message == "GPU memory ran out (rank 0, step 1,200). This run failed the same way 2 times before."


def test_advice_uses_the_runs_own_settings():
    assert advice("cuda_oom", per_device_train_batch_size=32, batch_size=256, gradient_accumulation_steps=2)[
        0
    ] == ("per_device_train_batch_size is 32: try 16, with gradient_accumulation_steps raised from 2 to 4.")
    assert "already 1" in advice("cuda_oom", batch_size=1)[0]
    assert advice("shared_memory", **{"data.num_workers": "8"})[0] == "data.num_workers is 8: try 4."
    assert "lr is 2e-05: try 1e-05." in advice("nan_loss", lr=2e-5)


@pytest.mark.parametrize("value", ["auto", None, True, -1, 0, float("nan")])
def test_a_setting_that_is_no_count_is_left_out(value):
    assert advice("cuda_oom", batch_size=value) == advice("cuda_oom")


@pytest.mark.parametrize(
    ("evidence", "fragmented"),
    [
        ("Tried to allocate 2.74 GiB. and 4.17 GiB is reserved by PyTorch but unallocated", True),
        ("Tried to allocate 9.00 GiB. and 4.17 GiB is reserved by PyTorch but unallocated", False),
        ("Tried to allocate 20.00 MiB. and 41.7 MiB is reserved by PyTorch but unallocated", False),
        ("Tried to allocate 1.00 GiB (GPU 0; 17.00 GiB already allocated; 22.00 GiB reserved in total", True),
    ],
)
def test_fragmentation_is_named_only_when_shown(evidence, fragmented):
    assert ("expandable_segments" in advice("cuda_oom", evidence)[0]) == fragmented


def test_the_docs_list_the_declared_causes():
    page = (ROOT / "docs" / "failures.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)` \| (.+?) \| .+ \| (yes|no) \|$", page, re.MULTILINE)
    assert rows == [
        (cause, DECLARATIONS[cause].summary.en, "yes" if restart_can_cure(cause) else "no")
        for cause in CAUSES
    ]


def test_diagnose_reads_standard_input_and_prints_json():
    result = CliRunner().invoke(diagnose, ["-", "--json"], input=(SAMPLES / "07.log").read_bytes())
    report = json.loads(result.output)
    assert (result.exit_code, report["cause"], report["rank"]) == (0, "cuda_oom", 6)
    assert "fragmentation" in report["advice"][0]


def test_diagnose_speaks_chinese():
    result = CliRunner().invoke(diagnose, [str(SAMPLES / "07.log")], env={"TRAINMON_LANGUAGE": "zh"})
    assert result.output.startswith("cuda_oom: 显存不足（rank 6，fit.py:212）。")
    assert "  1. " in result.output


def test_a_healthy_log_gets_no_advice():
    report = json.loads(CliRunner().invoke(diagnose, [str(SAMPLES / "09.log"), "--json"]).output)
    assert (report["cause"], report["rank"], report["evidence"], report["advice"]) == ("none", None, "", [])


@pytest.mark.parametrize(
    ("data", "word"), [(gzip.compress(b"Killed", mtime=0), "zcat"), ("Killed".encode("utf-16"), "iconv")]
)
def test_what_is_not_text_is_not_called_healthy(data, word):
    result = CliRunner().invoke(diagnose, ["-"], input=data)
    assert result.exit_code == 1
    assert word in result.output
