"""The table of outcomes, row by row, and as the docs show it."""

import signal
from pathlib import Path

import pytest

from trainmon.detect.outcome import TABLE, Evidence, cause_of, outcome
from trainmon.jobs.command import settings_of
from trainmon.model.diagnosis import Diagnosis
from trainmon.monitor.routing.launches import have_other_settings

OOM = Diagnosis("cuda_oom")
SHORT, WHOLE = {"step": 25, "total": 60}, {"step": 60, "total": 60}
# Each holds for its own row and for none above, and would have another verdict by the rows below.
CASES = [
    (Evidence(stopped_by="SIGTERM", said="failed"), "stopped"),
    (Evidence(said="failed", exit_status=0), "failed"),
    (Evidence(exit_status=-signal.SIGKILL, said="finished", **WHOLE), "failed"),
    (Evidence(exit_status=0, received=signal.SIGTERM), "ended"),
    (Evidence(exit_status=0, error=OOM, **SHORT), "finished"),
    (Evidence(said="finished", error=OOM), "finished"),
    (Evidence(error=OOM, end="said", quiet="gone", **WHOLE), "failed"),
    (Evidence(said="ended", quiet="gone", **WHOLE), "ended"),
    (Evidence(supervised=True, quiet="gone", **WHOLE), "failed"),
    (Evidence(supervised=True, quiet="overdue", **WHOLE), "stalled"),
    (Evidence(end="said", **SHORT), "finished"),
    (Evidence(quiet="gone", **WHOLE), "finished"),
    (Evidence(quiet="left", **SHORT), "ended"),
    (Evidence(quiet="overdue", **SHORT), "stalled"),
    (Evidence(quiet="overdue", stride=50, **SHORT), "ended"),
]


@pytest.mark.parametrize(("row", "case"), [*zip(TABLE, CASES, strict=True)], ids=[row.words for row in TABLE])
def test_each_row_decides_its_case(row, case):
    seen, verdict = case
    assert (next(each for each in TABLE if each.holds(seen)), outcome(seen)) == (row, verdict)


@pytest.mark.parametrize(
    ("output", "verdict"),
    [(SHORT, "ended"), ({"error": OOM}, "failed"), (WHOLE | {"error": OOM}, "finished"), ({}, "finished")],
)
def test_a_0_that_may_be_another_programs_counts_unless_the_output_speaks_against_it(output, verdict):
    assert outcome(Evidence(exit_status=0, indirect=True, quiet="gone", **output)) == verdict


@pytest.mark.parametrize(
    ("earlier", "later", "differ"),
    [
        ("a.py", "b.py", True),
        ("t.py a.json", "t.py b.json", True),
        ("t.py --lr 1", "t.py", True),
        ("t.py", "t.py --no-amp", True),
        ("t.py -b 8", "t.py -b 64", True),
        ("t.py --time_steps 10", "t.py --time_steps 99", True),
        ("t.py --lr 1 -b 8", "t.py --resume last.pt -b 8 --lr 1", False),
        ("t.py --master_port 1 output_dir=a", "t.py --master_port 2 output_dir=b", False),
    ],
)
def test_two_commands_are_compared_but_for_what_belongs_to_one_launch(earlier, later, differ):
    assert have_other_settings(settings_of(earlier.split()), settings_of(later.split())) == differ


@pytest.mark.parametrize("seen", [Evidence(), Evidence(**WHOLE), Evidence(end="said", supervised=True)])
def test_a_job_that_may_be_going_on_has_no_outcome(seen):
    assert outcome(seen) is None


@pytest.mark.parametrize(
    ("seen", "cause", "evidence"),
    [
        (Evidence(exit_status=-9), "host_oom", "ended by SIGKILL"),
        (Evidence(exit_status=137), "host_oom", "ended by SIGKILL"),
        (Evidence(exit_status=-11), "none", "ended by SIGSEGV"),
        (Evidence(exit_status=1, received=signal.SIGTERM), "preempted", "ended by SIGTERM"),
        (Evidence(exit_status=3), "none", "exit status 3"),
        (Evidence(exit_status=-9, error=OOM), "cuda_oom", ""),
    ],
)
def test_the_output_names_the_cause_or_else_the_exit_status_does(seen, cause, evidence):
    assert (cause_of(seen).cause, cause_of(seen).evidence) == (cause, evidence)


def test_the_docs_show_the_table():
    rows = "".join(f"| {row.words} | `{row.verdict}` |\n" for row in TABLE)
    assert (
        rows.replace("`stopped`", "`ended`, as stopped")
        in (Path(__file__).parents[2] / "docs/lifecycle.md").read_text()
    )
