"""Expressions that stay right however a run's series arrive. They need no recording rule.

A run on many nodes has series with a `rank` from the exporters that its ranks push to, and copies
without one from every exporter that reads its log directory. Pushed series outrank those copies.
`runs` is always a matcher on the label `run`.
"""

from collections.abc import Callable

from .style import GRAVITY, STATES

ANY_RUN = 'run!=""'
BY_GPU = "by (Hostname, gpu, UUID)"  # MIG and job labels repeat a GPU's series
# When one node fails, the others lose their connection or are stopped.
KNOCK_ON_CAUSES = "none|nccl_timeout|nccl_network|rendezvous|preempted"


def last_seen(selector: str) -> str:
    return f"last_over_time({selector}[$__range])"


def chosen(name: str) -> str:
    """A matcher for a variable with one value. In double quotes, Grafana would escape a `'` wrongly."""
    return f"{name}=`${{{name}:raw}}`"


def unclaimed(expression: str) -> str:
    """Leaves out a pushed run's files, under the name that they have on nodes which only read them."""
    claimed = f'{last_seen("training_claimed_run_info")} unless on (run) training_step{{rank!=""}}'
    return f"(({expression}) unless on (run) ({claimed}))"


def _over_ranks(how: str, pushed: str, read: str) -> str:
    return f"({how} by (run) (max by (run, rank) ({pushed})) or max by (run) ({read}))"


def _selectors(metric: str, runs: str) -> tuple[str, str]:
    return f'training_{metric}{{{runs},rank!=""}}', f'training_{metric}{{{runs},rank=""}}'


def per_run(metric: str, runs: str, how: str = "avg") -> str:
    return _over_ranks(how, *_selectors(metric, runs))


def latest(metric: str, runs: str, how: str = "avg") -> str:
    """Also for a run that has left /metrics, or was backfilled."""
    past = _over_ranks(how, *map(last_seen, _selectors(metric, runs)))
    return f"{per_run(metric, runs, how)} or {past}"


def scalar(runs: str, tags: str) -> str:
    pushed, read = _selectors("scalar", f"{runs},{tags}")
    return f"avg by (run, tag) (max by (run, tag, rank) ({pushed})) or max by (run, tag) ({read})"


def extreme_loss(which: str, runs: str) -> str:
    """`min` or `max`. A backfilled run has every point in place of the extremes."""
    selectors = (f"training_loss_{which}{{{runs}}}", f'training_loss{{{runs},rank=""}}')
    return " or ".join(
        f"{which} by (run) ({which}_over_time({each}[$__rate_interval]))" for each in selectors
    )


def smoothed(metric: str, runs: str, how: str = "avg") -> str:
    """Each point is the mean of the scrapes that it stands for, so a long range shows the trend."""
    return _over_ranks(how, *(f"avg_over_time({each}[$__interval])" for each in _selectors(metric, runs)))


def reward_or_loss(runs: str, value: Callable[[str, str], str] = per_run) -> str:
    """An RL run's loss means nothing. The label `what` says which of the two it is."""
    return " or on (run) ".join(
        f'label_replace({value(each, runs)}, "what", "{each.capitalize()}", "", "")'
        for each in ("reward", "loss")
    )


def score(runs: str) -> str:
    selector = f"training_score{{{runs}}}"
    found = (f"topk by (run) (1, avg by (run, tag) ({each}))" for each in (selector, last_seen(selector)))
    return " or on (run) ".join(found)


# `seen` is `str` for now, or `last_seen` for the last word in the time range.
Seen = Callable[[str], str]


def bystanders(runs: str, seen: Seen = str) -> str:
    """Exporters that only read the files of a run which pushes elsewhere. They guess at its state."""
    ranks = seen(f'training_step{{{runs},rank!=""}}')
    watching = seen(f'training_run_state{{{runs},state="running"}}')
    return f"({watching} and on (run) {ranks} unless on (instance, run) {ranks})"


