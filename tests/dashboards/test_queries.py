"""Every query on a real Prometheus: fed by the demo, and by series written for a day when nothing else ran."""

import time

import pytest
from pytest import approx

from support.dashboards import Prometheus, Span, load, panels, queries, unanswered
from support.demo_views import push_a_loss_without_a_run, wait_until_all_answer
from support.exporter import TRAINMON
from support.programs import need_stack
from support.stack import Up
from trainmon.model.run import STATES
from trainmon.sources import prometheus_api

END = (time.time() - 86400) // 60 * 60
PAST = Span(END - 3600, END)
WIDE = "llm/qwen2.5 (微调) a+b's \\d"
NODES = ("a:9400", "b:9400", "reader:9400")


def test_the_dashboards_on_the_real_stack(tmp_path):
    """One test, so that the workers of a parallel run do not each start a stack."""
    need_stack()
    # `Up` names the command `up`; the demo takes the same options.
    as_demo = ["sh", "-c", 'python=$1; shift 4; exec "$python" -m trainmon demo "$@"', "sh", *TRAINMON]
    with Up(tmp_path, "--stall-after=5", "--interval=0.5", trainmon=as_demo) as stack:
        stack.wait_until_ready()
        push_a_loss_without_a_run(stack.url("exporter"))
        prometheus = Prometheus(stack.url("prometheus"))
        prometheus_api.Prometheus(stack.url("prometheus")).write(list(yesterday()))

        check_a_run_on_many_nodes(prometheus)
        check_states(prometheus)
        check_a_backfilled_run(prometheus)
        check_claimed_files(prometheus)
        check_names_in_variables(prometheus)
        check_gpus_and_time(prometheus)
        check_that_a_broken_query_is_noticed(prometheus)
        wait_until_all_answer(prometheus, timeout=120)


def series(name, value, *, until=END, **labels):
    """Ten minutes of one value."""
    return {"__name__": name, **labels}, [
        (int(1000 * moment), value) for moment in range(int(until) - 600, int(until) + 1, 15)
    ]


def state(run, instance, name):
    return (
        series("training_run_state", each == name, run=run, instance=instance, state=each) for each in STATES
    )


