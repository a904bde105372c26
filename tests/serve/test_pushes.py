import base64
import json
import time

import pytest

import trainmon


def body(**fields):
    now = time.time()
    entries = [{"step": 1, "time": now, "values": {"loss": 2.0}, "samples": 8}]
    push = {"run": "r", "client": "c", "started": now, "sent": now, "entries": entries}
    return json.dumps(push | fields).encode()


def test_a_run_from_start_to_finish(serve, monkeypatch):
    exporter = serve()
    monkeypatch.setenv("TRAINMON_URL", exporter.url)
    with trainmon.init(run="qwen 微调", total_steps=10) as run:
        for step in range(1, 6):
            run.log({"loss": 1 / step, "lr": 0.1, "epoch": step / 4}, step=step, samples=32, tokens=100)
        exporter.wait_value(5, "training_step", run="qwen 微调", rank="0")
        expected = {"loss": 0.2, "learning_rate": 0.1, "epoch_progress": 0.25, "progress_ratio": 0.5}
        expected |= {"samples_total": 160, "tokens_total": 500, "planned_steps": 10}
        assert {name: exporter.value(f"training_{name}") for name in expected} == expected
        assert exporter.value("training_run_state", state="running") == 1
        assert exporter.value("training_eval_loss") is None
    assert exporter.value("training_run_state", state="finished") == 1
    assert exporter.value("training_end_timestamp_seconds") == pytest.approx(time.time(), abs=30)
    assert exporter.value("training_samples_per_second") is None


def test_a_push_sent_twice_counts_once(serve):
    exporter = serve()
    push = body()
    assert [exporter.request("/api/push", push)[0] for _ in range(2)] == [200, 200]
    assert exporter.value("training_samples_total") == 8


def test_a_bad_push_names_its_fault_and_changes_nothing(serve):
    exporter = serve()
    good = {"step": 1, "time": 1, "values": {"loss": 1}}
    for push, fault in [
        (b"{", "truncated"),
        (b"\xff", "malformed"),
        (body(run=" "), "`run` is empty"),
        (body(rank=-1), "`rank`"),
        (body(sent="nan"), "finite"),
        (body(own_since={"/runs/a": "inf"}), "finite"),
        (body(activity=[0, "nan"]), "finite"),
        (body(entries=[good, good | {"values": {"loss": "high"}}]), "$.entries[1].values"),
        (body(entries=[good, good | {"samples": -1}]), "negative"),
        (body(entries=[good, good | {"values": {"x" * 2000: 1}}]), "a metric name must have"),
    ]:
        status, text = exporter.request("/api/push", push)
        assert (status, fault in text) == (400, True), text
    assert "training_" not in exporter.scrape()


def test_the_token_guards_pushes_and_leaves_metrics_open(serve, monkeypatch, caplog):
    exporter = serve(env={"TRAINMON_TOKEN": "s3cret", "TRAINMON_BIND": "0.0.0.0"})
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic !"}):
        status, text = exporter.request("/api/push", body(), headers=headers)
        assert (status, "Set TRAINMON_TOKEN" in text) == (401, True)
    basic = "Basic " + base64.b64encode(b"me:s3cret").decode()
    assert exporter.request("/api/push", body(), headers={"Authorization": basic})[0] == 200

    monkeypatch.setenv("TRAINMON_URL", exporter.url)
    with trainmon.init(run="without") as run:
        run.log({"loss": 1})
    assert "Set TRAINMON_TOKEN" in caplog.text
    monkeypatch.setenv("TRAINMON_TOKEN", "s3cret")
    with trainmon.init(run="with") as run:
        run.log({"loss": 1})
    assert {each.labels["run"] for each in exporter.samples("training_loss")} == {"r", "with"}


def test_off_loopback_every_route_but_the_open_ones_needs_the_token(serve):
    exporter = serve(env={"TRAINMON_TOKEN": "s3cret", "TRAINMON_BIND": "0.0.0.0"})
    pages = ["/monitor", "/monitor/main.js", "/api/runs", "/api/overview", "/api/gpus", "/a-later-route"]
    pages += [f"/api/run{part}?name=r" for part in ("", "/points", "/csv", "/text", "/histogram", "/image")]
    writes = [(method, "/metrics/job/a") for method in ("PUT", "POST", "DELETE")] + [
        ("PUT", "/api/run/notes")
    ]
    for method, path in [("GET", page) for page in pages] + writes:
        assert exporter.request(path, method=method)[0] == 401, path
    assert exporter.request("/metrics", b"x 1\n")[0] == 400  # open, but it names no group


def test_a_widened_exporter_with_no_token_takes_no_pushes(serve):
    exporter = serve(env={"TRAINMON_BIND": "0.0.0.0"})
    status, text = exporter.request("/api/push", body())
    assert (status, "set TRAINMON_TOKEN for it" in text) == (401, True)
    assert "TRAINMON_BIND" in text and "TRAINMON_BIND=0.0.0.0" in exporter.output
    assert exporter.request("/metrics", headers={"Host": "node1.cluster.example"})[0] == 200


def test_a_page_that_hides_its_site_cannot_push_at_the_defaults(serve):
    exporter = serve()
    for origin in ("null", "file://", ""):
        for path, data in (("/api/push", body()), ("/metrics/job/a", b"x 1\n")):
            assert exporter.request(path, data, headers={"Origin": origin})[0] == 403


def test_another_sites_page_can_neither_push_nor_read(serve):
    exporter = serve("--public-url", "https://proxy.example")
    assert exporter.request("/api/push", body(), headers={"Origin": "https://site.example"})[0] == 403
    assert exporter.request("/api/push", body(), headers={"Origin": "null"})[0] == 403
    assert exporter.request("/metrics", headers={"Host": "site.example:9400"})[0] == 403
    for host in ("localhost:8000", "exporter:9400", "[::1]:9400", "host.docker.internal", "proxy.example"):
        assert exporter.request("/metrics", headers={"Host": host})[0] == 200
