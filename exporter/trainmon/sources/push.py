"""The client's JSON, checked whole before any of it is used."""

import math
from dataclasses import replace

import msgspec

from trainmon.model.errors import PushError
from trainmon.model.push import MAX_TAG_LENGTH, Push
from trainmon.model.run import run_name
from trainmon.model.secrets import MAX_SETTINGS

MAX_RANK = 1_000_000
MAX_STEP = 2**63 - 1

# Not strict, since JSON can carry NaN and the infinities only as text.
_decoder = msgspec.json.Decoder(Push, strict=False)


def parse_push(body: bytes) -> Push:
    try:
        push = _decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise PushError(str(error)) from None
    _require(bool(run_name(push.run)), "`run` is empty")
    _require(0 < len(push.client) <= 64, "`client` must have 1 to 64 characters")
    _require(0 <= push.rank < MAX_RANK, f"`rank` must be from 0 to {MAX_RANK - 1}")
    _require(0 <= push.first <= MAX_STEP, "`first` is out of range")
    _require(push.total_steps is None or 0 < push.total_steps <= MAX_STEP, "`total_steps` must be positive")
    _require(len(push.config) <= MAX_SETTINGS, f"`config` has over {MAX_SETTINGS} settings")
    _require(len(push.log_dirs) <= 8, "`log_dirs` has over 8 directories")
    _require(len(push.gpus) <= 64 and all(len(gpu) <= 64 for gpu in push.gpus), "`gpus` must hold UUIDs")
    _require(push.process is None or 0 < push.process.pid < 2**31, "`process.pid` is out of range")
    _require(math.isfinite(push.started + push.sent), "`started` and `sent` must be finite")
    for entry in push.entries:
        _require(
            abs(entry.step or 0) <= MAX_STEP and math.isfinite(entry.time), "a step or time is out of range"
        )
        counts = (entry.samples or 0, entry.tokens or 0)
        _require(all(0 <= count < math.inf for count in counts), "`samples` and `tokens` cannot be negative")
    for tag in {tag for entry in push.entries for tag in entry.values}:
        _require(0 < len(tag) <= MAX_TAG_LENGTH, f"a tag must have 1 to {MAX_TAG_LENGTH} characters")
    return replace(push, run=run_name(push.run))


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise PushError(fault)
