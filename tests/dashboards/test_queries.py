"""Every query on a real Prometheus: fed by the demo, and by series written for a day when nothing else ran."""

import math
import time
from urllib.parse import parse_qs, urlsplit

import pytest
from pytest import approx

from support.dashboards import NAMES, Prometheus, Span, load, panels, queries, unanswered
from support.demo_views import push_a_loss_without_a_run, wait_until_all_answer
from support.exporter import TRAINMON, wait_for
from support.grafana_reader import need_grafana_code, read
from support.programs import need_stack
from support.stack import Up
from trainmon.model.run import STATES
from trainmon.notify.alert import Alert
from trainmon.notify.message import Links
from trainmon.sources import prometheus_api

END = (time.time() - 86400) // 60 * 60
OLD = END - 4 * 86400
PAST = Span(END - 3600, END)
WIDE = "llm/qwen2.5 (微调) a+b's \\d"
NODES = ("a:9400", "b:9400", "reader:9400")


def test_the_dashboards_on_the_real_stack(tmp_path):
    """One test, so that the workers of a parallel run do not each start a stack."""
    need_stack()
    need_grafana_code()
    # `Up` names the command `up`; the demo takes the same options.
    as_demo = ["sh", "-c", 'python=$1; shift 4; exec "$python" -m trainmon demo "$@"', "sh", *TRAINMON]
    with Up(tmp_path, "--stall-after=5", "--interval=0.5", trainmon=as_demo) as stack:
        stack.wait_until_ready()
        push_a_loss_without_a_run(stack.url("exporter"))
        prometheus = Prometheus(stack.url("prometheus"))
        prometheus_api.Prometheus(stack.url("prometheus")).write(list(yesterday()))

        check_a_run_on_many_nodes(prometheus)
        check_health(prometheus)
        check_an_rl_run_and_its_waits(prometheus)
        check_a_link_the_next_morning(prometheus)
        check_last_weeks_runs(prometheus)
        check_that_nothing_unknown_is_green(prometheus)
        check_a_backfilled_run(prometheus)
        check_claimed_files(prometheus)
        check_names_in_variables(prometheus)
        check_gpus_and_time(prometheus)
        check_that_a_broken_query_is_noticed(prometheus)
        wait_until_all_answer(prometheus, timeout=120)
        check_the_demo(prometheus)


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
        holder = {
            "instance": own["instance"],
            "UUID": card["UUID"],
            "gpu": card["gpu"],
            "user": f"user{rank // 3}",
        }
        yield series("trainmon_gpu_process_memory_bytes", 2**30, process="python", run=WIDE, **holder)
        for activity, rate in (("busy", rank < 3), ("idle", rank == 3)):
            labels, points = series("trainmon_gpu_user_seconds_total", rate, activity=activity, **holder)
            yield labels, [(moment, rate * (moment - points[0][0]) / 1000) for moment, _ in points]
        if rank % 2 == 0:
            yield series("trainmon_build_info", 1, instance=own["instance"], Hostname=card["Hostname"])
        for job in ("1", "2"):  # each job repeats a GPU's series
            yield series("DCGM_FI_DEV_GPU_UTIL", 0 if rank == 3 else 90, hpc_job=job, **card)
            yield series("DCGM_FI_DEV_FB_USED", 300, hpc_job=job, **card)
            yield series("DCGM_FI_DEV_FB_FREE", 100, hpc_job=job, **card)
    for node in NODES:
        own, reads = {"run": WIDE, "instance": node}, node == NODES[2]
        yield from state(WIDE, node, "stalled" if reads else "running")
        yield series("training_tokens_per_second", 7000, **own)
        yield series("training_run_info", 1, user="ada", **own, **({} if reads else {"batch_size": "32"}))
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

    # One trains on with a NaN loss, one is well, and of one no loss is seen.
    for name, loss in (("nan", math.nan), ("well", 1.2341), ("blind", None)):
        own = {"run": name, "instance": NODES[0]}
        yield from state(name, NODES[0], "running")
        yield series("training_step", 60, **own)
        yield series("training_finding_health", 2 * (name == "nan"), kind="non_finite", **own)
        if loss:
            yield series("training_loss", loss, **own)
    for name, value in {"eta_seconds": 47 * 3600, "learning_rate": 1.9999999494757503e-5}.items():
        yield series(f"training_{name}", value, run="well", instance=NODES[0])

    own = {"run": "grpo", "instance": NODES[0]}
    yield from state("grpo", NODES[0], "running")
    yield series("training_finding_health", 1, kind="straggler", **own)
    yield series("training_finding_active", 1, kind="straggler", **own)
    for rank, waits in (("0", (0.02, 0.6)), ("1", (0.5, 0.1))):
        values = {
            "step": 7,
            "loss": 0,
            "reward": 0.41,
            "mfu": 0.3,
            "data_wait_ratio": waits[0],
            "peer_wait_ratio": waits[1],
        }
        yield from (series(f"training_{name}", value, rank=rank, **own) for name, value in values.items())

    # These ended five days ago, and have left /metrics. The first trained for half an hour.
    for name, end, best in (
        ("old a", "finished", 1.2341),
        ("old b", "finished", 1.2262),
        ("old crash", "failed", None),
    ):
        own = {"run": name, "instance": NODES[0], "until": OLD}
        yield from (series("training_run_state", each == end, state=each, **own) for each in STATES)
        yield series("training_run_info", 1, **own)
        yield (
            series("training_best_eval_loss", best, **own)
            if best
            else series("training_failure_info", 1, cause="cuda_oom", **own)
        )
    for name, value in (("step", lambda second: second), ("loss", lambda second: 2 - second / 1800)):
        points = [(int(1000 * (OLD - 1800 + second)), value(second)) for second in range(0, 1801, 5)]
        yield {"__name__": f"training_{name}", "run": "old a", "instance": NODES[0]}, points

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
    assert run("Loss against time A") == run("Loss or reward against step B") == {WIDE: 2.5}
    assert run("Loss against time C") == {WIDE: 8}
    assert run("Step A") == run("Loss or reward against step A") == {WIDE: 500}
    assert run("Samples a second A") == run("Throughput A") == {WIDE: 400}
    assert run("Tokens a second A") == {WIDE: 7000}  # from the files, which three nodes read
    assert run("Findings A") == run("annotation Critical findings") == {}
    assert len(run("GPU memory A", by="UUID")) == 4
    assert view(prometheus, "overview")(column("overview", "Runs", "GPUs")) == {WIDE: 4}
    assert view(prometheus, "compare")("Settings and best results A", by="batch_size") == {"32": 1}


