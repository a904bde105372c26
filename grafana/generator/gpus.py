"""GPUs: is the hardware at fault?"""

from grafana_foundation_sdk.models.dashboard import Dashboard

from . import style
from .board import board, choices
from .gpu_panels import NO_GPU, NOT_REPORTED, gpu_charts
from .panels import GPU_COLUMN, GPU_LEGEND, HOST_COLUMN, Column, Panel, chart, listing, timeline
from .promql import BY_GPU, gpu, last_seen, on_host

HOSTS, INDEXES = 'Hostname=~"$host"', 'gpu=~"$gpu"'
GPUS = f"{HOSTS},{INDEXES}"
NEEDS_HOPPER = "This card does not report it: it needs Hopper or newer"


def field(
    title: str, description: str, name: str, unit: str, empty: str = NOT_REPORTED, top: float | None = None
) -> Panel:
    return chart(title, description, {GPU_LEGEND: gpu(name, GPUS)}, unit, empty=empty, top=top)


def count(name: str, levels: style.Levels) -> Column:
    return Column(gpu(f"DEV_{name}", GPUS), "none", levels)


def hours(activity: str) -> str:
    seconds = f'increase(trainmon_gpu_user_seconds_total{{{INDEXES},activity="{activity}"}}[$__range])'
    return f"sum by (user) ({on_host(seconds, HOSTS)}) / 3600"


