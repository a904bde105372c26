"""Looking at an exporter's runs, and at what it has sent."""

from support.exporter import wait_for
from support.pushes import api
from trainmon.storage import records


def healths(exporter):
    return {run["name"]: run["health"] for run in api(exporter, "overview")["runs"]}


def states(exporter):
    return {run["name"]: run["state"] for run in api(exporter, "overview")["runs"]}


def wait_states(exporter, expected):
    try:
        wait_for(lambda: states(exporter) == expected, timeout=60)
    except AssertionError:
        assert states(exporter) == expected, states(exporter)


def messages(exporter, bots):
    """Stop the exporter, which then sends all that it holds back, and return each message by its title."""
    exporter.stop()
    texts = bots.texts["wecom"]
    by_title = {text.split("\n")[0].removeprefix("[trainmon] "): text for text in texts}
    assert len(by_title) == len(texts), texts
    return by_title


def restored(run, now):
    """Return the run as the next start of the exporter would build it from the history."""
    pushers = [(records.pusher_record(run, each), None) for each in run.pushers]
    return records.build_run(records.Stored(run.id, run.name, records.encode(run), pushers), run.options, now)
