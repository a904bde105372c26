"""dcgm-exporter's counters CSV, as people write and save it."""

import random

import pytest

from support.exporter import free_port, trainmon, wait_for
from support.gpus import dcgm_values
from trainmon.model.errors import SourceError
from trainmon.model.gpu_fields import DCGM_FIELDS
from trainmon.settings.dcgm import parse_counters, read_counters

CLEAN = """\
# Heat, with a "stray quote
DCGM_FI_DEV_GPU_TEMP, gauge, 温度 (in C).
DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION, counter, Energy.
DCGM_FI_DRIVER_VERSION, label, Driver
"""
FORMS = {
    "with a BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "with semicolons": CLEAN.replace(", ", ";"),
    "with tabs": CLEAN.replace(", ", "\t"),
    "with CR": CLEAN.replace("\n", "\r"),
    "with no last newline": CLEAN.strip(),
    "padded": CLEAN.replace(", ", " ,\t\xa0").replace("\nD", "\n\n  D"),
    "with empty cells": CLEAN.replace("\n", ",,\n,,,\n"),
    "quoted": "".join(
        '"' + '","'.join(line.replace('"', '""').split(", ")) + '"\n' for line in CLEAN.split("\n")
    ),
    "in other cases": CLEAN.replace("gauge", "Gauge").replace("DCGM_FI_DEV_GPU_TEMP", "dcgm_fi_dev_gpu_temp"),
}


def read(tmp_path, content):
    (path := tmp_path / "counters.csv").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return read_counters(path)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_as_the_clean_one(tmp_path, form):
    counters = read(tmp_path, FORMS[form])
    assert [(each.name, each.type, each.help) for each in counters.metrics] == [
        ("DCGM_FI_DEV_GPU_TEMP", "gauge", "温度 (in C)."),
        ("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", "counter", "Energy."),
    ]
    assert (counters.driver_labels, counters.unserved) == (["DCGM_FI_DRIVER_VERSION"], [])


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (CLEAN.replace(",", "，"), "line 2: .* commas"),
        (CLEAN.replace("counter", "countr"), "line 3: .* gauge, counter or label"),
        (CLEAN.encode("gbk"), "UTF-8"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("", "lists no field"),
        ("#" * 2**21, "over 1 MiB"),
    ],
    ids=range(6),
)
def test_a_bad_file_names_its_fault(tmp_path, content, said):
    with pytest.raises(SourceError, match=said):
        read(tmp_path, content)


def test_damaged_text_is_read_or_refused_and_never_crashes():
    rng, read_count = random.Random(4), 0
    for _ in range(2000):
        text = list(CLEAN)
        for _ in range(rng.randint(1, 4)):
            text[rng.randrange(len(text))] = rng.choice(['"', ",", "\n", "\r", "#", " ", "", "\\", "é"])
        try:
            counters = parse_counters("".join(text), "file")
        except SourceError:
            continue
        read_count += 1
        assert all(metric.name in CLEAN and "\n" not in metric.help for metric in counters.metrics)
    assert read_count > 200


def test_the_file_chooses_fields_types_and_help_and_the_unserved_are_one_warning(serve, gpus, tmp_path):
    (path := tmp_path / "counters.csv").write_text(
        "DCGM_FI_DEV_FB_USED_PERCENT, gauge, Used, of \\ all\n"
        "DCGM_FI_DEV_SM_CLOCK_HERTZ, gauge,\n"
        "DCGM_FI_DEV_PCIE_REPLAY_COUNTER, gauge, Retries\n"
        "DCGM_FI_DEV_PCIE_REPLAY_COUNTER, gauge, Retries\n"
        "DCGM_FI_DEV_CPU_UTIL_TOTAL, gauge, Not a GPU's\n"
        "DCGM_FI_DEV_SERIAL, label, Serial\n"
    )
    exporter = serve(env=gpus.env | {"DCGM_EXPORTER_COLLECTORS": str(path)})

    assert wait_for(lambda: dcgm_values(exporter, 0)) == {
        "FB_USED_PERCENT": pytest.approx(20_000 / (81_920 - 512)),
        "SM_CLOCK": 1980,
        "SM_CLOCK_HERTZ": 1.98e9,
        "PCIE_REPLAY_COUNTER": 2,
    }
    scrape = exporter.scrape()
    assert "# TYPE DCGM_FI_DEV_PCIE_REPLAY_COUNTER gauge\n" in scrape
    assert "# HELP DCGM_FI_DEV_FB_USED_PERCENT Used, of \\\\ all\n" in scrape
    assert "DRIVER_VERSION" not in scrape
    assert exporter.value("trainmon_gpu_throttled", gpu="0", reason="hw_thermal") == 0
    (warning,) = (line for line in exporter.output.splitlines() if "not served" in line)
    assert warning.endswith("DCGM_FI_DEV_CPU_UTIL_TOTAL, DCGM_FI_DEV_SERIAL")


def test_every_declared_field_can_be_served(serve, gpus, tmp_path):
    older = {"RETIRED_SBE": 1, "RETIRED_DBE": 2, "RETIRED_PENDING": 3}
    for number, kind in enumerate(["CRC_FLIT", "CRC_DATA", "REPLAY", "RECOVERY"], 4):
        older[f"NVLINK_{kind}_ERROR_COUNT_TOTAL"] = number
    gpus.set(0, fan=55, slowdown_temperature=94, shutdown_temperature=99, **older)
    names = [field.classic.metric.name for field in DCGM_FIELDS]
    (path := tmp_path / "counters.csv").write_text("".join(f"{name}, gauge, x\n" for name in names))
    exporter = serve("-f", path, env=gpus.env)

    wait_for(lambda: len(dcgm_values(exporter, 0)) == len(names))
    expected = {"SLOWDOWN_TEMP": 94, "SHUTDOWN_TEMP": 99, **older}
    expected |= {
        "PROF_PIPE_FP64_ACTIVE": 0.01,
        "PROF_PIPE_FP32_ACTIVE": 0.0625,
        "PROF_PIPE_FP16_ACTIVE": 0.125,
    }
    assert expected.items() <= dcgm_values(exporter, 0).items()


def test_a_missing_file_stops_the_start(tmp_path):
    done = trainmon("serve", "-f", tmp_path / "none.csv", "--listen", f"127.0.0.1:{free_port()}")
    assert (done.returncode, "cannot read the counters file" in done.stderr) == (1, True)
