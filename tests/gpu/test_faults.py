"""What the scrape says when a sensor, a GPU or the driver fails."""

import time

import pynvml
import pytest

from support.exporter import wait_for
from support.gpus import HANG, StandInGpus, dcgm_values, failing
from trainmon.model.errors import SourceError
from trainmon.model.gpu_layout import Devices
from trainmon.monitor.monitor import Monitor
from trainmon.monitor.options import Options
from trainmon.sources.gpu import source as gpu_source
from trainmon.sources.gpu.source import GpuSource
from trainmon.web.api.overview_json import problems
from trainmon.web.metrics.gpu_samples import gpu_health_samples

TEMPERATURE = "DCGM_FI_DEV_GPU_TEMP"
UP, EXPECTED, XIDS = "trainmon_gpu_up", "trainmon_gpu_expected", "trainmon_gpu_xid_errors_total"
LAST_XID = "trainmon_gpu_last_xid_timestamp_seconds"


@pytest.fixture
def exporter(serve, gpus):
    """One that has read both GPUs, and is listening for their XIDs."""
    exporter = serve(env=gpus.env)
    exporter.wait_value(0, "DCGM_FI_DEV_XID_ERRORS", gpu="1")
    return exporter


def test_zero_is_exported_and_an_unknown_value_is_absent(exporter, gpus):
    wait_for(lambda: "PROF_SM_ACTIVE" in dcgm_values(exporter, 0))
    before = dcgm_values(exporter, 0)

    gpus.set(0, utilization=0, power_watts=0, margin=-2)
    gpus.set(0, total_mib=None, temperature=failing(pynvml.NVML_ERROR_UNKNOWN), ECC_DBE_VOL_TOTAL=None)
    gpus.set(0, MEMORY_TEMP=0, pstate=pynvml.NVML_PSTATE_UNKNOWN, SM_UTIL="nan", DRAM_BW_UTIL=None)

    absent = "FB_USED FB_FREE FB_RESERVED FB_TOTAL GPU_TEMP ECC_DBE_VOL_TOTAL MEMORY_TEMP PSTATE"
    absent += " PROF_SM_ACTIVE PROF_DRAM_ACTIVE"
    expected = {name: value for name, value in before.items() if name not in absent.split()}
    expected |= {"GPU_UTIL": 0, "POWER_USAGE": 0, "GPU_TEMP_LIMIT": -2}
    wait_for(lambda: dcgm_values(exporter, 0) == expected)
    assert exporter.value(UP, gpu="0") == exporter.value("trainmon_source_up", source="gpu") == 1


def test_an_old_driver_is_read_through_the_older_calls(serve, tmp_path):
    exporter = serve(env=StandInGpus(tmp_path / "gpus", 1, old_driver=True).env)
    exporter.wait_value(60, TEMPERATURE)

    values = dcgm_values(exporter, 0)
    assert (values["FB_USED"], values["FB_FREE"], values["CLOCKS_EVENT_REASONS"]) == (20_512, 61_408, 0)
    assert not {"FB_RESERVED", "GPU_TEMP_LIMIT", "PROF_SM_ACTIVE"} & values.keys()


def test_a_lost_gpu_keeps_its_identity_while_the_others_go_on(exporter, gpus):
    errors = [pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED, pynvml.NVML_ERROR_UNKNOWN]
    for times, error in enumerate(errors, 1):
        gpus.set(0, error=error)
        exporter.wait_value(0, UP, gpu="0", UUID=gpus.uuid(0))
        assert dcgm_values(exporter, 0).keys() == {"XID_ERRORS"}
        gpus.set(1, temperature=60 + times)
        exporter.wait_value(60 + times, TEMPERATURE, gpu="1")
        assert exporter.value(UP, gpu="1") == exporter.value("trainmon_source_up", source="gpu") == 1
        assert exporter.output.count("GPU 0 cannot be read") == times

        gpus.set(0, error=None)
        exporter.wait_value(60, TEMPERATURE, gpu="0")


def test_a_gpu_lost_before_the_start_is_down_and_another_users_is_not_ours(serve, tmp_path):
    gpus = StandInGpus(tmp_path / "gpus", 3)
    gpus.set(0, error=pynvml.NVML_ERROR_NO_PERMISSION)
    gpus.set(1, error=pynvml.NVML_ERROR_GPU_IS_LOST)
    exporter = serve(env=gpus.env)

    exporter.wait_value(60, TEMPERATURE, gpu="2", UUID=gpus.uuid(2))
    found = [(sample.labels, sample.value) for sample in exporter.samples(UP)]
    assert found == [({"gpu": "1"}, 0), ({"gpu": "2", "UUID": gpus.uuid(2)}, 1)]


