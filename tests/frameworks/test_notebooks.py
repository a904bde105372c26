"""Runs in a real IPython kernel."""

import os
import sys
import textwrap

import pytest
from jupyter_client import KernelManager

from support.bots import Bots
from support.exporter import wait_for
from support.pushes import api
from trainmon.client.outcomes import state_directory

OOM = 'raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")'
LOOP = f"""
    for step in range(first, 21):
        if step == crash:
            {OOM}
        run.log({{"loss": 1 / step}}, step)
"""
TRAINER = f"""
    import torch, transformers
    from trainmon.hf import TrainmonCallback
    class Model(torch.nn.Linear):
        calls = 0
        def forward(self, x, labels):
            if (calls := Model.calls + 1) == 4:
                Model.calls = calls
                {OOM}
            Model.calls = calls
            return {{"loss": (super().forward(x)[:, 0] - labels).square().mean()}}
    data = [{{"x": x, "labels": x.sum()}} for x in torch.randn(16, 4)]
    arguments = transformers.TrainingArguments("nb", max_steps=6)
    trainer = transformers.Trainer(Model(4, 1), arguments, train_dataset=data, callbacks=[TrainmonCallback()])
    train = trainer.train
"""
LIGHTNING = f"""
    import lightning, torch
    from trainmon.lightning import TrainmonCallback
    class Model(lightning.LightningModule):
        calls = 0
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)
        def training_step(self, x):
            Model.calls += 1
            if Model.calls == 4:
                {OOM}
            return self.layer(x).square().mean()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)
    def train():
        trainer = lightning.Trainer(max_steps=6, callbacks=[TrainmonCallback("nb")])
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(80, 4), 8))
"""


@pytest.fixture
def kernel(tmp_path):
    started = []

    def start(**env):
        manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
        manager.kernel_spec.argv[0] = sys.executable
        manager.start_kernel(cwd=tmp_path, env=os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")} | env)
        started.append((manager, client := manager.client()))
        client.start_channels()
        client.wait_for_ready(120)
        return lambda cell: client.execute(textwrap.dedent(cell), reply=True, timeout=180)["content"][
            "status"
        ]

    yield start
    for manager, client in started:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def until(exporter, **wanted):
    def found():
        runs = api(exporter, "status", name="nb")["runs"]
        return runs and wanted.items() <= runs[0].items() and runs[0]

    return wait_for(found, what=wanted)


def test_a_cell_ends_the_training_and_the_next_may_go_on(exporter, kernel):
    cell = kernel()
    cell("import trainmon; run = trainmon.init('nb', total_steps=20); first, crash = 1, 8")
    until(exporter, state="paused")
    assert cell("a_typo") == "error"  # This cell has not trained.
    assert cell(LOOP) == "error"
    until(exporter, state="failed", cause="cuda_oom", step=7, attempt=1)
    assert cell("first, crash = 8, 0") == cell(LOOP) == "ok"
    until(exporter, state="finished", step=20, attempt=2)
    cell("run.log({'eval_loss': 0.5}); run.finish()")
    assert until(exporter, state="finished", attempt=2)["metrics"]["eval_loss"] == 0.5


def test_a_crash_before_the_first_log_is_told_once_however_long_the_kernel_idles(kernel):
    with Bots() as bots:
        cell = kernel(**bots.env("wecom"), TRAINMON_LANGUAGE="en_US.UTF-8", TRAINMON_STALL_AFTER="soon")
        cell("import trainmon, os; run = trainmon.init(); first = crash = 1")
        assert cell(LOOP) == "error"
        (text,) = bots.wait_about("Training failed · notebook-")
        assert "GPU memory ran out (cell.py:3" in text
        cell("import trainmon.client.watcher as watcher; watcher.RESTART_SECONDS = 0")
        wait_for(lambda: not [*(state_directory() / "watchers").iterdir()], 90)
        cell("import time; time.sleep(2); run.finish()")
        assert ([*(state_directory() / "watchers").iterdir()], len(bots.texts["wecom"])) == ([], 1)


def test_an_idle_kernel_is_no_hang_also_after_the_stop_button(serve, kernel):
    exporter = serve("--stall-after=0.2")
    cell = kernel(TRAINMON_URL=exporter.url)
    cell("import trainmon; trainmon.init('nb').log({'loss': 2.0}); raise KeyboardInterrupt")
    until(exporter, state="paused")
    cell("import time; time.sleep(2)")
    assert until(exporter, state="paused")["health"] == "ok"


@pytest.mark.parametrize("setup", [TRAINER, LIGHTNING], ids=["Trainer", "Lightning"])
def test_a_callbacks_crash_reaches_the_chat_with_no_exporter(kernel, setup):
    with Bots() as bots:
        cell = kernel(**bots.env("wecom"))
        assert (cell(setup), cell("train()")) == ("ok", "error")
        (text,) = bots.wait_about("Training failed · nb")
        assert "GPU memory ran out (step 3" in text
        assert cell("train()") == "ok"
        bots.wait_about("Training finished · nb")
        assert len(bots.texts["wecom"]) == 2