def tile(content):
    (only,) = content
    return only["text"], only["colour"]


def cells(table, *columns):
    return [tuple(row[name]["text"] for name in columns) for row in table["rows"]]


def check_health(prometheus):
    overview = read("overview", prometheus, PAST)
    assert tile(overview["Worst run"]) == ("GPU memory ran out", "dark-red")
    assert (tile(overview["Runs in trouble"]), tile(overview["Running"])[0]) == (("2", "red"), "6")
    rows = cells(overview["Runs"], "Run", "Health", "Finding", "Loss")
    assert rows[:3] == [
        ("broken", "Failed", "GPU memory ran out", "-"),
        ("nan", "Critical", "NaN or Inf", "NaN"),
        ("grpo", "Warning", "Slow rank", "0"),
    ]
    assert set(rows[3:5]) == {(name, "Running, no loss seen", "-", "-") for name in ("blind", "moved")}
    assert set(rows[5:]) == {("well", "Healthy", "-", "1.2341"), (WIDE, "Healthy", "-", "2.5")}
    assert dict(cells(overview["Runs"], "Run", "User"))[WIDE] == "ada"
    green = {row["Run"]["text"] for row in overview["Runs"]["rows"] if "green" in str(row)}
    assert green == {"well", WIDE}
    widths = overview["Runs"]["widths"]
    assert widths["Run"] == {"pixels": 230, "wraps": True}
    assert sum(each["pixels"] for each in widths.values()) <= 1450
    assert "job nameless" in [curve["name"] for curve in overview["Loss"]]
    assert cells(overview["Firing alerts"], "Severity", "Problem") == [("critical", "Mine")]

    nan, well = (read("run", prometheus, PAST, run=name) for name in ("nan", "well"))
    assert (tile(nan["Health"]), tile(nan["Loss or reward"])) == (("NaN or Inf", "red"), ("NaN", "red"))
    assert (tile(well["Health"]), tile(well["Loss or reward"])[0]) == (("Healthy", "green"), "1.2341")
    assert tile(well["Time left"])[0] == "1 day, 23 hours"
    assert set(well["Learning rate"][1]["texts"]) == {"2.00e-5"}
    assert view(prometheus, "run")("Health A") == {"broken": 9}  # It opens on the run that is worst off.


def check_an_rl_run_and_its_waits(prometheus):
    run = read("run", prometheus, PAST, run="grpo")
    assert (run["Loss or reward"][0]["name"], tile(run["Loss or reward"])[0]) == ("Reward", "0.41")
    assert (tile(run["Data wait"])[0], tile(run["Suspect rank"])[0]) == ("50%", "1: slow")
    assert {text for curve in run["Loss or reward against step"][1:] for text in curve["texts"]} == {"0.41"}
    assert all(run[title] for title in ("Reward", "MFU", "Waiting for data", "Waiting for peers"))


