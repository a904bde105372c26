"""dcgm-exporter's flags, labels, MIG instances and dashboard."""

import re

import click
import pytest

from support.exporter import wait_for
from support.gpus import StandInGpus, dcgm_values, growing
from support.programs import need
from support.stack import TIMEOUT, Up
from trainmon.model.gpu import KINDS
from trainmon.model.gpu_fields import DCGM_FIELDS
from trainmon.model.gpu_layout import Devices
from trainmon.settings.options import Settings, serve_options
from trainmon.up.bundle import BUNDLE

TEMPERATURE, USED = "DCGM_FI_DEV_GPU_TEMP", "DCGM_FI_DEV_FB_USED"
SMALL = {"id": 9, "profile": "1g.10gb"}
LARGE = {"id": 2, "profile": "3g.40gb", "total_mib": 40_192, "used_mib": 30_000}


@click.command()
@serve_options
def settings_from(**options):
    return Settings(**options)


@pytest.mark.parametrize(
    ("flags", "variables", "listen", "interval"),
    [
        ("-a :9500 -c 30000", {}, "0.0.0.0:9500", 30),
        ("", {"DCGM_EXPORTER_LISTEN": "[::1]:9500", "DCGM_EXPORTER_INTERVAL": "500"}, "[::1]:9500", 0.5),
        ("-a :9500 -c 1000", {"TRAINMON_LISTEN": ":9400", "TRAINMON_INTERVAL": "7"}, "0.0.0.0:9500", 1),
        ("--interval 2", {"TRAINMON_LISTEN": ":1", "DCGM_EXPORTER_LISTEN": ":2"}, "0.0.0.0:1", 2),
        ("-k -rbmn", {}, "127.0.0.1:9400", 3),
    ],
)
def test_its_address_and_interval_stand_in_for_ours(monkeypatch, flags, variables, listen, interval):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    settings = settings_from.main(flags.split(), standalone_mode=False)
    assert (str(settings.listen), settings.interval) == (listen, interval)


@pytest.mark.parametrize("text", ["", "x", "g:", "g:3-1", "g:0;1", "g+g", "f+g", "g:1-99999999"])
def test_a_bad_choice_of_devices_is_refused(text):
    with pytest.raises(ValueError, match="is not f, g, i"):
        Devices.parse(text)


def test_its_label_flags(serve, gpus):
    gpus.set(1, name='A "quoted"  card')
    exporter = serve("-n", "-o", "-rbmn", "-k", "-d", "g:1", env=gpus.env)

    (sample,) = wait_for(lambda: exporter.samples(TEMPERATURE))
    assert sample.labels == {
        "gpu": "1",
        "uuid": gpus.uuid(1),
        "pci_bus_id": "00000000:1B:00.0",
        "device": "nvidia1",
        "modelName": 'A-"quoted"-card',
        "DCGM_FI_DRIVER_VERSION": "580.95.05",
    }
    assert [each.labels["gpu"] for each in exporter.samples("trainmon_gpu_up")] == ["1"]


def devices(exporter, name=TEMPERATURE):
    return {(each.labels["gpu"], each.labels.get("GPU_I_ID")) for each in exporter.samples(name)}


@pytest.mark.parametrize(
    ("choice", "expected"),
    [("g", {("0", None), ("1", None)}), ("g:0+i:1", {("0", None), ("1", "9")})],
)
def test_devices_choose_gpus_and_instances(serve, gpus, choice, expected):
    gpus.partition(1, LARGE, SMALL)
    exporter = serve(env=gpus.env | {"DCGM_EXPORTER_DEVICES_STR": choice})
    assert wait_for(lambda: devices(exporter)) == expected


def test_instances_come_and_go_and_jobs_label_them(serve, gpus, tmp_path):
    (jobs := tmp_path / "jobs").mkdir()
    exporter = serve(env=gpus.env | {"DCGM_HPC_JOB_MAPPING_DIR": str(jobs)})
    assert wait_for(lambda: devices(exporter)) == {("0", None), ("1", None)}

    shared = LARGE | {"profile": "1c.3g.40gb"}  # two compute instances of one GPU instance
    gpus.partition(1, shared, shared, SMALL | {"processes": [(5_000_001, 77)]})
    wait_for(lambda: devices(exporter, "DCGM_FI_PROF_SM_ACTIVE") == {("0", None), ("1", "2"), ("1", "9")})
    assert exporter.value(USED, GPU_I_ID="2", GPU_I_PROFILE="3g.40gb", UUID=gpus.uuid(1)) == 30_000
    assert exporter.value("trainmon_gpu_process_memory_bytes", gpu="1") == 77

    (jobs / "0").write_bytes(b'\xef\xbb\xbf101\r\n\r\n a"b \r\n101\r\n')
    (jobs / "1.9").write_text("202")
    (jobs / "notes.txt").write_text("303")

    def labelled():
        return sorted((each.labels.get("hpc_job", ""), each.value) for each in exporter.samples(USED))

    wait_for(lambda: labelled() == [("", 30_000), ("101", 20_000), ("202", 13), ('a"b', 20_000)])

    (jobs / "0").unlink()
    gpus.partition(1, SMALL)
    wait_for(lambda: labelled() == [("", 20_000), ("202", 13)])


