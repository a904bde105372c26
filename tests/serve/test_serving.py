import shutil
import socket
import subprocess
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.events import EventFile, scalars
from support.exporter import trainmon, wait_for
from support.programs import need
from trainmon.model.metrics import Metric, Sample
from trainmon.web.metrics.exposition import render


def test_health_and_landing_page(serve):
    exporter = serve()
    assert exporter.request("/health") == (200, "OK")
    assert 'href="metrics"' in exporter.request("/")[1]
    assert exporter.request("/nothing")[0] == 404
    assert exporter.stop() == 0


def test_a_growing_file_is_followed_and_a_half_written_record_is_waited_out(serve, tmp_path):
    now = time.time()
    file = EventFile(tmp_path / "logs/exp", now).log(1, now, {"loss": 2.0, "lr": 0.5, "其他/x": 7})
    exporter = serve("--logdir", tmp_path / "logs")
    exporter.wait_value(2.0, "training_loss", run="exp")
    assert exporter.value("training_learning_rate") == 0.5
    assert exporter.value("training_scalar", tag="其他/x") == 7

    whole, half = scalars(2, now + 1, {"loss": 1.5}), scalars(3, now + 2, {"loss": 1.25})
    file.append(whole + half[:20])
    exporter.wait_value(1.5, "training_loss")
    file.append(half[20:])
    exporter.wait_value(1.25, "training_loss")
    assert exporter.value("training_step") == 3
    assert exporter.value("training_steps_per_second") == pytest.approx(1)
    assert exporter.value("trainmon_source_dropped_total", reason="damaged") == 0


def test_a_missing_log_directory_is_said_once_and_picked_up_later(serve, tmp_path):
    exporter = serve("--logdir", tmp_path / "later")
    wait_for(lambda: "cannot read" in exporter.output)
    assert exporter.value("trainmon_source_up", source="logdir") == 0
    EventFile(tmp_path / "later", time.time()).log(1, time.time(), {"loss": 2.0})
    exporter.wait_value(2.0, "training_loss", run="later")
    exporter.wait_value(1, "trainmon_source_up", source="logdir")
    assert exporter.output.count("cannot read") == 1

    shutil.rmtree(tmp_path / "later")
    exporter.wait_value(None, "training_loss")


def test_promtool_accepts_a_scrape(serve, tmp_path):
    EventFile(tmp_path / 'a "b"\\c', time.time()).log(1, time.time(), {"loss": float("nan"), 'x\n"\\': 1})
    exporter = serve("--logdir", tmp_path)
    exporter.wait_value(1, "training_scalar", run="a 'b'\\c", tag='x\n"\\')
    command = [need("promtool"), "check", "metrics"]
    result = subprocess.run(command, input=exporter.scrape(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_text_writer_agrees_with_the_client_librarys_parser():
    metric = Metric("m", "gauge", "a \\ b\nc")
    values = [0, -1.5, 1e-300, 1e22, 100.0, 2**53, float("inf"), float("-inf")]
    text = render(Sample(metric, {"v": f'{value}\\"\n中'}, value) for value in values).decode()
    (family,) = text_string_to_metric_families(text)
    assert family.documentation == metric.help
    assert [(each.labels["v"], each.value) for each in family.samples] == [(f'{v}\\"\n中', v) for v in values]


def test_a_taken_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = trainmon("serve", "--listen", f"127.0.0.1:{taken.getsockname()[1]}")
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert "the port is taken" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--listen", "9400"], "HOST:PORT"),
        (["--interval", "0"], "--interval"),
        (["--interval", "nan"], "--interval"),
        (["--logdri", "x"], "--logdir"),
        (["--config", "absent.yml"], "does not exist"),
    ],
)
def test_a_bad_option_is_one_line(arguments, said):
    result = trainmon("serve", *arguments)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert said in result.stderr
