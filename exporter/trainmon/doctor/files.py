"""The checks of the directories and files that the settings name."""

import contextlib
import glob
import os
import time
from collections.abc import Iterator
from pathlib import Path

from trainmon.doctor.verdict import Verdict, note, ok, problem
from trainmon.model.errors import SourceError
from trainmon.model.finding import Localized
from trainmon.model.translations import translated
from trainmon.monitor.monitor import Monitor
from trainmon.monitor.options import Options
from trainmon.notify.targets import read_targets
from trainmon.settings.options import Settings
from trainmon.sources.gpu.hpc_jobs import poll_jobs
from trainmon.sources.logs.directory import LogDirectory
from trainmon.sources.logs.formats import is_log
from trainmon.sources.logs.tree import Tree

MAX_LISTED = 10
READING_SECONDS = 3.0
ACCESS_FIX = Localized(
    "let this user read it, or run trainmon as its owner (TRAINMON_USER under compose)",
    "请给当前用户读取权限，或以其属主的身份运行 trainmon（compose 下用 TRAINMON_USER）",
)
NO_LOSS_YET = Localized("It has logged no loss so far.", "目前尚未记录损失。")
SEVERAL_LOSSES = Localized("Several metrics could be the loss.", "有多个指标可能是损失。")


def check_files(settings: Settings) -> Iterator[Verdict]:
    if not settings.logdir:
        yield note(
            "no log directory is watched, so runs must push; name one with --logdir",
            "没有监控任何日志目录，训练任务只能主动推送；可用 --logdir 指定目录",
        )
    for root in settings.logdir:
        yield from _log_directory(root)
    for pattern in settings.log:
        path = os.path.expanduser(pattern)
        found = set(filter(os.path.isfile, (path, *glob.glob(path, recursive=True))))
        if unreadable := sorted(each for each in found if not os.access(each, os.R_OK)):
            yield _unreadable(f"cannot read {unreadable[0]}", f"无法读取 {unreadable[0]}")
        else:
            yield (ok if found else note)(
                f"files that match --log {pattern}: {len(found)}",
                f"与 --log {pattern} 匹配的文件有 {len(found)} 个",
            )
    yield _data_directory(settings.data_dir.absolute())
    for fault in read_targets(settings.data_dir.absolute() / "targets")[1]:
        yield problem(f"a targets file is not used: {fault}", f"有一个 targets 文件未被使用：{fault}")
    if jobs := settings.hpc_job_mapping_dir:
        count = len(next(poll_jobs(jobs)))
        yield ok(f"job files in {jobs}: {count}", f"{jobs} 中有 {count} 个作业文件")


def _unreadable(en: str, zh: str, *details: Localized) -> Verdict:
    return problem(f"{en}; {ACCESS_FIX.en}", f"{zh}；{ACCESS_FIX.zh}", *details)


def _log_directory(root: Path) -> Iterator[Verdict]:
    tree = Tree(str(root))
    try:
        tree.scan(time.time())
    except FileNotFoundError:
        yield problem(
            f"{root} does not exist; correct --logdir, or create it",
            f"{root} 不存在；请改正 --logdir，或创建该目录",
        )
        return
    except OSError as error:
        yield _unreadable(*translated(f"cannot read {root}: {error.strerror}"))
        return
    unreadable = sorted(
        {*tree.unreadable, *(file for file in tree.files if not os.access(root / file, os.R_OK))}
    )
    if unreadable:
        paths = (Localized(path, path) for path in unreadable[:MAX_LISTED])
        yield _unreadable(f"a part of {root} cannot be read", f"{root} 中有一部分无法读取", *paths)
    if times := [state.modified for file, state in tree.files.items() if is_log(os.path.basename(file))]:
        newest = time.strftime("%Y-%m-%d %H:%M", time.localtime(max(times)))
        yield ok(
            f"log files in {root}: {len(times)}, last written {newest}",
            f"{root} 中有 {len(times)} 个日志文件，最近写入于 {newest}",
        )
    if runs := _newest_runs(root):
        yield ok(f"the newest runs in {root}", f"{root} 中最新的训练任务", *runs)
    elif not (times or unreadable):
        yield note(
            f"{root} holds no training logs yet; is it where the trainer writes?",
            f"{root} 中还没有训练日志；训练程序是写到这里吗？",
        )


def _newest_runs(root: Path) -> tuple[Localized, ...]:
    """Say where the loss of each comes from."""
    monitor = Monitor(Options(), time.time())
    with contextlib.suppress(SourceError):  # What cannot be read has been named.
        for update in LogDirectory(root).poll(READING_SECONDS):
            monitor.ingest_logs(update, time.time())
    runs = sorted(monitor.views(), key=lambda run: -(run.last_progress or 0))[:MAX_LISTED]
    notes = (
        (run.name, run.loss_note or (SEVERAL_LOSSES if run.status().ambiguous.get("loss") else NO_LOSS_YET))
        for run in runs
    )
    return tuple(Localized(f"{name}: {words.en}", f"{name}：{words.zh}") for name, words in notes)


def _data_directory(path: Path) -> Verdict:
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    if os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK):
        return ok(f"trainmon can keep its own files in {path}", f"trainmon 可以把自己的文件保存在 {path}")
    return problem(
        f"cannot write in {path}; choose another directory with --data-dir",
        f"无法写入 {path}；请用 --data-dir 另选一个目录",
    )
