"""The client's JSON, checked whole before any of it is used."""

import math
from dataclasses import replace

import msgspec

from trainmon.model.diagnosis import MAX_KNOWN_ERROR_LENGTH, MAX_TRACEBACK_LENGTH, MAX_WHERE_LENGTH
from trainmon.model.errors import PushError
from trainmon.model.push_protocol import (
    MAX_COLLECTIVES,
    MAX_EARLIER,
    MAX_LINEAGE,
    MAX_LOG_DIRS,
    MAX_LOG_FILES,
    MAX_PHASE_LENGTH,
    MAX_STEP,
    MAX_TAG_LENGTH,
    MAX_TEXT_LENGTH,
    Push,
    RunMetadata,
)
from trainmon.model.run import MAX_RUN_TAG_LENGTH, MAX_RUN_TAGS, run_name
from trainmon.model.secrets import MAX_SETTINGS, safe_settings, safe_tag

MAX_RANK = 1_000_000
MAX_PATH_LENGTH = 4096

# Not strict, since JSON can carry NaN and the infinities only as text.
_decoder = msgspec.json.Decoder(Push, strict=False)


def parse_push(body: bytes) -> Push:
    try:
        push = _decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise PushError(str(error)) from None
    name = run_name(push.run)
    _require(bool(name), "`run` is empty")
    _require(0 < len(push.client) <= 64, "`client` must have 1 to 64 characters")
    _require(0 <= push.rank < MAX_RANK, f"`rank` must be from 0 to {MAX_RANK - 1}")
    memory, diagnosis = vars(push.memory).values() if push.memory else (), push.end and push.end.diagnosis
    for count in (push.first, push.dropped, *memory, (diagnosis.rank or 0) if diagnosis else 0):
        _require(0 <= count <= MAX_STEP, "a count or a size is out of range")
    if diagnosis:
        _require(not (diagnosis.fault or diagnosis.room), "`fault` and `room` are the exporter's to find")
        _require(len(diagnosis.where) <= MAX_WHERE_LENGTH, "`where` is too long")
        _require(len(diagnosis.traceback) <= MAX_TRACEBACK_LENGTH, "`traceback` is too long")
        _require(
            len(str((diagnosis.library, diagnosis.versions))) <= MAX_PATH_LENGTH, "`versions` is too long"
        )
        _require(len(diagnosis.known_error) <= MAX_KNOWN_ERROR_LENGTH, "`known_error` is too long")
    _require(push.total_steps is None or 0 < push.total_steps <= MAX_STEP, "`total_steps` must be positive")
    _require(len(push.earlier_trainings) <= MAX_EARLIER, "`earlier_trainings` is too long")
    _require(len(push.log_files) <= MAX_LOG_FILES, "`log_files` is too long")
    _require(len(push.log_dirs) <= MAX_LOG_DIRS, f"`log_dirs` has over {MAX_LOG_DIRS} directories")
    _require(len(push.nearby_dirs) <= MAX_LOG_DIRS, f"`nearby_dirs` has over {MAX_LOG_DIRS} directories")
    paths = (*push.log_dirs, *push.nearby_dirs, *push.earlier_trainings, *push.log_files, push.origin)
    for text in (
        *paths,
        push.host,
        push.user,
        push.where,
        push.parent,
        push.first_launcher,
        push.job,
        push.score,
    ):
        _require(
            len(text) <= MAX_PATH_LENGTH and "\0" not in text, "a path or a name is too long, or holds NUL"
        )
    for text in (push.stacks, push.console, push.end.error if push.end else ""):
        _require(
            len(text) <= MAX_TEXT_LENGTH,
            f"`stacks`, `console` and `error` may have {MAX_TEXT_LENGTH} characters",
        )
    for phase in {push.phase, *(entry.phase for entry in push.entries)}:
        _require(len(phase) <= MAX_PHASE_LENGTH, f"a phase may have {MAX_PHASE_LENGTH} characters")
    _require(
        len(push.collectives or ()) <= MAX_COLLECTIVES, f"`collectives` may have {MAX_COLLECTIVES} entries"
    )
    _require(
        len(str((push.collectives, push.setup, push.script, push.covered, push.checkpoint, push.sweep)))
        <= MAX_TEXT_LENGTH,
        "`collectives` or `setup` is too large",
    )
    numbers = (
        push.world,
        *push.looks,
        *(each.number for each in push.collectives or ()),
        push.data_wait or 0,
        *((push.checkpoint.step or 0, push.checkpoint.time or 0) if push.checkpoint else ()),
    )
    _require(all(0 <= each <= MAX_STEP for each in numbers), "a count or a time is out of range")
    _require(len(push.gpus) <= 64 and all(len(gpu) <= 64 for gpu in push.gpus), "`gpus` must hold UUIDs")
    _require(len(push.lineage) <= MAX_LINEAGE, f"`lineage` may have {MAX_LINEAGE} processes")
    pids = [*push.lineage, push.trainer_pid or 1, push.process.pid if push.process else 1]
    _require(all(0 < pid < 2**31 for pid in pids), "a PID is out of range")
    times = (push.started, push.sent, push.told_until, *push.own_since.values())
    _require(all(map(math.isfinite, times)), "`started`, `sent` and the other times must be finite")
    _require(all(map(math.isfinite, push.activity or ())), "`activity` must be finite")
    for entry in push.entries:
        _require(
            abs(entry.step or 0) <= MAX_STEP and math.isfinite(entry.time), "a step or time is out of range"
        )
        if event := entry.event:
            _require(
                abs(event.step or 0) <= MAX_STEP and len(str(event)) <= MAX_TEXT_LENGTH,
                "an event is too large",
            )
        counts = (entry.samples or 0, entry.tokens or 0)
        _require(all(0 <= count < math.inf for count in counts), "`samples` and `tokens` cannot be negative")
    for tag in {tag for entry in push.entries for tag in entry.values}:
        _require(0 < len(tag) <= MAX_TAG_LENGTH, f"a metric name must have 1 to {MAX_TAG_LENGTH} characters")
    if name == push.run and not push.about:
        return push  # Most pushes need no copy.
    about = push.about and checked_about(push.about)
    about = about and replace(about, tags=[*dict.fromkeys(map(safe_tag, about.tags))])
    return replace(push, run=name, about=about)


def checked_about(about: RunMetadata) -> RunMetadata:
    _require(len(about.config) <= MAX_SETTINGS, f"`config` has over {MAX_SETTINGS} settings")
    _require(len(about.tags) <= MAX_RUN_TAGS, f"a run may have {MAX_RUN_TAGS} tags")
    for tag in about.tags:
        _require(
            0 < len(tag) <= MAX_RUN_TAG_LENGTH, f"a run's tag must have 1 to {MAX_RUN_TAG_LENGTH} characters"
        )
    _require(
        len(about.description) <= MAX_TEXT_LENGTH, f"a description may have {MAX_TEXT_LENGTH} characters"
    )
    return RunMetadata(safe_settings(about.config), list(dict.fromkeys(about.tags)), about.description)


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise PushError(fault)
