"""Expressions that stay right however a run's series arrive. They need no recording rule.

A run on many nodes has series with a `rank` from the exporters that its ranks push to, and copies
without one from every exporter that reads its log directory. Pushed series outrank those copies.
`runs` is always a matcher on the label `run`.
"""

from .style import STATES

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


def bystanders(runs: str) -> str:
    """Exporters that only read the files of a run which pushes elsewhere. They guess at its state."""
    ranks = f'training_step{{{runs},rank!=""}}'
    return f'(training_run_state{{{runs},state="running"}} and on (run) {ranks} unless on (instance, run) {ranks})'


def state(runs: str) -> str:
    """The gravest state of any node, as its number in STATES. A node that the run has outlived has no say."""
    numbered = " or ".join(
        f'{number} * training_run_state{{{runs},state="{name}"}}' for number, name in enumerate(STATES, 1)
    )
    outlived = (
        f"(training_end_timestamp_seconds{{{runs}}} + 60 < on (run) group_left ()"
        f" max by (run) (training_last_progress_timestamp_seconds{{{runs}}}))"
    )
    heard = f"({numbered}) unless on (instance, run) {bystanders(runs)} unless on (instance, run) {outlived}"
    return unclaimed(f"max by (run) ({heard})")


def cause(runs: str, *, past: bool = False) -> str:
    selectors = [f'training_failure_info{{{runs},cause!~"{each}"}}' for each in (KNOCK_ON_CAUSES, "none", "")]
    selectors += map(last_seen, selectors.copy()) if past else ()
    return " or on (run) ".join(f"topk by (run) (1, group by (run, cause) ({each}))" for each in selectors)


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
