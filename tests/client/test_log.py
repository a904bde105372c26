import argparse
import copy
import gc
import math
import pickle
import socket
import threading
import weakref

import numpy
import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainmon
from support.exporter import wait_for
from trainmon.client import buffer


def scalars(exporter):
    return {each.labels["tag"]: each.value for each in exporter.samples("training_scalar")}


def test_numbers_numpy_and_tensors(exporter, caplog):
    weight, array = torch.ones(1, requires_grad=True), numpy.array([4.0])
    with trainmon.init("r") as run:
        given = {"int": 1, "bool": True, "f32": numpy.float32(0.5), "array": array, "weight": weight}
        given |= {
            "bf16": torch.tensor(2, dtype=torch.bfloat16),
            "nested": {"a": 3},
            "inf": -math.inf,
            7: 7,
            "no": None,
        }
        run.log(given, samples=torch.tensor(5), tokens=numpy.int64(9))
        array[0], weight.data[0] = 0, 0
        run.log(samples=3)
    expected = {
        "int": 1,
        "bool": 1,
        "f32": 0.5,
        "array": 4,
        "weight": 1,
        "bf16": 2,
        "nested/a": 3,
        "inf": -math.inf,
        "7": 7,
    }
    assert scalars(exporter) == expected
    assert [exporter.value(f"training_{name}") for name in ("samples_total", "tokens_total", "step")] == [
        8,
        9,
        1,
    ]
    assert caplog.text == ""


def test_bad_values_cost_one_warning_and_no_good_value(exporter, caplog):
    class Broken:
        def __float__(self):
            raise RuntimeError("no")

    with trainmon.init("r") as run:
        for _ in range(3):
            run.log(
                {
                    "text": "1",
                    "many": torch.ones(3),
                    "broken": Broken(),
                    "": 1.0,
                    "x" * 5000: 1.0,
                    "loss": 2.0,
                }
            )
        assert len(caplog.records) == 1
        run.log("loss")
        run.log({"loss": 3.0}, step="last")
        run.log({"lr": 1.0}, samples=-1, tokens=math.nan)
    assert scalars(exporter) == {"loss": 2, "lr": 1}


def test_no_tensor_is_read_on_the_training_thread_and_no_graph_is_kept(exporter):
    readers = set()

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            if function.__name__ in ("item", "__float__", "cpu", "tolist", "numpy"):
                readers.add(threading.current_thread())
            return super().__torch_function__(function, types, arguments, keywords)

    with trainmon.init("r") as run:
        activations = torch.ones(3, requires_grad=True)
        alive = weakref.ref(activations)
        run.log({"loss": (activations**2).sum().as_subclass(Watched)})
        del activations
        gc.collect()
        assert alive() is None
    assert exporter.value("training_loss") == 3
    assert readers and threading.current_thread() not in readers


def test_threads_lose_no_count(exporter):
    with trainmon.init("r") as run:
        threads = [
            threading.Thread(target=lambda: [run.log(samples=1) for _ in range(5000)]) for _ in range(4)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        exporter.wait_value(20_000, "training_samples_total")
    assert exporter.value("training_step") == 19_999
    assert exporter.value("trainmon_source_dropped_total", reason="client_buffer") == 0


def test_the_exporter_is_killed_and_totals_are_right_afterwards(exporter, monkeypatch, caplog):
    monkeypatch.setattr(buffer, "MAX_BUFFER_BYTES", 20_000)
    with trainmon.init("r", config={"batch_size": 4}) as run:
        for step in range(1, 1001):
            if step == 100:
                exporter.wait_value(99, "training_step")
                exporter.kill()
            run.log({"loss": 1 / step}, step, samples=4)
        wait_for(lambda: "buffer is full" in caplog.text and "no exporter" in caplog.text)
        exporter.start()
        exporter.wait_value(4000, "training_samples_total")
        exporter.wait_value(1, "training_run_info", batch_size="4")
    assert 600 < exporter.value("trainmon_source_dropped_total", reason="client_buffer") < 900
    assert len(caplog.records) == 2


def test_an_exporter_that_never_answers_holds_up_nothing(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        monkeypatch.setenv("TRAINMON_URL", f"127.0.0.1:{mute.getsockname()[1]}")
        run = trainmon.init("r")
        sender = run._sender
        run.log({"loss": 1.0})
        run.finish()
        assert sender._thread.is_alive()  # still waiting for its answer, and not waited for


def test_a_proxy_is_not_used(exporter, monkeypatch):
    for name in ("HTTP_PROXY", "http_proxy"):
        monkeypatch.setenv(name, "http://127.0.0.1:1")
    with trainmon.init("r") as run:
        run.log({"loss": 1.0})
    assert exporter.value("training_loss") == 1


def test_phases_settings_and_secrets(exporter):
    config = argparse.Namespace(lr=0.1, hub_token="hf_" + "a" * 30, model="https://me:pw@host/m")
    with trainmon.init("r", config=config, tags="sft", description="first try") as run:
        run.log({"loss": 1.0})
        with run.phase("eval"):
            run.log({"val_loss": 2.0})
            exporter.wait_value(1, "training_phase_info", phase="eval")
        exporter.wait_value(None, "training_phase_info")
        assert "aaaa" not in str(run._sender.about)
        for copied in (copy.deepcopy(run), pickle.loads(pickle.dumps(run))):
            with copied, copied.phase("eval"):
                copied.log({"loss": 5.0})
    assert (exporter.value("training_step"), exporter.value("training_loss")) == (0, 1)
    assert exporter.samples("training_run_info")[0].labels == {
        "run": "r",
        "learning_rate": "0.1",
        "model": "https://me:***@host/m",
        "user": psutil.Process().username(),
    }


def test_event_files_are_for_tensorboard_and_no_second_run(serve, monkeypatch, tmp_path):
    exporter = serve("--logdir", tmp_path / "logs")
    monkeypatch.setenv("TRAINMON_URL", exporter.url)
    with trainmon.init("r", log_dir=tmp_path / "logs") as run:
        for step in range(5):
            run.log({"loss": 4.0 - step}, samples=2)
    assert [each.value for each in EventAccumulator(str(run.log_dir)).Reload().Scalars("loss")] == [
        4,
        3,
        2,
        1,
        0,
    ]
    wait_for(lambda: exporter.value("trainmon_source_dropped_total", source="logdir", reason="damaged") == 0)
    assert [each.labels for each in exporter.samples("training_loss")] == [{"run": "r", "rank": "0"}]


@pytest.mark.parametrize(("setting", "reports"), [("1", False), ("0", True)])
def test_the_off_switch(monkeypatch, setting, reports):
    monkeypatch.setenv("TRAINMON_DISABLED", setting)
    with trainmon.init("r") as run, run.phase("eval"):
        trainmon.log({"loss": 1.0})
        assert run.open is reports
