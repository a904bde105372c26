"""A run as it is stored, in MessagePack. The fields of `Run`, of `Pusher` and of the types in them are the format.

A field that is added needs a default, so that the records of every earlier release still open.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import msgpack

from trainmon.detect.same_points import Ends, LossSample
from trainmon.detect.timeout import AdaptiveTimeout, Gaps
from trainmon.model.logs import OUTPUT
from trainmon.model.push_protocol import RunMetadata
from trainmon.model.run import base_name
from trainmon.monitor.options import Options
from trainmon.monitor.run.output import LastLines
from trainmon.monitor.run.pushers import Pusher, Rank
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.scalars import Scalar, Scalars
from trainmon.monitor.run.step_timing import TimeBreakdown

T = TypeVar("T")
LAUNCHER = -1  # A launcher is stored under this rank.
PRINTED = 1_000_000  # Printed points are kept under this rank, which is past any that pushes.


class Stored(NamedTuple):
    id: str
    name: str
    record: bytes
    # Each has its record, and its settings, which change less often.
    pushers: list[tuple[bytes, bytes | None]]


@dataclass
class PusherRecord:
    rank: Rank | None = None
    launcher: Pusher | None = None
    time_spent: TimeBreakdown | None = None  # The rank whose pushes move the run's time keeps a copy.
    earlier: bool = False  # It is of an earlier attempt.


def _reduced(value: object) -> object:
    """These types hold more than is stored: what can be learnt again, or secrets."""
    if isinstance(value, Scalars):
        return value.by_tag
    if isinstance(value, LossSample):
        return value.ends()
    if isinstance(value, AdaptiveTimeout):
        return value.gaps
    assert isinstance(value, LastLines)
    return value.masked()


def rebuilt(options: Options, kind: type, saved: Any) -> object:
    if kind is Scalars:
        scalars = Scalars(options)
        for tag, scalar in msgspec.convert(saved, dict[str, Scalar]).items():
            scalars.admit(tag, scalar)
        return scalars
    if kind is LossSample:
        return LossSample(*msgspec.convert(saved, Ends))
    if kind is AdaptiveTimeout:
        return AdaptiveTimeout(msgspec.convert(saved, Gaps))
    return LastLines(saved.encode())


def encode(value: object) -> bytes:
    try:
        return msgpack.encode(value, enc_hook=_reduced)
    except UnicodeEncodeError:
        # A file's name may be any bytes, such as GBK, which MessagePack's text cannot be.
        plain = msgspec.to_builtins(value, enc_hook=_reduced, builtin_types=[bytes])
        return msgpack.encode(_with_raw_text(plain), enc_hook=lambda raw: raw.ext)


def decode(data: bytes, type: type[T], dec_hook: Callable[[type, Any], object] | None = None) -> T:
    try:
        return msgpack.decode(data, type=type, dec_hook=dec_hook)
    except msgspec.ValidationError:
        return msgspec.convert(decode_plain(data), type, dec_hook=dec_hook)


def decode_plain(data: bytes) -> Any:
    return msgpack.decode(data, ext_hook=lambda _, raw: os.fsdecode(bytes(raw)))


class _RawText:
    """A path may be a dictionary's key, which an `Ext` cannot."""

    def __init__(self, text: str) -> None:
        self.ext = msgpack.Ext(0, os.fsencode(text))


def _with_raw_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {_with_raw_text(key): _with_raw_text(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_with_raw_text, value))
    return _RawText(value) if isinstance(value, str) and not value.isascii() else value


def pusher_record(run: Run, pusher: Pusher) -> bytes:
    details = replace(pusher.details, about=None, stacks="", console="", end=None, collectives=None)
    if not isinstance(pusher, Rank):
        return encode(PusherRecord(launcher=replace(pusher, details=details)))
    spent = run.lifecycle.time_spent if pusher.writer is run.primary else None
    earlier = run.ranks.get(details.rank) is not pusher
    return encode(PusherRecord(replace(pusher, details=details), time_spent=spent, earlier=earlier))


def build_run(stored: Stored, options: Options, now: float) -> Run:
    hook = partial(rebuilt, options)
    run = decode(stored.record, Run, hook).prepare(options, now)
    run.id, run.name, lifecycle = stored.id, stored.name, run.lifecycle
    if lifecycle.state != "stalled":  # The time for which we were away is nobody's silence.
        lifecycle.set_silence(0.0)
    for record, about in stored.pushers:
        _add_pusher(run, decode(record, PusherRecord, hook), decode(about, RunMetadata) if about else None)
    for log in run.logs:
        log.stale = log.run_path != OUTPUT
    run.choose_logs()
    run.follow_plan()
    for rank in run.ranks.values():
        rank.writer.scalars.follow_plan(run.plan, pushed=bool(rank.details.score))
    # The files of a run that was set aside may be its successor's by now.
    run.caught_up = (
        bool(run.pushers) or not run.read_until or (lifecycle.over and base_name(run.name) != run.name)
    )
    return run


def _add_pusher(run: Run, record: PusherRecord, about: RunMetadata | None) -> None:
    pusher, lifecycle = record.rank or record.launcher, run.lifecycle
    assert pusher
    pusher.details = replace(pusher.details, about=about)
    current = not (record.earlier or pusher.details.client in run.retired_clients)
    if not isinstance(pusher, Rank):
        run.launcher = pusher if current else None
        return
    (run.ranks if current else run.earlier_ranks)[pusher.details.rank] = pusher
    # A rank's row may be newer than the run's.
    if current and pusher.last_progress:
        lifecycle.last_progress = max(pusher.last_progress, lifecycle.last_progress or 0)
    if current and record.time_spent and (record.time_spent.until or 0) > (lifecycle.time_spent.until or 0):
        lifecycle.time_spent = record.time_spent