def _heard(expression: str, runs: str, seen: Seen) -> str:
    """Leaves out the bystanders, and the nodes that the run has outlived."""
    ends, progress = (
        seen(f"training_{each}_timestamp_seconds{{{runs}}}") for each in ("end", "last_progress")
    )
    outlived = f"({ends} + 60 < on (run) group_left () max by (run) ({progress}))"
    return f"({expression}) unless on (instance, run) {bystanders(runs, seen)} unless on (instance, run) {outlived}"


def state(runs: str) -> str:
    """The gravest state of any node, as its number in STATES."""
    numbered = " or ".join(
        f'{number} * training_run_state{{{runs},state="{name}"}}' for number, name in enumerate(STATES, 1)
    )
    return unclaimed(f"max by (run) ({_heard(numbered, runs, str)})")


def cause(runs: str, seen: Seen = str) -> str:
    selectors = (
        seen(f'training_failure_info{{{runs},cause!~"{each}"}}') for each in (KNOCK_ON_CAUSES, "none", "")
    )
    return " or on (run) ".join(f"topk by (run) (1, group by (run, cause) ({each}))" for each in selectors)


def verdict(runs: str, *, past: bool = False) -> str:
    """One series a run. Its value is in GRAVITY, and its label `verdict` names the worst that is known.

    With `past`, a run that has ended and left /metrics keeps its verdict. One that has only gone silent has none.
    """
    ended = _verdict(runs, last_seen)
    over = last_seen(f'training_run_state{{{runs},state=~"finished|ended|failed"}}')
    return unclaimed(
        _verdict(runs, str) + (f" or on (run) ({ended} and on (run) {over} == 1)" if past else "")
    )


def _verdict(runs: str, seen: Seen) -> str:
    def named(gravity: str, series: str, text: str = "", label: str = "run") -> str:
        words = f'"verdict", "{text or gravity}", "{label}", "(.*)"'
        return f"label_replace({GRAVITY[gravity]} * ({series}), {words})"

    def having(state: str) -> str:
        return seen(f'training_run_state{{{runs},state="{state}"}}') + " == 1"

    findings = seen(f'training_finding_health{{{runs},kind!="failure"}}')
    has_loss = " or ".join(seen(f"training_{each}{{{runs}}}") for each in ("loss", "reward"))
    failed = f"({having('failed')}) * on (run) group_left (cause) ({cause(runs, seen)})"
    parts = [
        f"{named('failed', failed, 'failed $1', 'cause')} or on (instance, run) {named('failed', having('failed'))}",
        *(named(each, having(each)) for each in ("stalled", "paused", "ended", "finished")),
        named("critical", f"({findings} == 2) / 2", "critical $1", "kind"),
        named("warning", f"{findings} == 1", "warning $1", "kind"),
        named("well", f"{having('running')} and on (run) ({has_loss})"),
        named("unseen", f"{having('running')} unless on (run) ({has_loss})"),
    ]
    heard = _heard(" or ".join(f"({each})" for each in parts), runs, seen)
    return f"topk by (run) (1, max by (run, verdict) ({heard}))"


def gpu_count(runs: str) -> str:
    return f"count by (run) (group by (run, UUID) (training_run_gpu_info{{{runs}}}))"


def gpu(field: str, gpus: str = "") -> str:
    return f"max {BY_GPU} (DCGM_FI_{field}{{{gpus}}})"


def gpu_memory(gpus: str = "") -> str:
    """As the alerts count it. Under MIG it is the fullest instance's."""
    used, free = (f"DCGM_FI_DEV_FB_{part}{{{gpus}}}" for part in ("USED", "FREE"))
    return f"max {BY_GPU} (100 * {used} / ({used} + {free}))"


def on_host(expression: str, hosts: str = "") -> str:
    """Adds `Hostname`, which of trainmon's own series only one carries."""
    return f"({expression}) * on (instance) group_left (Hostname) topk by (instance) (1, trainmon_build_info{{{hosts}}})"
