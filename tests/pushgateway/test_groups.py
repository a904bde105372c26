"""What groups may hold, alone and side by side."""

import pytest

from trainmon.model.errors import PushError
from trainmon.model.metrics import MEASUREMENTS
from trainmon.model.pushgateway_limits import MAX_LENGTH, MAX_SERIES, MAX_TEXT
from trainmon.monitor.pushgateway_store import PUSH_TIME, PushedGroups
from trainmon.sources.pushgateway import parse_group, parse_samples


def push(store, path, body, now=1):
    labels = parse_group(path)
    store(labels, parse_samples(body.encode(), labels), now)


def lines(count):
    return "".join(f"m{number} 1\n" for number in range(count))


@pytest.fixture
def groups():
    groups = PushedGroups()
    push(groups.put, "job/a", '# TYPE size gauge\nsize{rank="0"} 1\n# TYPE wait summary\nwait_count 2\n')
    return groups


@pytest.mark.parametrize("method", ["put", "post"])
@pytest.mark.parametrize(
    ("path", "body", "fault"),
    [
        (
            "job/b",
            "# TYPE size counter\nsize 1\n",
            r"size \(counter\) clashes with size \(gauge\) in the group",
        ),
        ("job/b", "wait_sum 1\n", r"clashes with wait \(summary\)"),
        ("job/a", "h_sum 1\n# TYPE h histogram\nh_count 1\n", "in this group"),
        ("job/a/rank/0", '# TYPE size gauge\nsize{extra=""} 5\n', "already has size"),
        ("job/a", "# TYPE training_loss counter\ntraining_loss 1\n", "is a gauge in trainmon"),
        ("job/a", "# TYPE training_loss summary\ntraining_loss_sum 1\n", "is a gauge in trainmon"),
        ("job/trainmon", "x 1\n", "job name"),
        ("job/trainmon-relay", "x 1\n", "job name"),
        ("job@base64/dHJhaW5tb24", "x 1\n", "job name"),
        *[
            ("job/a", f"{name} 1\n", f"the name {name} is kept")
            for name in [
                "DCGM_FI_DEV_GPU_TEMP",
                "dcgm_gpu_temp",
                "trainmon_source_up",
                "up",
                "ALERTS_FOR_STATE",
                "scrape_duration_seconds",
                "push_time_seconds",
                "training_run_state",
                "training_findings_total",
                "training_failure_info",
                "run:finding:episode",
            ]
        ],
    ],
)
def test_a_refused_push_changes_nothing(groups, method, path, body, fault):
    before = list(groups.samples())
    with pytest.raises(PushError, match=fault):
        push(getattr(groups, method), path, "harmless 1\n" + body, now=2)
    assert list(groups.samples()) == before


def test_a_post_cannot_clash_with_what_it_keeps_but_a_put_keeps_nothing(groups):
    with pytest.raises(PushError, match="in this group"):
        push(groups.post, "job/a", "wait_count 1\n")
    push(groups.put, "job/a", "wait_count 1\n", now=2)
    assert [(s.metric.name, s.value) for s in groups.samples()] == [("wait_count", 1), (PUSH_TIME.name, 2)]


def test_an_untyped_measurement_takes_the_declared_type():
    groups = PushedGroups()
    push(groups.put, "job/a", "training_samples_total 64\n")
    push(groups.put, "job/b", "# TYPE training_samples_total counter\ntraining_samples_total 32\n")
    assert {sample.metric for sample in groups.samples()} == {
        MEASUREMENTS["training_samples_total"],
        PUSH_TIME,
    }


def test_an_empty_label_names_the_same_group_as_none(groups):
    groups.delete({"job": "a", "instance": ""})
    assert not list(groups.samples())


def test_the_cap_on_series_refuses_growth_but_not_an_update():
    groups = PushedGroups()
    push(groups.put, "job/a", lines(MAX_SERIES - 1))
    push(groups.post, "job/a", "m0 2\n")
    with pytest.raises(PushError, match="20,000 series"):
        push(groups.put, "job/b", "")
    groups.delete({"job": "a"})
    push(groups.put, "job/b", "")
    assert len(list(groups.samples())) == 1


def test_long_grouping_labels_cannot_swell_a_scrape():
    with pytest.raises(PushError, match="16,000,000 characters"):
        push(PushedGroups().put, "job/" + "j" * MAX_LENGTH, lines(MAX_TEXT // MAX_LENGTH))
