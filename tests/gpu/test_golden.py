"""Whole scrapes, from the stand-in library through the real pynvml.

To write them anew: UPDATE_GOLDEN=1 make test ARGS=tests/gpu/test_golden.py
"""

import os
import subprocess
from pathlib import Path

import pytest

from support.exporter import wait_for
from support.gpus import DATA_CENTRE, GEFORCE, StandInGpus, parse
from support.programs import need

GOLDEN = Path(__file__).with_name("golden")
CASES = {
    "data-centre": (DATA_CENTRE, "classic", "DCGM_FI_PROF_DRAM_ACTIVE"),
    "data-centre-current": (DATA_CENTRE, "current", "DCGM_FI_PROF_DRAM_UTIL_RATIO"),
    "geforce": (GEFORCE, "classic", "DCGM_FI_DEV_FAN_SPEED"),
    "mig": (DATA_CENTRE, "classic", "DCGM_FI_PROF_DRAM_ACTIVE"),
}


def gpu_lines(scrape):
    return "".join(line + "\n" for line in scrape.splitlines() if "DCGM_" in line or "trainmon_gpu_" in line)


@pytest.mark.parametrize("case", CASES)
def test_the_scrape_is_the_golden_one(serve, tmp_path, case):
    card, names, last_to_come = CASES[case]
    gpus = StandInGpus(tmp_path / "gpus", 1, card=card)
    if case == "mig":
        large = {"id": 2, "profile": "3g.40gb", "total_mib": 40_192, "used_mib": 30_000, "SM_UTIL": 90}
        gpus.partition(0, large, {"id": 9, "profile": "1g.10gb"})
    exporter = serve("--hostname", "node7", "--dcgm-names", names, env=gpus.env)

    parts = 2 if case == "mig" else 1  # Each part's profile may arrive in a poll of its own.
    wait_for(
        lambda: (
            len(exporter.samples(last_to_come)) == parts
            and (case == "mig" or "DCGM_FI_DEV_XID_ERROR" in exporter.scrape())
        )
    )
    scrape = gpu_lines(exporter.scrape())
    if os.environ.get("UPDATE_GOLDEN"):
        (GOLDEN / f"{case}.prom").write_text(scrape, encoding="utf-8")
    assert scrape == (GOLDEN / f"{case}.prom").read_text(encoding="utf-8")


@pytest.mark.parametrize("case", CASES)
def test_prometheus_can_read_it_and_no_series_is_there_twice(case):
    scrape = (GOLDEN / f"{case}.prom").read_text(encoding="utf-8")
    checked = subprocess.run(
        [need("promtool"), "check", "metrics"], input=scrape.encode(), capture_output=True
    )
    assert checked.returncode in (0, 3), checked.stderr  # 3 is advice on style: the names are not ours
    series = [(sample.name, *sample.labels.items()) for sample in parse(scrape)]
    assert len(series) == len(set(series)) > 20