def test_nvlink_bandwidth_is_a_rate_over_all_links(serve, gpus):
    gpus.set(0, NVLINK_THROUGHPUT_DATA_TX=growing(3_000_000), NVLINK_THROUGHPUT_DATA_RX=growing(1_000_000))
    exporter = serve("--dcgm-names", "both", env=gpus.env)

    def rates():
        values = dcgm_values(exporter, 0)
        return [values.get(name) for name in ("NVLINK_BANDWIDTH_TOTAL", "NVLINK_THROUGHPUT_BYTES_PER_SECOND")]

    wait_for(lambda: rates() == pytest.approx([4000, 4_000_000 * 1024], rel=0.01))


# Dashboard 12239's panels, as dcgm-exporter ships it before and since 4.9.0, and what two GPUs should show.
PANELS = [
    ("DCGM_FI_DEV_GPU_TEMP{}", "DCGM_FI_DEV_GPU_TEMP_CELSIUS{}", [60, 70], [60, 70]),
    ("avg(DCGM_FI_DEV_GPU_TEMP{})", "avg(DCGM_FI_DEV_GPU_TEMP_CELSIUS{})", [65], [65]),
    ("DCGM_FI_DEV_POWER_USAGE{}", "DCGM_FI_DEV_BOARD_POWER_WATTS{}", [312.5] * 2, [312.5] * 2),
    ("sum(DCGM_FI_DEV_POWER_USAGE{})", "sum(DCGM_FI_DEV_BOARD_POWER_WATTS{})", [625], [625]),
    ("DCGM_FI_DEV_SM_CLOCK{} * 1000000", "DCGM_FI_DEV_SM_CLOCK_HERTZ{}", [1.98e9] * 2, [1.98e9] * 2),
    ("DCGM_FI_DEV_GPU_UTIL{}", "DCGM_FI_DEV_GPU_UTIL_RATIO{}", [80] * 2, [0.8] * 2),
    ("DCGM_FI_DEV_FB_USED{}", "DCGM_FI_DEV_FB_USED_BYTES{}", [20_000] * 2, [20_000 * 2**20] * 2),
    ("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{}", "DCGM_FI_PROF_TENSOR_UTIL_RATIO{}", [0.4375] * 2, [0.4375] * 2),
]


def test_the_queries_of_dashboard_12239_return_data(tmp_path):
    need("prometheus")
    gpus = StandInGpus(tmp_path / "gpus", 3)
    gpus.set(1, temperature=70)
    with Up(tmp_path, "--dcgm-names=both", "-c", "200", "-d", "g:0-1", env=gpus.env) as stack:
        stack.wait_until_ready(["The exporter", "Prometheus"])
        wait_for(lambda: stack.query("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", by="gpu"), timeout=TIMEOUT)

        for dialect in (0, 1):
            source = {"match[]": PANELS[0][dialect].format("")}
            instances, indices = (stack.api(f"label/{name}/values", **source) for name in ("instance", "gpu"))
            assert indices == ["0", "1"]
            chosen = f'{{instance=~"{"|".join(instances)}", gpu=~"{"|".join(indices)}"}}'
            for panel in PANELS:
                values = stack.query(panel[dialect].format(chosen), by="gpu").values()
                assert sorted(values) == panel[2 + dialect], panel[dialect]


def test_the_page_lists_every_field_and_xid():
    page = (BUNDLE / "docs/dcgm.md").read_text(encoding="utf-8")
    for field in DCGM_FIELDS:
        old, new = (
            re.sub("DCGM_FI_(DEV_)?", "", name.metric.name) for name in (field.classic, field.current)
        )
        (row,) = (line for line in page.splitlines() if line.startswith(f"| `{old}`"))
        assert f"`{new}`" in row and ("†" not in row) == field.default, row
    for codes, kind in KINDS.items():
        assert f"| {', '.join(map(str, codes))} | {kind.severity} | {kind.meaning} |" in page