def build() -> Dashboard:
    energy = f"max {BY_GPU} (increase(DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{{{GPUS}}}[$__range])) / 3.6e6"  # from mJ
    throttled = on_host(f"max_over_time(trainmon_gpu_throttled{{{INDEXES}}}[$__rate_interval]) == 1", HOSTS)
    xids = on_host(last_seen(f"trainmon_gpu_last_xid_timestamp_seconds{{{INDEXES}}}"), HOSTS)
    xid_counts = on_host(last_seen(f"trainmon_gpu_xid_errors_total{{{INDEXES}}}"), HOSTS)
    heard = f"1000 * max by (Hostname, gpu, UUID, xid, severity, meaning, advice) ({xids})"
    severities = style.words({name: (name, colour) for name, colour in style.SEVERITIES.items()})
    answering = on_host(f"trainmon_gpu_up{{{INDEXES}}}", HOSTS)
    memory = on_host(f"trainmon_gpu_process_memory_bytes{{{INDEXES}}}", HOSTS)
    held = f"sum by (Hostname, gpu, UUID, user, process, run) ({memory})"
    # fmt: off
    load = [
        *gpu_charts(GPUS),
        field("Tensor activity", "How busy the tensor cores are: a better sign of real work than utilisation.",
              "PROF_PIPE_TENSOR_ACTIVE", "percentunit", NEEDS_HOPPER, top=1),
        field("Memory activity", "Share of time in which memory was read or written.", "DEV_MEM_COPY_UTIL", "percent", top=100),
        field("Memory temperature", "Of the memory, which can overheat before the GPU does.", "DEV_MEMORY_TEMP", "celsius"),
    ]
    power: list[Panel] = [
        field("Power", "What the board draws.", "DEV_POWER_USAGE", "watt"),
        listing(
            "Energy", "Used in this time range, and the power limit in force.",
            {"Host": HOST_COLUMN, "GPU": GPU_COLUMN, "Energy": Column(energy, "watth"),
             "Limit": Column(gpu("DEV_ENFORCED_POWER_LIMIT", GPUS), "watt")},
            sort="-Energy", width=8, empty=NOT_REPORTED,
        ),
        chart("SM clock", "A busy GPU with a lower clock than its peers holds the whole run back.",
              {GPU_LEGEND: f"1e6 * {gpu('DEV_SM_CLOCK', GPUS)}"}, "hertz", empty=NOT_REPORTED),
        timeline("Throttle reasons",
                 "What held the clocks down. The power cap is normal at full load; heat and the power brake are not.",
                 {GPU_LEGEND + " {{reason}}": f"group by (Hostname, gpu, UUID, reason) ({throttled})"},
                 colours={".* hw_slowdown": style.WARNING, ".* (.w_thermal|hw_power_brake)": style.CRITICAL},
                 width=16, height=8, empty="No GPU was throttled, or this card does not report it"),
        chart("Memory clock", "It should stay level under load.",
              {GPU_LEGEND: f"1e6 * {gpu('DEV_MEM_CLOCK', GPUS)}"}, "hertz", empty=NOT_REPORTED),
    ]
    holders: list[Panel] = [
        listing(
            "Holders", "The processes that hold each GPU's memory now.",
            {"Host": HOST_COLUMN, "GPU": GPU_COLUMN, "User": Column("user"), "Process": Column("process"),
             "Run": Column("run", width=170), "Memory": Column(held, "bytes")},
            sort="-Memory", width=14, empty="No process is known to hold a GPU",
        ),
        listing(
            "GPU-hours by user", "In this time range. Idle is memory held on a GPU that does no work. Sharers split the time.",
            {"User": Column("user"), "Busy": Column(hours("busy"), "short"), "Idle": Column(hours("idle"), "short")},
            sort="-Busy", width=10, empty="No user is known to have held a GPU",
        ),
    ]
    links = [
        field("PCIe received", "Into the GPU, such as batches.", "PROF_PCIE_RX_BYTES", "binBps", NEEDS_HOPPER),
        field("PCIe sent", "Out of the GPU, such as checkpoints.", "PROF_PCIE_TX_BYTES", "binBps", NEEDS_HOPPER),
        # dcgm-exporter's unit is 1,000 KiB/s.
        chart("NVLink", "Data over all of a GPU's links, both ways.",
              {GPU_LEGEND: f"1024000 * {gpu('DEV_NVLINK_BANDWIDTH_TOTAL', GPUS)}"}, "binBps",
              empty="This card has no NVLink, or does not report it"),
    ]
    errors: list[Panel] = [
        listing(
            "XIDs", "The faults that the driver has reported since the exporter started, the latest first.",
            {
                "Last heard": Column(heard, "dateTimeAsIso"),
                "Host": HOST_COLUMN,
                "GPU": GPU_COLUMN,
                "XID": Column("xid"),
                "Times": Column(f"max by (Hostname, gpu, UUID, xid) ({xid_counts})", "none"),
                "Severity": Column("severity", words=severities),
                "Meaning": Column("meaning", width=250),
                "Advice": Column("advice", width=320),
            },
            sort="-Last heard", height=5, empty="No XID was heard",
        ),
        listing(
            "Errors and links", "ECC and link errors since the driver was loaded. A dash is what this card does not report.",
            {
                "Host": HOST_COLUMN,
                "GPU": GPU_COLUMN,
                "Model": Column("modelName", width=170),
                "Status": Column(f"max {BY_GPU} ({answering})", "none", words=style.UP_WORDS),
                "ECC uncorrected": count("ECC_DBE_VOL_TOTAL", style.ANY_IS_CRITICAL),
                "ECC corrected": count("ECC_SBE_VOL_TOTAL", style.ANY_IS_WARNING),
                "Remap pending": count("ROW_REMAP_PENDING", style.ANY_IS_WARNING),
                "Remap failed": count("ROW_REMAP_FAILURE", style.ANY_IS_CRITICAL),
                "PCIe generation": count("PCIE_LINK_GEN", style.UNJUDGED),
                "PCIe lanes": count("PCIE_LINK_WIDTH", style.UNJUDGED),
                "PCIe retries": count("PCIE_REPLAY_COUNTER", style.ANY_IS_WARNING),
                "NVLink retries": count("NVLINK_REPLAY_ERROR_COUNT_TOTAL", style.ANY_IS_WARNING),
            },
            labels_from=[f"group by (Hostname, gpu, UUID, modelName) (DCGM_FI_DEV_FB_USED{{{GPUS}}})"],
            sort="-ECC uncorrected", height=11, empty=NO_GPU,
        ),
    ]
    # fmt: on
    variables = [
        choices("host", "Host", "DCGM_FI_DEV_FB_USED, Hostname", everything=".*"),  # also with no host label
        choices("gpu", "GPU", f"DCGM_FI_DEV_FB_USED{{{HOSTS}}}, gpu", everything=".+"),
    ]
    rows = {"": errors, "Holders": holders, "Load": load, "Power and clocks": power, "Links": links}
    return board("GPUs", "Is the hardware at fault?", rows, variables, collapsed=["Links"])
