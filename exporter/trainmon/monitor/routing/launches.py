"""Whether a launch is the next attempt of a run, or another run.

A launch that resumes from a checkpoint is an attempt, and so is a retry after a failure, a stall or a kill.
Any other is a run of its own: after a result, with other settings, or beside a job that is still heard from.
Until that is known it is watched apart, and what it brings is held, to be given again to the earlier run.
"""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal

from trainmon.model.push_protocol import Push
from trainmon.model.run import Setting
from trainmon.monitor.ingest.files import ingest_chunk
from trainmon.monitor.ingest.push import ingest_push
from trainmon.monitor.registry import Registry, client_key
from trainmon.monitor.run.run import Run

Relation = Literal["attempt", "separate"] | None  # None means that it is too early to say.

MAX_HELD = 1000
# These change from launch to launch of one experiment, as `logging_dir` and `--resume last.pt` do.
_OF_THE_LAUNCH = re.compile(
    r"(?i)resum|restore|run_?(?:name|id)|(?:log(?:ging)?|out(?:put)?|save|work)[-_]?(?:dir|path)|ckpt_path"
    r"|(?<![a-z])(?:port|token|time(?:stamp)?|date|host(?:name)?|pid)$"
)


def relation(
    earlier: Run,
    steps: Sequence[int] = (),
    *,
    is_other: bool | None = False,
    resumed: bool = False,
    final: bool = False,
) -> Relation:
    """Judge a launch by its first `steps`, or by its word that it has `resumed`.

    If it `is_other`, as with other settings, it is no retry. With `final`, no more will be known.
    """
    if not has_result(earlier):
        if _may_be_alive(earlier):
            return None
        if is_other is False:
            return "attempt"
    if final and not steps and is_other is False and earlier.lifecycle.failure:
        return "attempt"  # It has died before its first step, and so replaces no result.
    resumes = resumed or _resumes(earlier, steps)
    too_early = resumes is None or (is_other is None and not has_result(earlier))
    return "attempt" if resumes else None if too_early and not final else "separate"


def has_result(run: Run) -> bool:
    """Whether its training is over, so that a launch from scratch is another experiment and no retry."""
    lifecycle = run.lifecycle
    if lifecycle.over:
        broke_off = lifecycle.failure or ("stall" in lifecycle.findings.open and not lifecycle.stopped_by)
        return not broke_off or lifecycle.earlier_finish is not None
    if run.pushers:  # One command may train several times.
        return run.training_over and not (run.launcher and run.launcher.end)
    return run.complete or (run.step is not None and run.step >= (run.total_steps or math.inf))


def have_other_settings(earlier: Mapping[str, Setting], later: Mapping[str, Setting]) -> bool:
    """A setting that only one has may just not be known of the other. A command is known whole."""
    names = (name for name in earlier.keys() & later.keys() if not _OF_THE_LAUNCH.search(name))
    return any(
        _lasting_words(earlier[name]) != _lasting_words(later[name])
        if name == "command"
        else _differ(earlier[name], later[name])
        for name in names
    )


def _lasting_words(command: Setting) -> list[str]:
    """`train.py --resume a.pt -b 8` gives `train.py` and `-b 8`."""
    parts = re.split(r" (?=-|\S+=)", str(command))
    return sorted(each for each in parts if not _OF_THE_LAUNCH.search(re.split("[ =]", each)[0]))


def is_other_job(earlier: Run, pushes: Sequence[Push], *, has_begun: bool) -> bool | None:
    """Compare a launch's pushes with the earlier run's. None means that its settings have yet to come."""
    if earlier.launcher and earlier.launcher.end and earlier.launcher.end.restarts:
        return earlier.launcher.is_later
    known = {
        each.details.launcher: each.details.about for each in reversed(earlier.pushers) if each.details.about
    }
    launcher = earlier.launcher and earlier.launcher.details
    for push in pushes:
        if launcher and launcher.trainer_exited and push.parent == launcher.command:
            return True  # It is the client of the script's next trainer.
        before = known[push.launcher].config if push.launcher in known else {}
        if push.first_launcher or (push.about and have_other_settings(before, push.about.config)):
            return True
    has_told = any(push.about and push.about.config for push in pushes if not push.launcher)
    return None if False in known and known[False].config and not (has_told or has_begun) else False


