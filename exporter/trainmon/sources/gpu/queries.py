"""Which NVML call gives each quantity of `model.gpu_fields`."""

from collections.abc import Callable
from typing import Any

import pynvml

from trainmon.sources.gpu.answers import Answers, nvml

Query = Callable[[Any], Any]


def _get(name: str, *arguments: int) -> Query:
    call = nvml(f"nvmlDeviceGet{name}")
    return lambda handle: call(handle, *arguments)


def _watts(name: str) -> Query:
    milliwatts = _get(name)
    return lambda handle: milliwatts(handle) / 1000


def _either(newer: Query, older: Query) -> Query:
    def query(handle: Any) -> Any:
        try:
            return newer(handle)
        except pynvml.NVMLError_FunctionNotFound:
            return older(handle)

    return query


# Drivers before 510 count their reserve as used, and so does DCGM on them.
_memory_info = _either(_get("MemoryInfo", pynvml.nvmlMemory_v2), _get("MemoryInfo"))


def _memory(handle: Any) -> tuple[float | None, ...]:
    memory = _memory_info(handle)
    usable = memory.used + memory.free
    percent = 100 * memory.used / usable if usable else None
    return memory.used, memory.free, getattr(memory, "reserved", None), memory.total, percent


def _utilization(handle: Any) -> tuple[int, int]:
    rates = pynvml.nvmlDeviceGetUtilizationRates(handle)
    return rates.gpu, rates.memory


def _performance_state(handle: Any) -> int | None:
    state: int = pynvml.nvmlDeviceGetPerformanceState(handle)
    return None if state == pynvml.NVML_PSTATE_UNKNOWN else state


def _vgpu_licensed(handle: Any) -> int:
    licences = pynvml.nvmlDeviceGetGridLicensableFeatures(handle)
    count = licences.licensableFeaturesCount if licences.isGridLicenseSupported else 0
    return int(any(feature.featureState for feature in licences.gridLicensableFeatures[:count]))


MEMORY: dict[tuple[str, ...], Query] = {
    (
        "memory_used_bytes",
        "memory_free_bytes",
        "memory_reserved_bytes",
        "memory_total_bytes",
        "memory_used_percent",
    ): _memory
}
# These are read at every poll.
QUICK: dict[tuple[str, ...], Query] = {
    **MEMORY,
    ("utilization_percent", "memory_utilization_percent"): _utilization,
    ("sm_clock_mhz",): _get("ClockInfo", pynvml.NVML_CLOCK_SM),
    ("memory_clock_mhz",): _get("ClockInfo", pynvml.NVML_CLOCK_MEM),
    ("clock_event_reasons",): _either(
        _get("CurrentClocksEventReasons"), _get("CurrentClocksThrottleReasons")
    ),
    ("performance_state",): _performance_state,
    ("temperature_celsius",): _either(
        _get("TemperatureV", pynvml.NVML_TEMPERATURE_GPU), _get("Temperature", pynvml.NVML_TEMPERATURE_GPU)
    ),
    ("power_watts",): _watts("PowerUsage"),
}
# These take up to 4 ms each, or say nothing of a training. The fields and the profiler are read with them.
SLOW: dict[tuple[str, ...], Query] = {
    ("encoder_percent",): lambda handle: pynvml.nvmlDeviceGetEncoderUtilization(handle)[0],
    ("decoder_percent",): lambda handle: pynvml.nvmlDeviceGetDecoderUtilization(handle)[0],
    ("margin_celsius",): _get("MarginTemperature"),
    ("fan_percent",): _get("FanSpeed"),
    ("power_limit_watts",): _watts("PowerManagementLimit"),
    ("enforced_limit_watts",): _watts("EnforcedPowerLimit"),
    ("energy_millijoules",): _get("TotalEnergyConsumption"),
    ("vgpu_licensed",): _vgpu_licensed,
    ("pcie_replays",): _get("PcieReplayCounter"),
    ("pcie_generation",): _get("CurrPcieLinkGeneration"),
    ("pcie_width",): _get("CurrPcieLinkWidth"),
}
CONSTANT: dict[tuple[str, ...], Query] = {
    ("slowdown_celsius",): _get("TemperatureThreshold", pynvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN),
    ("shutdown_celsius",): _get("TemperatureThreshold", pynvml.NVML_TEMPERATURE_THRESHOLD_SHUTDOWN),
}

ALL_LINKS = 0xFFFFFFFF
# Each entry is nvml.h's NVML_FI_DEV_* number and a scope. Older bindings do not name them all.
FIELDS = {
    "ecc_corrected": (3, 0),
    "ecc_uncorrected": (4, 0),
    "ecc_corrected_ever": (5, 0),
    "ecc_uncorrected_ever": (6, 0),
    "retired_correctable": (29, 0),
    "retired_uncorrectable": (30, 0),
    "retired_pending": (31, 0),
    "nvlink_flit_errors": (38, 0),
    "nvlink_data_errors": (45, 0),
    "nvlink_replays": (52, 0),
    "nvlink_recoveries": (59, 0),
    "power_throttle_ns": (74, 0),
    "thermal_throttle_ns": (75, 0),
    "memory_celsius": (82, 0),
    "nvlink_tx_kib": (138, ALL_LINKS),
    "nvlink_rx_kib": (139, ALL_LINKS),
    "remapped_correctable": (142, 0),
    "remapped_uncorrectable": (143, 0),
    "remap_pending": (144, 0),
    "remap_failed": (145, 0),
    "recovery_action": (230, 0),
}
# Indexed by nvmlValueType_t.
VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")


def ask_fields(answers: Answers, handle: Any) -> None:
    """Read all fields in one call, which succeeds even when single fields fail and read 0."""
    quantities = [each for each in FIELDS if each in answers.wanted]
    try:
        results = pynvml.nvmlDeviceGetFieldValues(handle, [FIELDS[each] for each in quantities])
    except pynvml.NVMLError as error:
        answers.fail(quantities, error)
        return
    for quantity, result in zip(quantities, results, strict=True):
        # This is common, so no exception is built for it.
        if (code := result.nvmlReturn) == pynvml.NVML_ERROR_NOT_SUPPORTED:
            answers.put(quantity, None)
        elif code != pynvml.NVML_SUCCESS:
            answers.fail([quantity], pynvml.NVMLError(code))
        elif quantity == "memory_celsius":
            # Driver 545 mislabels this one's type, and a card with no such sensor may give 0.
            answers.put(quantity, result.value.uiVal if 0 < result.value.uiVal <= 200 else None)
        else:
            answers.put(quantity, getattr(result.value, VALUE_MEMBERS[result.valueType]))
