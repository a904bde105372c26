"""The path and the text format, read on their own."""

import contextlib
import math
import random

import pytest
from prometheus_client import CollectorRegistry, Gauge, generate_latest, push_to_gateway

from trainmon.model.errors import PushError
from trainmon.model.pushgateway_limits import MAX_LABELS, MAX_LENGTH, MAX_SERIES
from trainmon.sources.pushgateway import MAX_LINE_LENGTH, MAX_LINES, parse_group, parse_samples

CLEAN = (
    "# HELP wait_seconds Time in the café's queue.\n"
    "# TYPE wait_seconds histogram\n"
    'wait_seconds_bucket{le="0.5",stage="a b"} 1\n'
    'wait_seconds_bucket{le="+Inf",stage="a b"} 2\n'
    'wait_seconds_sum{stage="a b"} 1.5\n'
    'wait_seconds_count{stage="a b"} 2\n'
    "batches 7\n"
)


def parse(text):
    return parse_samples(text.encode(), {"job": "j"})


def awkward_text(rng):
    return "".join(rng.choices('ab n\\"\n\r\t{},=#/%+.?é训\u2028', k=rng.randrange(8)))


@pytest.mark.parametrize(
    ("path", "labels"),
    [
        ("job/sft", {"job": "sft"}),
        ("job/sft/", {"job": "sft"}),
        ("job/a+b/run/x%2Fy%20z", {"job": "a+b", "run": "x/y z"}),
        ("job@base64/YS9i/run@base64/Pz8_Pg", {"job": "a/b", "run": "???>"}),
        ("job/j/run%40base64/YQ%3D%3D/rank@base64/=", {"job": "j", "run": "a", "rank": ""}),
    ],
)
def test_a_path_gives_its_labels(path, labels):
    assert parse_group(path) == labels


@pytest.mark.parametrize(
    ("path", "fault"),
    [
        ("job/", "the path must be"),
        ("run/r/job/j", "the path must be"),
        ("job/j/run", "the path must be"),
        ("job/j/run//rank/0", "the path must be"),
        ("job@base64/=", "job's name is empty"),
        ("job/j/job/k", "job is given twice"),
        ("job/j/__name__/up", "not a label name"),
        ("job/j/run@base64/a!b", "base64"),
        ("job/%ff", "not UTF-8"),
    ],
)
def test_a_bad_path_is_refused(path, fault):
    with pytest.raises(PushError, match=fault):
        parse_group(path)


def test_a_histograms_samples_belong_to_one_metric():
    assert [(s.metric.name, s.metric.type, s.suffix, s.value) for s in parse(CLEAN)] == [
        ("wait_seconds", "histogram", "_bucket", 1),
        ("wait_seconds", "histogram", "_bucket", 2),
        ("wait_seconds", "histogram", "_sum", 1.5),
        ("wait_seconds", "histogram", "_count", 2),
        ("batches", "untyped", "", 7),
    ]


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", " \n\n\t# a remark\n  "),
        CLEAN.replace("{", " { ").replace("=", " = ").replace("} ", ", }\t"),
    ],
)
def test_a_body_as_people_save_or_type_it_reads_like_a_clean_one(variant):
    assert parse(variant) == parse(CLEAN)


@pytest.mark.parametrize(
    ("text", "value"), [("-1.5E-3", -0.0015), (".5", 0.5), ("5.", 5), ("+Inf", math.inf)]
)
def test_numbers(text, value):
    assert parse(f"x {text}")[0].value == value


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("a 1\nb\n", "line 2: b has no value"),
        ("a 0,5\n", "line 1: the value of a, '0,5', is not a number"),
        ("a 1_000\n", "not a number"),
        ("a 1 1700000000000\n", "no timestamp"),
        ("train/loss 1\n", "'train/loss' is not a metric name"),
        ('{"a.b"} 1\n', "not a metric name"),
        ("a{b=c} 1\n", 'expected label="value"'),
        ('a{b="c" 1\n', 'expected label="value"'),
        ('a{b="1",b="2"} 1\n', "label b is given twice"),
        ('a{__name__="up"} 1\n', "not a label name"),
        ('a{b=""} 1\n\na 2\n', "line 3: a is given twice"),
        ('a{job="x"} 1\na{job="y"} 2\n', "line 2: a is given twice"),
        ("# TYPE a guage\n", "'guage' is not one of"),
        ("a 1\n# TYPE a gauge\n", "line 2: 'a' is already untyped"),
        ("# TYPE a histogram\na 1\n", "end in _bucket"),
        ("# TYPE a histogram\na_bucket 1\n", "label 'le'"),
        ('# TYPE a summary\na{quantile="high"} 1\n', "label 'quantile'"),
        ("# HELP a Text.# TYPE a gaugea 1", "--data-binary"),
    ],
)
def test_a_bad_body_is_refused_with_the_fault(body, fault):
    with pytest.raises(PushError, match=fault):
        parse(body)


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_another_encoding_is_named_as_the_fault(encoding):
    with pytest.raises(PushError, match="line 1: not UTF-8"):
        parse_samples(CLEAN.encode(encoding), {"job": "j"})


@pytest.mark.parametrize(
    ("body_of", "limit"),
    [
        (lambda n: "a{" + "".join(f'l{i}="v",' for i in range(n - 1)) + "} 1", MAX_LABELS),
        (lambda n: 'a{b="' + "v" * n + '"} 1', MAX_LENGTH),
        (lambda n: "a" * n + " 1", MAX_LENGTH),
        (lambda n: "".join(f"a{i} 1\n" for i in range(n)), MAX_SERIES),
        (lambda n: "a 1" + "\n" * n, MAX_LINES),
        (lambda n: "a" + "1".rjust(n - 1), MAX_LINE_LENGTH),
    ],
)
def test_a_limit_is_reached_but_not_passed(body_of, limit):
    assert parse(body_of(limit))
    with pytest.raises(PushError, match=f"than {limit:,}"):
        parse(body_of(limit + 1))


def test_whatever_the_client_writes_is_read_back():
    rng = random.Random(1)
    for _ in range(300):
        text, value = awkward_text(rng), rng.uniform(-1, 1) * 10 ** rng.randint(-30, 30)
        registry = CollectorRegistry()
        Gauge("x", f"<{text}>", ["tag"], registry=registry).labels(text).set(value)
        [sample] = parse_samples(generate_latest(registry), {})
        assert (sample.metric.help, sample.labels, sample.value) == (f"<{text}>", {"tag": text}, value)


def test_whatever_group_the_client_names_is_read_back():
    rng = random.Random(2)
    groups = []

    def read_path(url, **_):
        return lambda: groups.append(parse_group(url.partition("/metrics/")[2]))

    for _ in range(300):
        job, run = "j" + awkward_text(rng), awkward_text(rng)
        push_to_gateway("127.0.0.1", job, CollectorRegistry(), {"run": run}, handler=read_path)
        assert groups.pop() == {"job": job, "run": run}


def test_a_damaged_body_raises_nothing_but_a_push_error():
    rng = random.Random(3)
    accepted = 0
    for _ in range(3000):
        body = bytearray(CLEAN.encode())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(body))
            body[at : at + rng.randrange(4)] = rng.choices(b'\0\xff \n\\"{}=,#_e1', k=rng.randrange(3))
        with contextlib.suppress(PushError):
            accepted += bool(parse_samples(bytes(body), {"job": "j"}))
    assert 0 < accepted < 3000
