"""Several exporters under one real stack, whose servers are killed in turn."""

import time
from contextlib import ExitStack, suppress
from functools import partial

import psutil

from support.bots import Bots
from support.events import EventFile
from support.exporter import request, wait_for
from support.programs import need_stack
from support.pushes import Pusher, api
from support.stack import TIMEOUT, Up, hurried_trainmon

OOM = {"outcome": "failed", "error": "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"}


def titles(bots):
    return sorted(text.split("\n")[0].removeprefix("[trainmon] ") for text in bots.texts["wecom"])


def test_nodes_that_share_a_directory_are_one_run(serve, tmp_path):
    """The stack's own exporter is a head node: it reads the directory, and no rank pushes to it."""
    need_stack()
    shared = tmp_path / "shared"
    options = ("--logdir", shared, "--stall-after", 3)
    nodes = [serve(*options, "--notify=off", f"--hostname=node{number}") for number in range(2)]
    with ExitStack() as held:
        bots = held.enter_context(Bots())
        stack = held.enter_context(
            Up(
                tmp_path,
                *options,
                "--interval=0.2",
                env=bots.env("wecom"),
                trainmon=hurried_trainmon(tmp_path / "b"),
            )
        )
        stack.wait_until_ready()
        listed = ", ".join(f"127.0.0.1:{node.port}" for node in nodes)
        (stack.data_dir / "targets/nodes.yml").write_text(f"\ufeff- targets: [{listed}]\r\n")
        wait_for(lambda: stack.query('sum(up{job="trainmon"})') == {None: 3}, TIMEOUT)
        wait_for(lambda: stack.api("alertmanagers")["activeAlertmanagers"], TIMEOUT)

        claim = [str(shared.resolve() / "out")]
        ranks = [
            Pusher(nodes[rank // 2], "sft", f"c{rank}", rank=rank, total_steps=999, log_dirs=claim)
            for rank in range(4)
        ]
        events = EventFile(shared / "out", time.time()).text("args", '{"max_steps": 999}', time.time())

        def step():
            events.log(ranks[0].sent + 1, time.time(), {"train/loss": 1})
            for rank in ranks:
                rank.train([rank.sent + 1])
            return ranks[0].sent > 5 and stack.query("run:claimed:info", by="run") == {"out": 1}

        def hang():
            for number, rank in enumerate(ranks):
                rank.push(where="train.py:1 in main", waiting=number != 3)
            return stack.query('count(training_run_state{state="stalled"} == 1)') == {None: 3}

        wait_for(step, TIMEOUT)
        wait_for(lambda: hang() and bots.about("stalled"), TIMEOUT)
        assert stack.query('ALERTS{alertname="TrainingStalled"}', by="run") == {"sft": 1}
    assert titles(bots) == ["Training has stalled · sft"]
    assert "Host: node1" in bots.texts["wecom"][0] and "rank 3" in bots.texts["wecom"][0], bots.texts["wecom"]
    # the relay asked that node
    assert "Rank: 3" in bots.texts["wecom"][0] and "train.py:1" in bots.texts["wecom"][0]


def test_each_server_is_killed_and_nothing_is_lost_or_said_twice(tmp_path):
    need_stack()
    with ExitStack() as held:
        bots = held.enter_context(Bots())
        command = hurried_trainmon(tmp_path / "b", keep=("monitor.yml",))
        stack = held.enter_context(Up(tmp_path, "--interval=0.2", env=bots.env("wecom"), trainmon=command))
        stack.wait_until_ready()
        wait_for(lambda: stack.api("alertmanagers")["activeAlertmanagers"], TIMEOUT)
        steady = Pusher(stack, "steady")
        for number, server in enumerate(("serve", "relay", "prometheus.yml", "alertmanager.yml")):
            steady.train([steady.sent + 1])
            Pusher(stack, f"crash{number}").train([1, 2], end=OOM)
            victim = child_running(stack, server)
            victim.kill()
            victim.wait(TIMEOUT)
            wait_for(partial(all_answer, stack), TIMEOUT)
            wait_for(partial(bots.about, f"crash{number}"), 2 * TIMEOUT)
        steady.train([steady.sent + 1], end={"outcome": "finished"})
        bots.wait_about("steady")
        assert api(stack, "run/points", name="steady", tag="loss")["steps"] == [1, 2, 3, 4, 5]
        assert stack.query('training_samples_total{run="steady"}') == {None: 40}
    assert titles(bots) == [
        *(f"Training failed · crash{number}" for number in range(4)),
        "Training finished · steady",
    ]


def all_answer(stack):
    with suppress(OSError):
        paths = {"exporter": "/health", "prometheus": "/-/ready", "alertmanager": "/-/ready"}
        return all(request(stack.url(name) + path)[0] == 200 for name, path in paths.items())


def child_running(stack, word):
    for child in stack.children():
        with suppress(psutil.Error):
            if any(each.endswith(word) for each in child.cmdline()):
                return child
    raise AssertionError(f"no {word}")
