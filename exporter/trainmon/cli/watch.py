"""`trainmon watch`: watches a job that already runs."""

import asyncio
import contextlib
import os
import signal
import sys
from dataclasses import replace
from typing import Any

import click
import psutil

from trainmon.app import Exporter
from trainmon.cli.run import (
    END_MESSAGE_SECONDS,
    ENDS,
    REPORTS_TO,
    RunCommand,
    alone,
    exporter_alone,
    wait_for_chats,
)
from trainmon.cli.status import CannotTell
from trainmon.client.exporter_client import ExporterClient
from trainmon.jobs.found import is_wrapped, job_of, ref_of
from trainmon.model.errors import SourceError
from trainmon.model.finding import Localized
from trainmon.model.run import OUTCOMES
from trainmon.model.run_status import Watched, WatchRequest
from trainmon.model.secrets import mask
from trainmon.notify import report
from trainmon.notify.chat_settings import read_chats
from trainmon.notify.job_messages import JobMessages
from trainmon.notify.message import Links, reachable
from trainmon.notify.notifier import Notifier
from trainmon.settings.options import Settings, serve_options
from trainmon.sources.host import jobs
from trainmon.terminal.layout import plain
from trainmon.terminal.run_table import run_notes, runs_table
from trainmon.web.server import ListenError
from trainmon.wrapper.watcher import CannotFollowError, Mirror, Watcher

GONE = Localized("no process has the PID {}", "没有 PID 为 {} 的进程")
NOT_YOURS = Localized(
    "process {} is another user's, and trainmon reads only your own jobs",
    "进程 {} 属于其他用户，trainmon 只读取你自己的任务",
)
WRAPPED = Localized(
    "process {} is under `trainmon run`, which watches it already",
    "进程 {} 由 `trainmon run` 启动，已在监控中",
)
SEVERAL = Localized(
    "process {} is a shell with several programs; give one of their PIDs: {}",
    "进程 {} 是一个 shell，其下有多个程序；请指定其中一个的 PID：{}",
)
WATCHING = Localized("Watching process {}: {}", "正在监控进程 {}：{}")
READS = Localized("Reading {}", "正在读取 {}")
NO_FILE = Localized(
    "Its output goes to no file of its own, so trainmon cannot read a printed loss or the cause of a crash. "
    "It still reports the job's end, and an idle GPU.\n"
    "In tmux, run `tmux pipe-pane -t PANE 'cat >> ~/train.log'`, and then `trainmon watch {} --log ~/train.log`.",
    "它的输出没有写入单独的文件，因此 trainmon 读不到打印的损失和崩溃原因，但仍会报告任务结束和 GPU 空闲。\n"
    "在 tmux 中，可先运行 `tmux pipe-pane -t PANE 'cat >> ~/train.log'`，再运行 `trainmon watch {} --log ~/train.log`。",
)
NO_LOSS_YET = Localized(
    "It shows no loss yet. Python holds printed lines back until it has 8 KB, unless it was started with `-u`.",
    "暂未看到损失值。除非用 `-u` 启动，Python 会攒够 8 KB 才写出打印的内容。",
)
NO_SUCH_LOG = Localized("there is no file {}", "文件 {} 不存在")
NO_CHAT = Localized(
    "No chat is set, so its end is shown only here. See docs/alerts.md.",
    "未配置聊天机器人，任务结束只会显示在这里。参见 docs/chats.zh.md。",
)
MESSAGE_SECONDS = 30.0


@click.command(cls=RunCommand)
@click.argument("pid", type=click.IntRange(1, 2**31 - 1))
@click.option("--name", metavar="RUN", help="The run's name.")
@serve_options
def watch(pid: int, name: str | None, **options: Any) -> None:
    """Watch a job that already runs, until it ends. Exit with 0 if it finished well, and with 1 if not.

    With --log FILE, that file is read as the job's output.
    """
    settings = alone(Settings(**options))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The terminal may be closed.
    try:
        process = _job(pid, settings.language)
        logs = tuple(os.path.realpath(os.path.expanduser(each)) for each in settings.log)
        if missing := next((each for each in logs if not os.path.isfile(each)), None):
            raise CannotTell(NO_SUCH_LOG.in_language(settings.language).format(missing))
        request = WatchRequest(ref_of(process), name or "", logs)
    except psutil.Error:
        raise CannotTell(GONE.in_language(settings.language).format(pid)) from None
    try:
        seen = asyncio.run(_watch(request, replace(settings, log=())))
    except (ListenError, SourceError) as error:
        raise CannotTell(str(error)) from None
    except asyncio.CancelledError:
        sys.exit(128 + signal.SIGTERM)
    if seen is None:
        raise CannotTell(GONE.in_language(settings.language).format(pid))
    _say("", *runs_table([seen.run], settings.language), "", *run_notes(seen.run, settings.language))
    chats = read_chats(os.environ).chats if settings.notify == "direct" else []
    asyncio.run(wait_for_chats(chats, END_MESSAGE_SECONDS, settings.language))
    sys.exit(0 if seen.run.state == "finished" and seen.run.health != "critical" else 1)