def check_a_link_the_next_morning(prometheus):
    link = Links(None, "http://grafana").to([Alert({"run": "old crash"})], (OLD - 600, OLD - 300))
    asked = {name: values[0] for name, values in parse_qs(urlsplit(link).query).items()}
    for span in (Span(int(asked["from"]) / 1000, int(asked["to"]) / 1000), Span(END - 7 * 86400, END)):
        assert tile(read("run", prometheus, span, run=asked["var-run"])["Health"]) == (
            "GPU memory ran out",
            "dark-red",
        )
    # A run that only fell silent is not called healthy on old evidence.
    assert (
        tile(read("run", prometheus, Span(END - 3600, END + 3600), run="well")["Health"])[0]
        == "Not watched now"
    )


def check_last_weeks_runs(prometheus):
    assert load("compare")["time"]["from"] == "now-7d"
    compare = read("compare", prometheus, Span(END - 7 * 86400, END))
    rows = cells(compare["Settings and best results"], "Run", "Health", "Best eval loss")
    assert rows[1:3] == [("old b", "Finished", "1.2262"), ("old a", "Finished", "1.2341")]
    assert ("old crash", "GPU memory ran out", "-") in rows[3:] and len({row[0] for row in rows}) == len(rows)
    assert len(next(curve["texts"] for curve in compare["Loss"] if curve["name"] == "old a")) >= 30


def check_that_nothing_unknown_is_green(prometheus):
    for name in NAMES:
        content = read(name, prometheus, Span(END - 20 * 86400, END - 20 * 86400 + 3600))
        assert [title for title, each in content.items() if "green" in str(each)] == []
        if name == "overview":
            assert tile(content["Critical alerts"])[0] == "No exporter is reporting"


def check_the_demo(prometheus):
    def runs():
        content = read("overview", prometheus, Span(time.time() - 900, time.time()))
        return content if cells(content["Runs"], "Health")[:2] == [("Failed",), ("Stalled",)] else None

    overview, span = wait_for(runs, timeout=120), Span(time.time() - 900, time.time())
    assert cells(overview["Runs"], "Run", "Finding")[:2] == [
        ("demo/crash", "GPU memory ran out"),
        ("demo/hang", "-"),
    ]
    # On a busy machine it really does slow down, which is a warning.
    assert dict(cells(overview["Runs"], "Run", "Health"))["demo/healthy"] in ("Healthy", "Warning")
    assert ("Training failed", "demo/crash") in cells(overview["Firing alerts"], "Problem", "Run")
    assert all(text.endswith("ago") for (text,) in cells(overview["Firing alerts"], "Since"))
    colours = {curve["colour"] for curve in overview["GPU memory"] if curve["name"] != "Time"}
    assert len(colours) == 8 and colours.isdisjoint({"green", "orange", "red"})
    assert len(overview["Every GPU"]["rows"]) == 8
    xids = read("gpus", prometheus, span)["XIDs"]
    assert (cells(xids, "GPU")[0], xids["widths"]["Advice"]["wraps"]) == (("7",), True)
    run = read("run", prometheus, span, run="demo/healthy")
    assert run["Score"][0]["name"] == "eval_loss" and tile(run["Goodput"])[0].endswith("%")
    assert [curve["name"] for curve in run["Loss or reward against step"]] == [
        "step",
        "train",
        "eval",
        "highest",
        "lowest",
    ]
    assert "demo/healthy" in dict(
        cells(read("cluster", prometheus, span)["Where each run's time went"], "Run", "Training")
    )


def check_a_backfilled_run(prometheus):
    name = "llm/qwen2x5 微调 aab's 1"
    run, compare = view(prometheus, "run", run=name), view(prometheus, "compare", run=name)
    assert run("Step A") == run("Loss or reward against step A") == {name: 80}
    assert (
        run("Loss or reward against step B")
        == run("Loss or reward against step D")
        == compare("Loss B")
        == {name: 0.5}
    )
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
    gpus = view(prometheus, "gpus")
    assert gpus("GPU-hours by user A", by="user") == approx({"user0": 0.5, "user1": 0}, rel=0.03)
    assert gpus("GPU-hours by user B", by="user") == approx({"user0": 0, "user1": 1 / 6}, rel=0.03)
    assert view(prometheus, "gpus", host="b", gpu="1")("Holders A", by="user") == {"user1": 2**30}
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