def settle(registry: Registry, run: Run) -> None:
    """Decide whether a new launch is the next attempt of the run whose name it took. `run` may be either of them."""
    later = run if run.undecided else registry.undecided.get(run.name, run)
    while later.undecided and (earlier := registry.runs.get(later.previous or "")):
        steps = later.primary.opening_steps if later.primary else []
        # A log's launch is undecided only after a result, or if it is no retry.
        is_other: bool | None = not has_result(earlier) or have_other_settings(
            earlier.plan.config, later.plan.config
        )
        if later.pushers:
            is_other = is_other_job(earlier, [each.details for each in later.pushers], has_begun=bool(steps))
        resumed = any(rank.details.resumed for rank in later.ranks.values())
        found = relation(earlier, steps, is_other=is_other, resumed=resumed, final=later.lifecycle.over)
        would_lose = not later.holds_all and (later.lifecycle.over or later.lifecycle.findings.counts)
        if (
            would_lose
            or _is_another_trainer(earlier, later)
            or later.lifecycle.attempt > 1
            or len(later.held) > MAX_HELD
        ):
            found = "separate"
        if found is None or (found == "attempt" and _owes_its_end(earlier, later)):
            return
        held = later.held
        registry.keep_apart(earlier)
        if found == "separate":
            return
        _continue(registry, earlier, later)
        for news, time in held:
            if isinstance(news, Push):
                ingest_push(earlier, news, time, time - news.sent)
            else:
                ingest_chunk(earlier, news, time)
        later = earlier


def _owes_its_end(earlier: Run, later: Run) -> bool:
    """A script may resume its trainer at once, and the news of the crash is then still on its way."""
    before = earlier.launcher
    is_due = before and before.reporting and not before.end and not earlier.lifecycle.over
    return bool(is_due) and bool(later.launcher) and later.command == earlier.command


def _is_another_trainer(earlier: Run, later: Run) -> bool:
    """Each trainer of a script that is run again may resume from a checkpoint of its own."""
    before, now = (run.launcher.details if run.launcher else None for run in (earlier, later))
    if not (before and before.about and before.end and now and now.about and now.first_launcher):
        return False
    options = {name: value for name, value in before.about.config.items() if name != "command"}
    return have_other_settings(options, now.about.config)  # The first trainer's command is its script's.


def _continue(registry: Registry, earlier: Run, later: Run) -> None:
    """The earlier run gets its name back, with the launch's senders and places."""
    if later.pushers:
        earlier.retire_ranks()
        earlier.retire_launcher()
        earlier.relaunch(later.lifecycle.began or later.since)
    for pusher in later.pushers:
        earlier.add_pusher(pusher.details)
        registry.clients[client_key(pusher.details)] = earlier
    for run_path, attachment in [*later.run_paths.items()]:
        registry.attach(earlier, run_path, attachment)
    registry.discard(later, heir=earlier)


def _differ(one: Setting, other: Setting) -> bool:
    with suppress(ValueError):
        return not math.isclose(float(str(one)), float(str(other)))  # A command has `1e-3` for 0.001.
    return str(one) != str(other)


def _may_be_alive(run: Run) -> bool:
    if run.lifecycle.over or run.resources.gone or (run.launcher and run.launcher.end):
        return False
    return any(each.end is None and each.reporting for each in run.pushers)


def _resumes(earlier: Run, steps: Sequence[int]) -> bool | None:
    """A training from scratch logs its first step after about one interval. A resume, at 510 and 520, does not."""
    writer = earlier.primary
    if writer is None or writer.first_step is None:
        return False
    if len(steps) < 2:
        return None
    first, late = steps[0], steps[0] > (writer.first_step + (writer.step or math.inf)) / 2
    # Where steps come at uneven gaps, as in RL, two starts from scratch differ a little.
    return first > max(1, 1.5 * (steps[1] - first)) and (late or first > 2 * writer.first_step)
