"""GPUs, their holders and their users' hours, for a terminal. An older exporter's JSON lacks the holders."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trainmon.detect.amounts import size
from trainmon.model.finding import Localized
from trainmon.model.gpu import HIDDEN_BYTES
from trainmon.terminal.layout import Cell, table

Rows = Sequence[Mapping[str, Any]]

GPU, NAME, USE = Localized("GPU", "GPU"), Localized("Name", "型号"), Localized("Use", "利用率")
MEMORY, USER, RUN = Localized("Memory", "显存"), Localized("User", "用户"), Localized("Run", "任务")
GPU_TITLES = (
    GPU,
    NAME,
    USE,
    MEMORY,
    Localized("Temperature", "温度"),
    Localized("Power", "功耗"),
    Localized("Runs", "任务"),
)
HOLDER_TITLES = (
    GPU,
    NAME,
    USE,
    MEMORY,
    USER,
    Localized("PID", "PID"),
    Localized("Process", "进程"),
    Localized("Holds", "占用"),
    RUN,
)
HOUR_TITLES = (USER, Localized("Busy GPU-hours", "忙碌卡时"), Localized("Idle GPU-hours", "空占卡时"))
FORMATS = {"utilization": "{:.0f}%", "memory": "{:.0f}%", "temperature": "{:.0f} °C", "power": "{:.0f} W"}
TROUBLES = {
    "reset": Localized("needs a reset", "需要复位"),
    "reboot": Localized("needs a reboot", "需要重启主机"),
    None: Localized("no answer", "无响应"),
}
FREE, UNKNOWN = Localized("free", "空闲"), Localized("unknown", "未知")


def gpus_table(gpus: Rows, language: str) -> Iterator[str]:
    rows = [[*_figures(gpu, language), Cell(", ".join(gpu["runs"]))] for gpu in gpus]
    return table(GPU_TITLES, rows, language)


def holders_table(gpus: Rows, language: str) -> Iterator[str]:
    rows = []
    for gpu in gpus:
        card, holders = _figures(gpu, language)[:4], gpu.get("holders")
        for each in holders or ():
            held = size(each["memory_bytes"]) if each["memory_bytes"] else ""
            texts = (
                each["user"],
                each["pid"],
                each["process"] or UNKNOWN.in_language(language),
                held,
                each["run"],
            )
            rows.append([*card, *(Cell(str(text or "")) for text in texts)])
        if not holders:
            is_free = holders is not None and (gpu["memory_bytes"] or 0) < HIDDEN_BYTES
            word = (
                Cell(FREE.in_language(language), "green") if is_free else Cell(UNKNOWN.in_language(language))
            )
            rows.append([*card, word if gpu["up"] and not gpu.get("needs") else Cell(""), *[Cell("")] * 4])
    return table(HOLDER_TITLES, rows, language)


def hours_table(users: Rows, language: str) -> Iterator[str]:
    rows = [
        [Cell(each["user"]), *(Cell(f"{each[key]:.2f}") for key in ("busy_hours", "idle_hours"))]
        for each in users
    ]
    return table(HOUR_TITLES, rows, language)


def _figures(gpu: Mapping[str, Any], language: str) -> list[Cell]:
    is_sound = gpu["up"] and not gpu.get("needs")
    return [
        Cell(str(gpu["index"])),
        Cell(gpu["name"] or "")
        if is_sound
        else Cell(TROUBLES[gpu.get("needs")].in_language(language), "red"),
        *(Cell("" if gpu[name] is None else form.format(gpu[name])) for name, form in FORMATS.items()),
    ]
