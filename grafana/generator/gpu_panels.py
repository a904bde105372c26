"""The GPU panels that several dashboards have. `only` is an expression that narrows a query."""

from collections.abc import Mapping

from . import promql, style
from .panels import GPU_COLUMN, GPU_CURVE_LINK, GPU_LEGEND, HOST_COLUMN, Column, Panel, chart
from .promql import BY_GPU, gpu, gpu_memory

NO_GPU = "No GPU is reporting: `trainmon doctor` says why"
NOT_REPORTED = "This card does not report it"


def gpu_columns(only: str = "") -> Mapping[str, Column]:
    return {
        "Host": HOST_COLUMN,
        "GPU": GPU_COLUMN,
        "Status": Column(
            f"max {BY_GPU} ({promql.on_host('trainmon_gpu_up')}){only}", "none", words=style.UP_WORDS
        ),
        "Utilisation": Column(gpu("DEV_GPU_UTIL") + only, "percent", style.UTILISATION, bar=True),
        "Memory": Column(gpu_memory() + only, "percent", style.MEMORY, bar=True),
        "Temperature": Column(gpu("DEV_GPU_TEMP") + only, "celsius", style.TEMPERATURE),
        "Power": Column(gpu("DEV_POWER_USAGE") + only, "watt"),
    }


def gpu_charts(gpus: str = "", only: str = "", empty: str = NO_GPU) -> list[Panel]:
    link = None if gpus else GPU_CURVE_LINK
    return [
        chart(
            "GPU utilisation",
            "Share of time in which a kernel ran. A rank that waits in a collective also shows 100%.",
            {GPU_LEGEND: gpu("DEV_GPU_UTIL", gpus) + only},
            "percent", empty=empty, top=100, link=link,
        ),
        chart(
            "GPU memory",
            "Used, of used and free, with marks at 80, 90 and 95%. PyTorch's cache counts as used.",
            {GPU_LEGEND: gpu_memory(gpus) + only},
            "percent", empty=empty, top=100, marks=style.MEMORY, link=link,
        ),
        chart(
            "GPU temperature",
            "An alert fires after a minute over the mark at 85 °C.",
            {GPU_LEGEND: gpu("DEV_GPU_TEMP", gpus) + only},
            "celsius", empty=empty, top=90, marks=(style.TEMPERATURE[0], style.TEMPERATURE[-1]), link=link,
        ),
    ]  # fmt: skip