def test_throttling_memory_faults_and_the_recovery_action_are_in_the_default_scrape(exporter, gpus):
    def throttled():
        return {each.labels["reason"] for each in exporter.samples("trainmon_gpu_throttled") if each.value}

    assert exporter.value("trainmon_gpu_recovery_action", gpu="0", action="none") == 0
    for bits, reasons in [
        (pynvml.nvmlClocksThrottleReasonSwPowerCap, {"power_cap"}),
        (pynvml.nvmlClocksThrottleReasonSwThermalSlowdown, {"sw_thermal"}),
        (pynvml.nvmlClocksThrottleReasonHwThermalSlowdown, {"hw_thermal"}),
        (pynvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown | 0x8, {"hw_power_brake", "hw_slowdown"}),
        (pynvml.nvmlClocksThrottleReasonGpuIdle, set()),
    ]:
        gpus.set(0, clock_event_reasons=bits)
        exporter.wait_value(bits, "DCGM_FI_DEV_CLOCKS_EVENT_REASONS", gpu="0")
        assert throttled() == reasons

    gpus.set(0, ECC_DBE_VOL_TOTAL=2, REMAPPED_FAILURE=1, GET_GPU_RECOVERY_ACTION=1)
    faults = {"ECC_DBE_VOL_TOTAL": 2, "ROW_REMAP_FAILURE": 1}
    wait_for(lambda: faults.items() <= dcgm_values(exporter, 0).items())
    exporter.wait_value(1, "trainmon_gpu_recovery_action", gpu="0", action="reset")

    gpus.set(0, temperature=failing(pynvml.NVML_ERROR_RESET_REQUIRED), GET_GPU_RECOVERY_ACTION=2)
    exporter.wait_value(0, UP, gpu="0")
    exporter.wait_value(2, "trainmon_gpu_recovery_action", gpu="0", action="reboot")


def test_xids_are_counted_by_code_with_a_time_and_a_severity(exporter, gpus):
    start = time.time()
    gpus.xid(0, 13, 13, 48, 43, 9999)
    exporter.wait_value(9999, "DCGM_FI_DEV_XID_ERRORS", gpu="0", err_code="9999")

    assert {each.labels["xid"]: each.value for each in exporter.samples(XIDS, UUID=gpus.uuid(0))} == {
        "13": 2,
        "48": 1,
        "43": 1,
        "9999": 1,
    }
    severities = {each.labels["xid"]: each.labels["severity"] for each in exporter.samples(LAST_XID)}
    assert severities == {"13": "warning", "48": "critical", "43": "info", "9999": "warning"}
    assert exporter.value("DCGM_FI_DEV_XID_ERRORS", gpu="1", err_msg="No Error") == 0
    first = exporter.value(LAST_XID, xid="48")
    assert start - 1 < first < time.time() + 1

    gpus.xid(0, 48)
    exporter.wait_value(2, XIDS, xid="48")
    assert exporter.value(LAST_XID, xid="48") > first

    gpus.set(1, error=pynvml.NVML_ERROR_GPU_IS_LOST)
    exporter.wait_value(0, UP, gpu="1")
    gpus.xid(1, 79)
    exporter.wait_value(1, XIDS, xid="79", gpu="1", UUID=gpus.uuid(1))


def test_a_gpu_whose_xids_cannot_be_heard_does_not_claim_to_have_none(serve, gpus):
    gpus.set(0, events=None)
    exporter = serve(env=gpus.env)

    exporter.wait_value(0, "DCGM_FI_DEV_XID_ERRORS", gpu="1")
    assert "XID_ERRORS" not in dcgm_values(exporter, 0)


def test_a_hung_call_blocks_neither_scrapes_nor_xids_nor_shutdown(exporter, gpus):
    gpus.set(0, error=HANG)
    gpus.xid(0, 119)

    exporter.wait_value(1, XIDS, xid="119")
    exporter.wait_value(0, "trainmon_source_up", source="gpu")
    assert not exporter.samples(TEMPERATURE)
    assert not exporter.samples("trainmon_gpu_throttled")
    assert (exporter.value(UP, gpu="0", UUID=gpus.uuid(0)), exporter.value(EXPECTED)) == (0, 1)

    gpus.set(0, error=None)
    exporter.wait_value(60, TEMPERATURE, gpu="0")

    gpus.fail_driver(HANG)
    wait_for(lambda: exporter.value("trainmon_source_age_seconds", source="gpu") > 0.5)
    assert exporter.stop() == 0