def yesterday():
    # Four ranks on two nodes. All three nodes read the run's files, and the one with no rank thinks it stalled.
    for rank in range(4):
        own = {"run": WIDE, "instance": NODES[rank // 2], "rank": str(rank)}
        for name, value in {
            "loss": 1 + rank,
            "step": 500,
            "samples_per_second": 100,
            "loss_max": 5 + rank,
        }.items():
            yield series(f"training_{name}", value, **own)
        yield series("training_scalar", rank, tag="aux/损失 (x.y)", **own)
        yield series("training_run_gpu_info", 1, UUID=f"GPU-{rank}", **own)
        card = {
            "UUID": f"GPU-{rank}",
            "Hostname": own["instance"][0],
            "instance": own["instance"],
            "gpu": str(rank % 2),
        }
        for job in ("1", "2"):  # each job repeats a GPU's series
            yield series("DCGM_FI_DEV_GPU_UTIL", 0 if rank == 3 else 90, hpc_job=job, **card)
            yield series("DCGM_FI_DEV_FB_USED", 300, hpc_job=job, **card)
            yield series("DCGM_FI_DEV_FB_FREE", 100, hpc_job=job, **card)
    for node in NODES:
        own, reads = {"run": WIDE, "instance": node}, node == NODES[2]
        yield from state(WIDE, node, "stalled" if reads else "running")
        yield series("training_tokens_per_second", 7000, **own)
        yield series("training_run_info", 1, **own, **({} if reads else {"batch_size": "32"}))
        yield series("training_time_seconds_total", 2700, activity="training", **own)
        yield series("training_time_seconds_total", 9000 if reads else 900, activity="stalled", **own)
    for name, value in {"loss": 9, "step": 490, "samples_per_second": 400}.items():
        yield series(f"training_{name}", value, run=WIDE, instance=NODES[2])
    yield series(
        "training_last_finding_timestamp_seconds",
        END - 5,
        run=WIDE,
        instance=NODES[2],
        kind="stall",
        severity="critical",
    )

    # Its files also have a name of their own on a node that only reads them.
    copy = {"run": "out", "instance": NODES[2]}
    yield series("training_claimed_run_info", 1, run="out", by=WIDE, instance=NODES[0])
    yield from state("out", NODES[2], "stalled")
    yield series("training_time_seconds_total", 9000, activity="stalled", **copy)
    for name in ("loss", "step", "samples_per_second", "best_eval_loss"):
        yield series(f"training_{name}", 9, **copy)
    yield series("training_run_info", 1, batch_size="64", **copy)

    # One run failed on a node and took the other down. Another failed, and goes on elsewhere.
    for node, cause in zip(NODES, ("nccl_timeout", "cuda_oom"), strict=False):
        yield from state("broken", node, "failed")
        yield series("training_failure_info", 1, run="broken", instance=node, cause=cause)
    yield from state("moved", NODES[0], "failed")
    yield series("training_end_timestamp_seconds", END - 300, run="moved", instance=NODES[0])
    yield from state("moved", NODES[1], "running")
    yield series("training_last_progress_timestamp_seconds", END - 1, run="moved", instance=NODES[1])

    # Backfilled and long over, under a name that the wide run's would match if it were not escaped.
    for name, value in {"loss": 0.5, "step": 80, "eval_loss": 0.7}.items():
        yield series(
            f"training_{name}", value, until=END - 1800, run="llm/qwen2x5 微调 aab's 1", instance=NODES[0]
        )
    yield series("training_loss", 3, job="nameless")
    for name in ("Heartbeat", "GpuMemoryOnlyCache", "TrainingCutOff", "Mine"):
        yield series("ALERTS", 1, alertname=name, alertstate="firing")


def view(prometheus, name, **chosen):
    """Gives a place's last values, by one label."""
    asked = {query.place: query for query in queries(load(name), prometheus, PAST, **chosen)}

    def shown(place, by="run"):
        answer = prometheus.answer(asked[place])
        values = {
            each["metric"].get(by): float((each.get("value") or each["values"][-1])[1]) for each in answer
        }
        assert len(values) == len(answer), answer
        return values

    return shown


def column(name, title, heading):
    """The place of the query behind a table's column."""
    (panel,) = (each for each in panels(load(name)) if each["title"] == title)
    names = panel["transformations"][-1]["options"]["renameByName"]
    return f"{title} {next(field for field in names if names[field] == heading).partition('#')[2] or 'A'}"


def check_a_run_on_many_nodes(prometheus):
    run = view(prometheus, "run", run=WIDE)
    assert run("Loss against time A") == run("Loss against step B") == {WIDE: 2.5}
    assert run("Loss against time C") == {WIDE: 8}
    assert run("Step A") == run("Loss against step A") == {WIDE: 500}
    assert run("Samples a second A") == run("Throughput A") == {WIDE: 400}
    assert run("Tokens a second A") == {WIDE: 7000}  # from the files, which three nodes read
    assert run("Findings A") == run("annotation Critical findings") == {}
    assert len(run("GPU memory A", by="UUID")) == 4
    assert view(prometheus, "overview")(column("overview", "Runs", "GPUs")) == {WIDE: 4}
    assert view(prometheus, "compare")("Settings and best results A", by="batch_size") == {"32": 1}


def check_states(prometheus):
    overview = view(prometheus, "overview")
    words = panels(load("run"))[0]["fieldConfig"]["defaults"]["mappings"][0]["options"]
    states = {
        run: words[f"{number:.0f}"]["text"]
        for run, number in overview(column("overview", "Runs", "State")).items()
    }
    assert states == {WIDE: "running", "broken": "failed", "moved": "running"}
    assert (overview("Runs in trouble A"), overview("Running A")) == ({None: 1}, {None: 2})
    assert overview("Runs A", by="cause") == {"cuda_oom": 1}
    # and no row for the loss without a run
    assert overview(column("overview", "Runs", "Loss")) == {WIDE: 2.5}
    assert overview("Loss B", by="job") == {"nameless": 3}
    assert overview("Firing alerts A", by="alertname") == {"Mine": 3}


def check_a_backfilled_run(prometheus):
    name = "llm/qwen2x5 微调 aab's 1"
    run, compare = view(prometheus, "run", run=name), view(prometheus, "compare", run=name)
    assert run("Step A") == run("Loss against step A") == {name: 80}
    assert run("Loss against step B") == run("Loss against step D") == compare("Loss B") == {name: 0.5}
    assert compare(column("compare", "Settings and best results", "Best eval loss")) == {name: 0.7}


def check_claimed_files(prometheus):
    for name in ("overview", "compare", "cluster"):
        for query in queries(load(name), prometheus, PAST):
            if not query.place.startswith("variable"):
                assert "out" not in {each["metric"].get("run") for each in prometheus.answer(query)}, (
                    query.place
                )


def check_names_in_variables(prometheus):
    for chosen in (WIDE, [WIDE, "broken"]):
        assert view(prometheus, "compare", run=chosen)("Loss B") == {WIDE: 2.5}
    tag = "aux/损失 (x.y)"
    assert view(prometheus, "run", run=WIDE, tag=tag)("Any scalar A", by="tag") == {tag: 1.5}
    assert view(prometheus, "compare", run=WIDE, tag=tag)("Scalar: $tag B") == {WIDE: 1.5}


def check_gpus_and_time(prometheus):
    assert view(prometheus, "gpus", host="b", gpu="1")("GPU memory A", by="UUID") == {"GPU-3": 75}
    assert view(prometheus, "overview")("Idle for five minutes A", by="UUID") == {"GPU-3": 300}
    cluster = view(prometheus, "cluster")
    assert cluster("Hosts by utilisation A", by="mean") == {"90": 90, "45": 45}
    assert cluster("Ranks by utilisation A", by="row")[f"{WIDE} rank 3 on b"] == 0
    assert cluster("Time spent training A") == {None: 0.75}
    assert cluster("GPU-hours lost to stalls A") == {None: 1}  # four GPUs for a quarter of an hour
    assert cluster("GPU-hours idle A") == {None: approx(1 / 6, rel=0.02)}  # one for ten minutes


def check_that_a_broken_query_is_noticed(prometheus):
    dashboard = load("run")
    dashboard["panels"] = [panel for panel in panels(dashboard) if panel["title"] == "Step"]
    (target,) = dashboard["panels"][0]["targets"]
    assert "Step A" not in unanswered(dashboard, prometheus, PAST, [{"run": WIDE}])
    target["expr"] = "training_steps{run=`${run:raw}`}"
    assert "Step A" in unanswered(dashboard, prometheus, PAST, [{"run": WIDE}])
    target["expr"] = "rate(training_step)"
    with pytest.raises(AssertionError, match=r"Step A.*range vector"):
        unanswered(dashboard, prometheus, PAST, [{"run": WIDE}])
