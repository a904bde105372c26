"""Each recording of a real H100 gets its verdict from the real exporter, with real processes as its jobs."""

import json
import time

import psutil
import pytest

from support.exporter import trainmon, wait_for
from support.gpus import HANG, dcgm_values
from support.h100 import rows
from support.programs import need_stack
from support.pushes import api
from support.stack import TIMEOUT, Up, hurried_trainmon

USER = psutil.Process().username()


def run_of(exporter, name):
    return next((run for run in api(exporter, "status")["runs"] if run["name"] == name), None)


def finding(exporter, name, kind):
    def found():
        run = run_of(exporter, name)
        return run and next((each for each in run["findings"] if each["kind"] == kind), None)

    return wait_for(found, what=f"{kind} in {name}")


def cause(exporter, name):
    return wait_for(lambda: (run_of(exporter, name) or {}).get("cause"), what=f"{name} to fail")


def on_gpu(exporter, *names):
    for name in names:
        wait_for(lambda name=name: exporter.samples("training_run_gpu_info", run=name), what=name)
        wait_for(lambda name=name: (run_of(exporter, name)["step"] or 0) > 20)


@pytest.mark.parametrize(
    ("name", "pid", "training", "hung", "words"),
    [
        ("idle-hang", 992, (12, 20), (24, 160), "The GPUs are idle."),
        ("spin-hang", 787, (15, 34), (38, 178), "A kernel does not return: its GPUs read 100% but draw 13"),
    ],
)
def test_a_hang_on_ones_own_card(watching, card, jobs, name, pid, training, hung, words):
    exporter, pids = watching(stall_after=3), {}
    pids[pid] = jobs.start("job", "client")
    card.loop(name, *training, pids, until=lambda: on_gpu(exporter, "job"))
    jobs.order("job", "rest")
    card.loop(
        name,
        *hung,
        pids,
        until=lambda: wait_for(lambda: words in finding(exporter, "job", "stall")["message"]),
    )
    assert card.calls()["process_utilization"] == 0  # On a card of one's own it would decide nothing.


def test_healthy_training_and_silent_generation_raise_nothing(watching, card, jobs):
    exporter = watching(stall_after=3)
    pids = dict.fromkeys(
        [*map(int, rows("healthy", 20, 21)[0]["holders"]), 1270], jobs.start("job", "client")
    )
    card.loop("healthy", 15, 40, pids, until=lambda: on_gpu(exporter, "job"))
    jobs.order("job", "rest")
    card.play("generation", 26, 176, pids)
    assert run_of(exporter, "job")["findings"] == []


def test_a_neighbour_hides_no_hang(watching, card, jobs):
    exporter = watching(stall_after=3)
    pids = {1065: jobs.start("a", "client"), 1101: jobs.start("b"), 1200: jobs.start("busy", "client")}
    card.loop("shared-card", 40, 190, pids, until=lambda: on_gpu(exporter, "a", "b", "busy"))
    for name in ("a", "b", "busy"):  # The last one works on, and only prints nothing.
        jobs.order(name, "rest")
    stalls = card.loop(
        "shared-card", 40, 190, pids, until=lambda: [finding(exporter, name, "stall") for name in "ab"]
    )
    assert all("the load there is another job's" in each["message"] for each in stalls)
    assert run_of(exporter, "busy")["findings"] == []


def test_a_starved_loop_waits_for_data(watching, card, jobs):
    exporter = watching(stall_after=3)
    jobs.order("job", "starve")
    pids = {1482: jobs.start("job", "client")}
    card.loop("data-starved", 15, 150, pids, until=lambda: finding(exporter, "job", "data_wait"))


def test_an_out_of_memory_error_gives_three_numbers_and_any_neighbour(watching, card, jobs):
    exporter, neighbour = watching(), psutil.Process()

    def crash(name, recorded, moment, log):
        card.show(rows("out-of-memory", moment, 99)[0], {recorded: jobs.start(name), 2470: neighbour.pid})
        on_gpu(exporter, name)
        jobs.order(name, log)
        assert cause(exporter, name) == "cuda_oom"
        jobs.started[name].wait(30)
        found = finding(exporter, name, "failure")
        assert "nvidia-smi" not in json.dumps(found) and len(found["evidence"]) < 250
        return found

    alone = crash("alone", 2333, 14, "oom.log")
    assert alone["message"].endswith("It asked for 4.50 GiB, with 64.19 MiB free of 79.18 GiB.")
    assert "process" not in str(alone["advice"])
    crowded = crash("crowded", 2517, 46, "oom-neighbour.log")
    named = f"Also on GPU 0: {neighbour.name()} ({USER}, PID {neighbour.pid}) with 73.7 GiB."
    assert crowded["message"].endswith(f"It asked for 96.00 MiB, with 18.62 MiB free of 79.18 GiB. {named}")
    assert named in jobs.output("crowded") and "batch" not in str(crowded["advice"])
    assert crash("jax", 2605, 60, "oom-jax.log")["message"].endswith(
        "149.01 GiB, with 19.2 GiB free of 79.2 GiB."
    )


