"""A name that passes to another run, through the real Prometheus, Alertmanager and relay."""

from contextlib import ExitStack

from support.bots import Bots
from support.exporter import wait_for
from support.programs import need_stack
from support.pushes import Pusher
from support.stack import TIMEOUT, Up, hurried_trainmon

FINISHED = {"outcome": "finished"}


def test_each_end_is_told_once_and_truly(tmp_path):
    need_stack()
    with ExitStack() as held:
        bots = held.enter_context(Bots())
        command = hurried_trainmon(tmp_path / "bundle")
        stack = held.enter_context(Up(tmp_path, "--interval=0.2", env=bots.env("webhook"), trainmon=command))
        stack.wait_until_ready()
        wait_for(lambda: stack.api("alertmanagers")["activeAlertmanagers"], TIMEOUT)
        for name in ("fresh", "resumed"):
            Pusher(stack, name, "first").train(
                range(1, 21), lambda step: "NaN" if step > 15 else 2, end=FINISHED
            )
        wait_for(lambda: len(stack.query("training_end_timestamp_seconds", by="run")) == 2, TIMEOUT)
        fresh, resumed = (Pusher(stack, name, "second") for name in ("fresh", "resumed"))
        fresh.train([1, 2])
        resumed.push()
        wait_for(lambda: "resumed~1" in stack.query("training_end_timestamp_seconds", by="run"), TIMEOUT)
        resumed.train([21, 22])

        def items(word):
            messages = (body for body in bots.bodies["webhook"] if word in body["title"])
            return sorted(
                alert["labels"]["run"].partition("~")[0] for body in messages for alert in body["alerts"]
            )

        wait_for(lambda: len(items("finished")) >= 2, 2 * TIMEOUT)
        fresh.train([3], lambda _: "NaN")
        wait_for(lambda: len(items("is NaN")) >= 3, 2 * TIMEOUT)
        Pusher(stack, "last").train([1], end=FINISHED)
        wait_for(lambda: "last" in items("finished"), 2 * TIMEOUT)
    assert (items("finished"), items("is NaN")) == (
        ["fresh", "last", "resumed"],
        ["fresh", "fresh", "resumed"],
    )
    assert items("but with a problem") == ["fresh", "resumed"]