def _job(pid: int, language: str) -> psutil.Process:
    """A shell's exit status is not its trainer's, so the program that it runs is watched in its place."""
    if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
        raise psutil.NoSuchProcess(pid)
    if not jobs.is_own(pid):
        raise CannotTell(NOT_YOURS.in_language(language).format(pid))
    found = _programs(pid)
    if len(found) > 1:
        raise CannotTell(SEVERAL.in_language(language).format(pid, ", ".join(map(str, found))))
    process = job_of(found[0] if found else pid)
    if is_wrapped(process):
        raise CannotTell(WRAPPED.in_language(language).format(pid))
    return process


def _programs(pid: int) -> list[int]:
    role = jobs.role_of(jobs.command_of(pid)) if jobs.is_own(pid) else "helper"
    if role == "shell":
        return [each for child in jobs.children_of(pid) for each in _programs(child)]
    return [pid] if role == "program" else []


async def _watch(request: WatchRequest, settings: Settings) -> Watched | None:
    """The exporter reads the job's files if it may. Otherwise one of our own does, and tells the other what it reads."""
    client, before = ExporterClient(token=settings.token), None
    if task := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    if not (fault := await asyncio.to_thread(client.fault)):
        watcher = Watcher(client, request)
        with contextlib.suppress(CannotFollowError):
            return await _follow(watcher, client, settings)
        fault, before = await asyncio.to_thread(client.fault), watcher.seen
    async with exporter_alone(
        settings if fault else replace(settings, notify="off"), listed=bool(fault)
    ) as own:
        if before:  # The job may be gone by now, and its files still tell how it has ended.
            await own.follow(before.job)
        reader = ExporterClient(f"http://{own.address.local}", settings.token)
        return await _follow(Watcher(reader, request), reader if fault else client, settings, own)


async def _follow(
    watcher: Watcher,
    exporter: ExporterClient,
    settings: Settings,
    own: Exporter | None = None,
) -> Watched | None:
    reader, request, language = watcher.exporter, watcher.request, settings.language
    while not (seen := await watcher.ask("PUT")):
        if not jobs.command_of(request.process.pid):
            return None
        await asyncio.sleep(0.2)
    chats = read_chats(os.environ).chats if settings.notify == "direct" else []
    _introduce(seen, mask(exporter.url), language, has_chat=bool(chats) or not own or reader is not exporter)
    mirror = Mirror(exporter, seen) if reader is not exporter else None

    def job() -> dict[str, str]:
        if mirror and (receipt := mirror.sender.receipt):
            return {"name": receipt.run, "command": mirror.sender.details["client"]}
        return {"name": (watcher.seen or seen).run.name}

    is_separate = mirror or not own  # An exporter of our own sends by itself.
    links = Links(settings.public_url or reachable(mask(exporter.url)))
    messages = JobMessages(
        exporter.url,
        exporter.token,
        job,
        Notifier(chats if is_separate else [], language, links, transient=True),
        language,
    )
    sending = asyncio.create_task(messages.follow(settings.digest))
    try:
        await watcher.until_over(mirror.follow if mirror else bool)
        if mirror and own and watcher.seen:
            view = own.monitor.view(watcher.seen.run.name)
            await asyncio.to_thread(mirror.close, watcher.seen, view.own_failure if view else None)
        if is_separate:  # The next command may shut the machine down.
            await messages.wait_until_sent(ENDS, MESSAGE_SECONDS)
    finally:
        if mirror and not mirror.sender.closed:
            mirror.leave()
        sending.cancel()
        await messages.close()
    return watcher.seen


def _introduce(seen: Watched, url: str, language: str, *, has_chat: bool) -> None:
    job, run = seen.job, seen.run
    lines = [WATCHING.in_language(language).format(job.process.pid, job.config.get("command", ""))]
    lines += [READS.in_language(language).format(each) for each in (*job.output_files, *job.directories)]
    if run.step is not None and run.state not in OUTCOMES:
        lines.append(report.progress(run).in_language(language))
    if not job.output_files:
        lines.append(NO_FILE.in_language(language).format(job.process.pid))
    elif run.step is None:
        lines.append(NO_LOSS_YET.in_language(language))
    lines.append(REPORTS_TO.in_language(language).format(name=run.name, url=url))
    _say(*map(plain, lines), *([] if has_chat else [NO_CHAT.in_language(language)]))


def _say(*lines: str) -> None:
    with contextlib.suppress(OSError):  # The terminal may be gone.
        click.echo("\n".join(lines).rstrip())
