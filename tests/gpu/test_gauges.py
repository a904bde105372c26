"""GPU gauges, from the stand-in library through the real pynvml to a scrape."""

import pynvml
import pytest

from support.exporter import wait_for
from support.gpus import StandInGpus

TEMPERATURE = "DCGM_FI_DEV_GPU_TEMP"


@pytest.fixture
def gpus(tmp_path):
    return StandInGpus(tmp_path / "gpus", 2)


def gauges(exporter, gpu):
    """One GPU's values in one scrape, by name without the prefix."""
    lines = [line for line in exporter.scrape().splitlines() if f'gpu="{gpu}"' in line]
    prefix = "DCGM_FI_DEV_"
    return {
        line.partition("{")[0].removeprefix(prefix): float(line.rpartition(" ")[2])
        for line in lines
        if line.startswith(prefix)
    }


def test_names_units_and_labels_are_dcgm_exporters(serve, gpus):
    gpus.set(1, name='A "quoted" card', utilization=97, temperature=71, power_watts=287.654, used_mib=1000.9)
    exporter = serve("--hostname", "node7", env=gpus.env)
    exporter.wait_value(1, "trainmon_source_up", source="gpu")

    assert gauges(exporter, 1) == {
        "GPU_UTIL": 97,
        "MEM_COPY_UTIL": 35,
        "GPU_TEMP": 71,
        "POWER_USAGE": 287.654,
        "SM_CLOCK": 1980,
        "MEM_CLOCK": 2619,
        "FB_USED": 1000,
        "FB_FREE": 80_407,
        "FB_RESERVED": 512,
    }
    assert exporter.samples(TEMPERATURE, gpu="1")[0].labels == {
        "gpu": "1",
        "UUID": gpus.uuid(1),
        "pci_bus_id": "00000000:1B:00.0",
        "device": "nvidia1",
        "modelName": 'A "quoted" card',
        "Hostname": "node7",
        "DCGM_FI_DRIVER_VERSION": "580.95.05",
    }
    assert exporter.value(TEMPERATURE, gpu="0") == 60


def test_zero_is_exported_and_an_unsupported_value_is_absent(serve, gpus):
    exporter = serve(env=gpus.env)
    exporter.wait_value(60, TEMPERATURE, gpu="0")

    gpus.set(0, utilization=0, power_watts=0, total_mib=None, sm_clock_mhz=None, temperature=None)

    expected = {"GPU_UTIL": 0, "MEM_COPY_UTIL": 35, "POWER_USAGE": 0, "MEM_CLOCK": 2619}
    wait_for(lambda: gauges(exporter, 0) == expected)
    assert exporter.value("trainmon_source_up", source="gpu") == 1


def test_an_old_driver_is_read_through_the_older_calls(serve, tmp_path):
    exporter = serve(env=StandInGpus(tmp_path / "gpus", 1, old_driver=True).env)
    exporter.wait_value(60, TEMPERATURE)

    values = gauges(exporter, 0)
    assert (values["FB_USED"], values["FB_FREE"]) == (20_512, 61_408)
    assert "FB_RESERVED" not in values


def test_a_lost_gpu_is_withdrawn_while_the_others_go_on(serve, gpus):
    exporter = serve(env=gpus.env)
    exporter.wait_value(60, TEMPERATURE, gpu="0")

    gpus.set(0, error=pynvml.NVML_ERROR_GPU_IS_LOST)
    wait_for(lambda: not gauges(exporter, 0))
    gpus.set(1, temperature=61)
    exporter.wait_value(61, TEMPERATURE, gpu="1")
    assert exporter.output.count("GPU 0 cannot be read") == 1

    gpus.set(0, error=None)
    exporter.wait_value(60, TEMPERATURE, gpu="0")


def test_a_gpu_that_cannot_be_opened_does_not_renumber_the_others(serve, gpus):
    gpus.set(0, error=pynvml.NVML_ERROR_NO_PERMISSION)
    exporter = serve(env=gpus.env)

    exporter.wait_value(60, TEMPERATURE, gpu="1", UUID=gpus.uuid(1))
    assert not gauges(exporter, 0)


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


def test_readings_are_withdrawn_when_the_driver_fails(serve, gpus):
    exporter = serve(env=gpus.env)
    exporter.wait_value(60, TEMPERATURE, gpu="0")

    gpus.fail_driver(pynvml.NVML_ERROR_UNKNOWN)

    exporter.wait_value(0, "trainmon_source_up", source="gpu")
    wait_for(lambda: not exporter.samples(TEMPERATURE))


def test_a_driver_with_no_gpu_is_explained(serve, tmp_path):
    exporter = serve(env=StandInGpus(tmp_path / "gpus", 0).env)

    wait_for(lambda: "reports no GPU" in exporter.output)
    assert exporter.value("trainmon_source_up", source="gpu") == 0


def test_with_no_driver_it_keeps_serving_and_says_why(serve, tmp_path):
    # The loader stops at this file, so the test holds on a machine with a real driver too.
    (tmp_path / "libnvidia-ml.so.1").write_text("not a library")
    exporter = serve(env={"LD_LIBRARY_PATH": str(tmp_path)})

    wait_for(lambda: "no NVIDIA driver was found" in exporter.output)
    assert exporter.value("trainmon_source_up", source="gpu") == 0
    assert not exporter.samples(TEMPERATURE)