def test_a_driver_that_hangs_from_the_start_is_a_fault(serve, gpus):
    gpus.fail_driver(HANG)
    exporter = serve(env=gpus.env)

    assert (exporter.value("trainmon_source_up", source="gpu"), exporter.value(EXPECTED)) == (0, 1)
    assert exporter.stop() == 0


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, "driver is not loaded"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "differ in version"),
    ],
)
def test_a_failed_driver_is_explained_once_and_its_return_is_noticed(serve, gpus, error, cause):
    gpus.fail_driver(error)
    exporter = serve(env=gpus.env)
    wait_for(lambda: cause in exporter.output)
    assert exporter.value("trainmon_source_up", source="gpu") == 0

    gpus.fail_driver(None)
    exporter.wait_value(1, "trainmon_source_up", source="gpu")
    assert exporter.value(TEMPERATURE, gpu="0") == 60
    assert exporter.output.count(cause) == 1


def test_a_driver_that_worked_and_is_gone_differs_from_one_that_never_was(exporter, gpus):
    gpus.xid(0, 31)
    exporter.wait_value(1, XIDS)
    gpus.fail_driver(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)

    exporter.wait_value(0, "trainmon_source_up", source="gpu")
    assert not exporter.samples(TEMPERATURE)
    assert [each.value for each in exporter.samples(UP)] == [0, 0]
    assert exporter.value(EXPECTED) == exporter.value(XIDS) == 1


def test_a_reloaded_driver_is_opened_anew_and_a_gpu_that_it_lacks_is_down(exporter, gpus):
    gpus.reload_driver(version="590.44.01", count=1)

    exporter.wait_value(60, TEMPERATURE, gpu="0", DCGM_FI_DRIVER_VERSION="590.44.01")
    assert exporter.value(UP, gpu="1", UUID=gpus.uuid(1)) == 0
    exporter.wait_value(0, "DCGM_FI_DEV_XID_ERRORS", gpu="0", DCGM_FI_DRIVER_VERSION="590.44.01")
    gpus.xid(0, 31)
    exporter.wait_value(1, XIDS)


def test_a_missing_driver_is_tried_ever_more_rarely(monkeypatch):
    tries, source = [], GpuSource()

    def fail():
        tries.append(poll)
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    for poll in range(75):  # noqa: B007
        with pytest.raises(SourceError, match="no NVIDIA driver"):
            list(source.poll())
    assert tries == [0, 2, 6, 14, 30, 51, 72]


@pytest.mark.parametrize(
    ("vendor", "kind", "expected"),
    [("0x10de", "0x030200", True), ("0x10de", "0x060400", False), ("0x1a03", "0x030000", False)],
)
def test_an_unloaded_driver_is_a_fault_only_beside_a_card(monkeypatch, tmp_path, vendor, kind, expected):
    (device := tmp_path / "0000:1a:00.0").mkdir()
    (device / "vendor").write_text(vendor + "\n")
    (device / "class").write_text(kind + "\n")
    monkeypatch.setattr(gpu_source, "PCI_DEVICES", tmp_path)

    assert gpu_source.outage_of(pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)).expected == expected


def test_a_driver_with_no_gpu_is_explained(serve, tmp_path):
    exporter = serve(env=StandInGpus(tmp_path / "gpus", 0).env)

    wait_for(lambda: "reports no GPU" in exporter.output)
    assert exporter.value("trainmon_source_up", source="gpu") == exporter.value(EXPECTED) == 0


def test_with_no_driver_it_keeps_serving_and_says_why(serve, tmp_path):
    # The loader stops at this file, so the test holds on a machine with a real driver too.
    (tmp_path / "libnvidia-ml.so.1").write_text("not a library")
    exporter = serve(env={"LD_LIBRARY_PATH": str(tmp_path)})

    wait_for(lambda: "no NVIDIA driver was found" in exporter.output)
    assert exporter.value("trainmon_source_up", source="gpu") == exporter.value(EXPECTED) == 0
    assert not exporter.samples(TEMPERATURE) + exporter.samples(UP)


@pytest.mark.parametrize("has_card", [True, False])
def test_a_card_with_no_library_is_pointed_out(monkeypatch, has_card):
    def no_library():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", no_library)
    monkeypatch.setattr(gpu_source, "card_present", lambda: has_card)
    monitor = Monitor(Options(), 0)
    monitor.ingest_gpus(next(GpuSource().poll()), 0)
    names = [sample.metric.name for sample in gpu_health_samples(monitor, Devices.parse("f"))]
    assert ("trainmon_gpu_out_of_reach" in names, "COMPOSE_FILE" in str(problems(monitor, ""))) == (
        has_card,
        has_card,
    )