def test_a_fault_of_the_card_is_one_message_and_blames_no_bystander(watching, card, jobs, bots):
    exporter = watching()
    logs = {
        "plain": "card-fault-bystander.log",
        "nan": "card-fault-after-nan.log",
        "ranks": "card-fault-two-ranks.log",
    }
    pids = {
        1137: jobs.start("plain", wrapper=["--restarts=3"]),
        1146: jobs.start("nan"),
        1470: jobs.start("ranks"),
        1150: jobs.start("pushing", "client"),
        955: jobs.start("asserts", "client"),
    }
    card.play("card-fault", 11, 13, pids)
    on_gpu(exporter, *jobs.started)
    card.fail_driver(HANG)
    jobs.order("asserts", "device-assert.log")
    for name, log in (logs | {"pushing": logs["plain"]}).items():
        jobs.order(name, log)
    assert cause(exporter, "pushing") == "cuda_illegal_access"  # The XIDs are late, so its message waits.
    assert not exporter.samples("training_last_finding_timestamp_seconds", run="pushing", kind="failure")
    card.play("card-fault", 56, 62, pids)
    card.xid(0, 43, 43, 109, *[120] * 160)
    card.fail_driver(None)
    for name in (*logs, "pushing"):
        wait_for(lambda name=name: cause(exporter, name) == "gpu_hardware", what=name)
    assert cause(exporter, "asserts") == "cuda_assert"
    jobs.started["plain"].wait(30)
    assert (jobs.directory / "plain.launches").read_text() == "x"
    assert "not restarted, since its GPU has failed" in run_of(exporter, "plain")["findings"][0]["action"]

    exporter.wait_value(1, "trainmon_gpu_recovery_action", gpu="0", action="reset")
    wait_for(lambda: dcgm_values(exporter, 0).get("FB_USED") == 0)
    values = dcgm_values(exporter, 0)
    assert (values["GPU_TEMP"], values["POWER_USAGE"], "GPU_UTIL" in values) == (38, 143.945, False)
    assert [exporter.value("trainmon_gpu_up", gpu=gpu) for gpu in "01"] == [0, 1]
    assert "needs a reset" in trainmon("gpus", env=jobs.env).stdout

    bots.wait_about("hardware fault")
    jobs.order("next", "card-fault-next-job.log")
    jobs.start("next")
    assert cause(exporter, "next") == "gpu_hardware"
    jobs.started["next"].wait(30)
    assert "GPU 0 has failed with XID 109, 120." in jobs.output("next")
    exporter.stop()  # It sends what is still being gathered.
    (fault,) = bots.about("[trainmon] A GPU had a hardware fault")
    assert all(f"{name} (failed" in fault for name in (*logs, "pushing")) and "asserts" not in fault
    assert "XID 109, 120" in fault and "not to blame" in fault and "-r -i 0" in fault and "Also:" not in fault
    others = sorted(
        text.split("\n")[0] for text in bots.texts["wecom"] if text != fault and "is NaN" not in text
    )
    assert others == ["[trainmon] Training failed · asserts", "[trainmon] Training failed · next"]


def test_a_jobs_own_xids_and_another_cards_fault_leave_its_cause(watching, card, jobs):
    exporter = watching()
    card.set(0, processes=[(jobs.start("job"), 2**30)])
    on_gpu(exporter, "job")
    card.xid(0, 13, 31, 43)
    card.xid(1, 79)
    jobs.order("job", "card-fault-bystander.log")
    jobs.started["job"].wait(30)
    assert cause(exporter, "job") == "cuda_illegal_access"


def test_a_job_alone_hears_of_its_own_card_only(card, jobs, bots):
    card.set(
        0,
        processes=[(jobs.start("job", wrapper=["--interval=0.1"], env=card.env | bots.env("wecom")), 2**30)],
    )
    url = jobs.output("job").split("itself: ")[1].split("/monitor")[0]
    wait_for(lambda: '"run":"job"' in trainmon("gpus", "--json", f"--url={url}").stdout)
    card.xid(1, 79)
    time.sleep(0.5)
    card.xid(0, 48)
    jobs.order("job", "card-fault-bystander.log")
    jobs.started["job"].wait(30)
    (text,) = bots.texts["wecom"]
    assert "GPU 0 has failed with XID 48." in text and "It has hit job (failed" in text
    assert "gpu_hardware" in jobs.output("job")


def test_through_prometheus_a_fault_is_one_message_too(card, bots, jobs, tmp_path):
    """Three rules about the card and one for each run fire, and the relay makes one message of them."""
    need_stack()
    command, env = hurried_trainmon(tmp_path / "bundle"), card.env | bots.env("wecom")
    with Up(tmp_path, "--interval=0.2", env=env, trainmon=command) as stack:
        stack.wait_until_ready()
        starting = trainmon("doctor", f"--listen=127.0.0.1:{stack.ports['exporter']}", f"--data-dir={stack.data_dir}",
                            f"--prometheus-port={stack.ports['prometheus']}", env={"TRAINMON_URL": ""}).stdout  # fmt: skip
        assert "alerts go to: 1" in starting and "list the exporter under" not in starting
        jobs.env = {"TRAINMON_URL": stack.url("exporter")}
        pids = {1137: jobs.start("a"), 1146: jobs.start("b", "client")}
        card.play("card-fault", 11, 13, pids)
        wait_for(lambda: stack.api("alertmanagers")["activeAlertmanagers"], TIMEOUT)
        wait_for(lambda: stack.query("count(training_run_gpu_info)") == {None: 2}, TIMEOUT)
        card.xid(0, 43, 109, 120)
        card.play("card-fault", 56, 62, pids)
        for name in "ab":
            jobs.order(name, "card-fault-bystander.log")

        def has_heard_all():
            path = next(stack.data_dir.rglob("relay.json"), None)
            names = (
                [each["labels"]["alertname"] for each in json.loads(path.read_text())["announced"]]
                if path
                else []
            )
            return names.count("TrainingFailed") == 2 and {"GpuSeriousXid", "GpuLost"} <= {*names}

        wait_for(has_heard_all, TIMEOUT)
        bots.wait_about("hardware fault")
        jobs.close()
    (text,) = bots.texts["wecom"]
    assert "It has hit a (" in text and ", b (" in text and "XID 109, 120" in text
