"""The GPU metrics, under dcgm-exporter's names and in its units: classic up to 4.8, current from 4.9.0."""

from collections.abc import Callable
from typing import NamedTuple

from trainmon.model.metrics import Metric, MetricType

LAST_XID = "last_xid"  # This quantity comes from events, not from a reading.


class Unit(NamedTuple):
    name: str
    convert: Callable[[float], float] = lambda value: value  # It takes the quantity's own unit.


class DcgmName(NamedTuple):
    metric: Metric
    unit: Unit


class DcgmField(NamedTuple):
    quantity: str  # This is its key in a reading.
    classic: DcgmName
    current: DcgmName
    default: bool  # A default field is exported when there is no counters file.


# Each pair is the classic unit and the current one.
PLAIN = Unit(""), Unit("")
CELSIUS = Unit("°C"), Unit("°C")
WATTS = Unit("W"), Unit("W")
WHOLE_WATTS = Unit("W", int), Unit("W")
MHZ = Unit("MHz"), Unit("Hz", lambda mhz: mhz * 10**6)
PERCENT = Unit("%"), Unit("0 to 1", lambda percent: percent / 100)
RATIO = PERCENT[1], PERCENT[1]
BYTES = Unit("MiB", lambda size: size // 2**20), Unit("bytes")
MILLIJOULES = Unit("mJ"), Unit("J", lambda energy: energy / 1000)
NANOSECONDS = Unit("ns"), Unit("s", lambda time: time / 10**9)
MIB_RATE = (Unit("bytes/s", lambda rate: round(rate * 2**20)),) * 2
KIB_RATE = Unit("1,000 KiB/s", lambda rate: int(rate / 1000)), Unit("bytes/s", lambda rate: int(rate * 1024))


def _field(
    classic: str,
    current: str,
    quantity: str,
    units: tuple[Unit, Unit],
    meaning: str,
    types: tuple[MetricType, MetricType] = ("gauge", "gauge"),
    default: bool = True,
) -> DcgmField:
    """Declare a field. PROF_ names get the prefix DCGM_FI_, others DCGM_FI_DEV_. "=" keeps the name."""

    def named(name: str, type: MetricType, unit: Unit) -> DcgmName:
        prefix = "DCGM_FI_" if name.startswith("PROF_") else "DCGM_FI_DEV_"
        help = f"{meaning} ({unit.name})." if unit.name else f"{meaning}."
        return DcgmName(Metric(prefix + name, type, help), unit)

    old, new = map(named, (classic, classic if current == "=" else current), types, units)
    return DcgmField(quantity, old, new, default)


COUNTER: tuple[MetricType, MetricType] = ("counter", "counter")

# fmt: off
DCGM_FIELDS = (
    _field("GPU_UTIL", "GPU_UTIL_RATIO", "utilization_percent", PERCENT, "Time in which a kernel ran"),
    _field("MEM_COPY_UTIL", "MEMORY_UTIL_RATIO", "memory_utilization_percent", PERCENT,
           "Time in which memory was read or written"),
    _field("ENC_UTIL", "ENC_UTIL_RATIO", "encoder_percent", PERCENT, "Use of the video encoder"),
    _field("DEC_UTIL", "DEC_UTIL_RATIO", "decoder_percent", PERCENT, "Use of the video decoder"),
    _field("SM_CLOCK", "SM_CLOCK_HERTZ", "sm_clock_mhz", MHZ, "Clock of the multiprocessors"),
    _field("MEM_CLOCK", "MEMORY_CLOCK_HERTZ", "memory_clock_mhz", MHZ, "Clock of the memory"),
    _field("CLOCKS_EVENT_REASONS", "=", "clock_event_reasons", PLAIN, "Bitmask of what holds the clocks down"),
    _field("CLOCK_THROTTLE_REASONS", "=", "clock_event_reasons", PLAIN,
           "The same bitmask, by its older name", default=False),
    _field("PSTATE", "GPU_PSTATE", "performance_state", PLAIN, "Performance state; 0 is the fastest"),

    _field("FB_USED", "FB_USED_BYTES", "memory_used_bytes", BYTES, "Memory in use"),
    _field("FB_FREE", "FB_FREE_BYTES", "memory_free_bytes", BYTES, "Memory that is free"),
    _field("FB_RESERVED", "FB_RESERVED_BYTES", "memory_reserved_bytes", BYTES, "Memory that the driver keeps"),
    _field("FB_TOTAL", "FB_CAPACITY_BYTES", "memory_total_bytes", BYTES, "All memory"),
    _field("FB_USED_PERCENT", "FB_USED_RATIO", "memory_used_percent", RATIO,
           "Memory in use, of that not reserved", default=False),

    _field("GPU_TEMP", "GPU_TEMP_CELSIUS", "temperature_celsius", CELSIUS, "Temperature of the GPU"),
    _field("MEMORY_TEMP", "MEMORY_TEMP_CELSIUS", "memory_celsius", CELSIUS, "Temperature of the memory"),
    _field("GPU_TEMP_LIMIT", "GPU_TEMP_MARGIN_CELSIUS", "margin_celsius", CELSIUS,
           "Margin left before the GPU slows down"),
    _field("SLOWDOWN_TEMP", "GPU_TEMP_SLOWDOWN_CELSIUS", "slowdown_celsius", CELSIUS,
           "Temperature at which the GPU slows down", default=False),
    _field("SHUTDOWN_TEMP", "GPU_TEMP_SHUTDOWN_CELSIUS", "shutdown_celsius", CELSIUS,
           "Temperature at which the GPU shuts down", default=False),
    _field("FAN_SPEED", "FAN_SPEED_RATIO", "fan_percent", PERCENT, "Speed that the fan is set to"),

    _field("POWER_USAGE", "BOARD_POWER_WATTS", "power_watts", WATTS, "Power that the board draws"),
    _field("POWER_MGMT_LIMIT", "BOARD_POWER_LIMIT_REQUESTED_WATTS", "power_limit_watts", WHOLE_WATTS,
           "Power limit that was set"),
    _field("ENFORCED_POWER_LIMIT", "BOARD_POWER_LIMIT_ENFORCED_WATTS", "enforced_limit_watts", WHOLE_WATTS,
           "Power limit in force"),
    _field("TOTAL_ENERGY_CONSUMPTION", "GPU_ENERGY_JOULES_TOTAL", "energy_millijoules", MILLIJOULES,
           "Energy used since the driver was loaded", COUNTER),
    _field("POWER_VIOLATION", "GPU_POWER_THROTTLE_SECONDS_TOTAL", "power_throttle_ns", NANOSECONDS,
           "Time slowed by the power limit", COUNTER),
    _field("THERMAL_VIOLATION", "GPU_THERMAL_THROTTLE_SECONDS_TOTAL", "thermal_throttle_ns", NANOSECONDS,
           "Time slowed by heat", COUNTER),

    _field("XID_ERRORS", "XID_ERROR", LAST_XID, PLAIN, "Last XID since the exporter started, or 0"),
    _field("GET_GPU_RECOVERY_ACTION", "GPU_RECOVERY_ACTION", "recovery_action", PLAIN,
           "What the driver says the GPU needs; 0 is nothing", default=False),
    _field("ECC_SBE_VOL_TOTAL", "=", "ecc_corrected", PLAIN,
           "Corrected memory errors since the driver was loaded", COUNTER),
    _field("ECC_DBE_VOL_TOTAL", "=", "ecc_uncorrected", PLAIN,
           "Uncorrected memory errors since the driver was loaded", COUNTER),
    _field("ECC_SBE_AGG_TOTAL", "=", "ecc_corrected_ever", PLAIN, "Corrected memory errors ever", COUNTER),
    _field("ECC_DBE_AGG_TOTAL", "=", "ecc_uncorrected_ever", PLAIN, "Uncorrected memory errors ever", COUNTER),
    _field("CORRECTABLE_REMAPPED_ROWS", "ROW_REMAP_CORRECTABLE_TOTAL", "remapped_correctable", PLAIN,
           "Rows remapped after correctable errors", COUNTER),
    _field("UNCORRECTABLE_REMAPPED_ROWS", "ROW_REMAP_UNCORRECTABLE_TOTAL", "remapped_uncorrectable", PLAIN,
           "Rows remapped after uncorrectable errors", COUNTER),
    _field("ROW_REMAP_PENDING", "=", "remap_pending", PLAIN, "1 if a remapping waits for a reset"),
    _field("ROW_REMAP_FAILURE", "ROW_REMAP_FAILED", "remap_failed", PLAIN, "1 if a remapping has failed"),
    _field("RETIRED_SBE", "PAGE_RETIRED_SBE_TOTAL", "retired_correctable", PLAIN,
           "Pages retired after correctable errors", COUNTER),
    _field("RETIRED_DBE", "PAGE_RETIRED_DBE_TOTAL", "retired_uncorrectable", PLAIN,
           "Pages retired after uncorrectable errors", COUNTER),
    _field("RETIRED_PENDING", "PAGE_RETIRED_PENDING", "retired_pending", PLAIN, "1 if pages wait to be retired"),
    _field("VGPU_LICENSE_STATUS", "=", "vgpu_licensed", PLAIN, "1 if the vGPU licence is active"),

    _field("PCIE_REPLAY_COUNTER", "PCIE_REPLAY_TOTAL", "pcie_replays", PLAIN, "PCIe retries", COUNTER),
    _field("PCIE_LINK_GEN", "=", "pcie_generation", PLAIN, "PCIe generation in use; it drops when idle"),
    _field("PCIE_LINK_WIDTH", "=", "pcie_width", PLAIN, "PCIe lanes in use"),
    _field("NVLINK_BANDWIDTH_TOTAL", "NVLINK_THROUGHPUT_BYTES_PER_SECOND", "nvlink_kib_per_second", KIB_RATE,
           # dcgm-exporter calls this rate a counter.
           "Rate of NVLink data, both ways", ("counter", "gauge")),
    _field("NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL", "NVLINK_CRC_FLIT_ERROR_TOTAL", "nvlink_flit_errors", PLAIN,
           "NVLink flow-control CRC errors", COUNTER),
    _field("NVLINK_CRC_DATA_ERROR_COUNT_TOTAL", "NVLINK_CRC_DATA_ERROR_TOTAL", "nvlink_data_errors", PLAIN,
           "NVLink data CRC errors", COUNTER),
    _field("NVLINK_REPLAY_ERROR_COUNT_TOTAL", "NVLINK_REPLAY_ERROR_TOTAL", "nvlink_replays", PLAIN,
           "NVLink retries", COUNTER),
    _field("NVLINK_RECOVERY_ERROR_COUNT_TOTAL", "NVLINK_RECOVERY_ERROR_TOTAL", "nvlink_recoveries", PLAIN,
           "NVLink recoveries", COUNTER),

    _field("PROF_GR_ENGINE_ACTIVE", "PROF_GR_ENGINE_UTIL_RATIO", "engine_percent", RATIO,
           "Time in which the compute engine was active"),
    _field("PROF_SM_ACTIVE", "PROF_SM_UTIL_RATIO", "sm_percent", RATIO, "Share of multiprocessors at work"),
    _field("PROF_SM_OCCUPANCY", "PROF_SM_OCCUPANCY_RATIO", "occupancy_percent", RATIO,
           "Resident warps, of the most possible"),
    _field("PROF_PIPE_TENSOR_ACTIVE", "PROF_TENSOR_UTIL_RATIO", "tensor_percent", RATIO,
           "Activity of the tensor cores"),
    _field("PROF_PIPE_FP64_ACTIVE", "PROF_FP64_UTIL_RATIO", "fp64_percent", RATIO,
           "Activity of the FP64 pipes", default=False),
    _field("PROF_PIPE_FP32_ACTIVE", "PROF_FP32_UTIL_RATIO", "fp32_percent", RATIO,
           "Activity of the FP32 pipes", default=False),
    _field("PROF_PIPE_FP16_ACTIVE", "PROF_FP16_UTIL_RATIO", "fp16_percent", RATIO,
           "Activity of the FP16 pipes", default=False),
    _field("PROF_DRAM_ACTIVE", "PROF_DRAM_UTIL_RATIO", "dram_percent", RATIO, "Memory bandwidth in use"),
    _field("PROF_PCIE_TX_BYTES", "=", "pcie_tx_mib_per_second", MIB_RATE, "Rate sent over PCIe"),
    _field("PROF_PCIE_RX_BYTES", "=", "pcie_rx_mib_per_second", MIB_RATE, "Rate received over PCIe"),
    _field("PROF_NVLINK_TX_BYTES", "=", "nvlink_tx_mib_per_second", MIB_RATE, "Rate sent over NVLink"),
    _field("PROF_NVLINK_RX_BYTES", "=", "nvlink_rx_mib_per_second", MIB_RATE, "Rate received over NVLink"),
)
# fmt: on
