"""What it takes for every query of every dashboard to have data, given the demo."""

import time

from prometheus_client import CollectorRegistry, Gauge, push_to_gateway

from support.dashboards import NAMES, Span, load, unanswered

# The demo has no RL run, no logged MFU, no waits and no stragglers. Those queries are tried on written series.
NOT_IN_THE_DEMO = {
    "Reward A",
    "Reward B",
    "MFU A",
    "Data wait A",
    "Waiting for data A",
    "Waiting for peers A",
}
# No one run has a cause of failure, a suspect rank and a time left.
VIEWS = {"run": [{"run": f"demo/{name}"} for name in ("spike", "hang", "crash")]}


def push_a_loss_without_a_run(exporter):
    registry = CollectorRegistry()
    Gauge("training_loss", "Loss.", registry=registry).set(0.25)
    push_to_gateway(exporter, job="nameless", registry=registry)


def wait_until_all_answer(prometheus, timeout, read=load):
    """Each place must have data once: the demo's troubles come and go."""
    deadline, waiting = time.monotonic() + timeout, dict.fromkeys(NAMES)
    while waiting:
        span = Span(time.time() - 900, time.time())
        for name, before in list(waiting.items()):
            empty = unanswered(read(name), prometheus, span, VIEWS.get(name, [{}]))
            waiting[name] = empty - NOT_IN_THE_DEMO if before is None else empty & before
        waiting = {name: empty for name, empty in waiting.items() if empty}
        assert not waiting or time.monotonic() < deadline, f"no data for {waiting}"
        time.sleep(2 if waiting else 0)
