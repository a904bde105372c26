"""prometheus_client and curl against a real exporter."""

import gzip
import math
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Enum,
    Gauge,
    Histogram,
    Info,
    Summary,
    delete_from_gateway,
    generate_latest,
    push_to_gateway,
    pushadd_to_gateway,
)
from prometheus_client.parser import text_string_to_metric_families

from trainmon.web.app import MAX_BODY_BYTES

MANUAL = Path(__file__).parents[2] / "docs" / "pushgateway.md"
CUT_GZIP = gzip.compress(b"kept 0.123456789\n")[:-14]  # ends within the number


def gauges(**values):
    registry = CollectorRegistry()
    for name, value in values.items():
        Gauge(name, "A gauge.", registry=registry).set(value)
    return registry


def series(text, job=None):
    """Each sample of a job, with its metric's type and help."""
    return [
        (family.type, family.documentation, sample.name, sample.labels, sample.value)
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.labels.pop("job", None) == job and sample.name != "push_time_seconds"
    ]


def test_every_kind_of_metric_comes_out_as_it_went_in(serve):
    exporter = serve()
    registry = gauges(plain=-1.5e-9, huge=math.inf)
    Counter("batches", 'Two\nlines, a \\ and a ".', ["file"], registry=registry).labels('C:\\n "训"\n').inc(3)
    Histogram("step_seconds", "Steps.", registry=registry).observe(0.3)
    Summary("load_seconds", "Loads.", registry=registry).observe(2)
    Info("model", "The model.", registry=registry).info({"size": "7B"})
    Enum("phase", "The phase.", states=["train", "eval"], registry=registry)

    for job in ("first", "a/b c"):
        push_to_gateway(exporter.url, job, registry)

    scrape = exporter.scrape()
    assert series(scrape, "first") == series(scrape, "a/b c") == series(generate_latest(registry).decode())
    # 3 is advice on style, such as on DCGM's names; 1 is a scrape that cannot be parsed.
    check = subprocess.run(["promtool", "check", "metrics"], input=scrape.encode(), capture_output=True)
    assert check.returncode in (0, 3), check.stderr


def test_put_replaces_post_adds_and_delete_removes_one_group(serve):
    exporter = serve()
    start = time.time()

    def held():
        return {
            (name, *labels.values()): value for _, _, name, labels, value in series(exporter.scrape(), "j")
        }

    push_to_gateway(exporter.url, "j", gauges(a=1, b=2))
    push_to_gateway(exporter.url, "j", gauges(a=9), {"rank": 1})
    pushadd_to_gateway(exporter.url, "j", gauges(b=3, c=4))
    assert held() == {("a",): 1, ("b",): 3, ("c",): 4, ("a", "1"): 9}

    push_to_gateway(exporter.url, "j", gauges(c=5))
    assert held() == {("c",): 5, ("a", "1"): 9}

    delete_from_gateway(exporter.url, "j")
    assert held() == {("a", "1"): 9}
    assert start <= exporter.value("push_time_seconds") <= time.time()
    assert exporter.request("/metrics/job/absent", method="DELETE")[0] == 202


def test_a_gzipped_body_keeps_its_names_and_values(serve):
    exporter = serve()
    body = gzip.compress(b"# TYPE seen counter\nseen 3\ntraining_loss NaN\n")

    assert exporter.request("/metrics/job/a%2Fb%0A", body, "PUT", {"Content-Encoding": "gzip"})[0] == 200

    assert '# TYPE seen counter\nseen{job="a/b\\n"} 3\n' in exporter.scrape()
    assert math.isnan(exporter.value("training_loss"))


def test_a_bad_push_is_told_why_and_changes_nothing(serve):
    exporter = serve()
    push_to_gateway(exporter.url, "j", gauges(kept=1))
    pushed_at = exporter.value("push_time_seconds")

    for path, body, headers, fault in [
        ("job/j", b"kept 2\nbroken one\n", {}, "line 2: the value of broken"),
        ("job/j", b"DCGM_FI_DEV_GPU_TEMP 99\n", {}, "DCGM_FI_DEV_GPU_TEMP is kept"),
        ("job/j/run", b"kept 2\n", {}, "the path must be"),
        ("job/j", b"\x04\x0a\x02up", {"Content-Type": "application/vnd.google.protobuf"}, "protobuf"),
        ("job/j", b"kept 2\n", {"Content-Encoding": "snappy"}, "use gzip"),
        ("job/j", CUT_GZIP, {}, "gzip data is damaged"),
    ]:
        status, text = exporter.request(f"/metrics/{path}", body, "PUT", headers)
        assert (status, fault in text) == (400, True), text

    assert (exporter.value("kept"), exporter.value("push_time_seconds")) == (1, pushed_at)


def test_a_cut_gzip_stream_gives_no_half_number(serve):
    exporter = serve()

    status, _ = exporter.request("/metrics/job/j", CUT_GZIP, "PUT", {"Content-Encoding": "gzip"})

    assert (status, exporter.value("kept")) == (400, None)


def test_the_limit_on_a_body_holds_after_decompression(serve):
    body = gzip.compress(b"x 1" + b" " * MAX_BODY_BYTES)

    assert serve().request("/metrics/job/j", body, "PUT", {"Content-Encoding": "gzip"})[0] == 413


def test_every_method_needs_the_token(serve):
    exporter = serve(env={"TRAINMON_TOKEN": "right"})
    assert exporter.request("/metrics/job/j", b"x 1\n", "PUT", {"Authorization": "Bearer right"})[0] == 200

    for method in ("PUT", "POST", "DELETE"):
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            status, text = exporter.request("/metrics/job/j", b"x 2\n", method, headers)
            assert (status, "TRAINMON_TOKEN" in text) == (401, True)

    assert exporter.value("x") == 1


@pytest.mark.parametrize(
    ("language", "code"),
    re.findall(r"```(\w+)\n(.*?)```", MANUAL.read_text(), re.DOTALL),
    ids=lambda text: text[:6],
)
def test_the_manuals_examples_work(serve, language, code):
    env = {"TRAINMON_TOKEN": "a secret"} if "TRAINMON_TOKEN" in code else {}
    exporter = serve(env=env)
    program = {"python": sys.executable, "sh": "sh"}[language]

    subprocess.run(
        [program, "-c", code.replace(":9400", f":{exporter.port}")], env=os.environ | env, check=True
    )

    assert exporter.value("training_loss", job="sft", run="qwen-sft") == 0.25


@pytest.mark.parametrize("method", ["PUT", "POST"])
def test_a_push_with_no_job_is_told_the_path(serve, method):
    status, text = serve().request("/metrics", b"a 1\n", method)
    assert status == 400
    assert "/metrics/job/JOB" in text
