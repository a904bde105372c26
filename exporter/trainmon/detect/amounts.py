"""Durations and sizes, formatted for people."""

from trainmon.model.finding import Localized


def duration(seconds: float) -> Localized:
    if seconds < 120:
        return Localized(f"{seconds:.0f} s", f"{seconds:.0f} 秒")
    if seconds < 2 * 3600:
        return Localized(f"{seconds / 60:.0f} min", f"{seconds / 60:.0f} 分钟")
    return Localized(f"{seconds / 3600:.1f} h", f"{seconds / 3600:.1f} 小时")


def size(count: float) -> str:
    return f"{count / 2**20:.0f} MiB" if count < 2**30 else f"{count / 2**30:.1f} GiB"
