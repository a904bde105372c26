import subprocess
import sys

import pytest

from support.exporter import wait_for

# It waits at step 20 for a line, so that the test can look at a run in progress.
TRAINING = """
import sys, torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

class Pause(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if state.global_step == 20:
            print("loss", logs["loss"], flush=True)
            input()

model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1))
data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))]
args = TrainingArguments(sys.argv[1], num_train_epochs=2, per_device_train_batch_size=4, logging_steps=5,
                         report_to="tensorboard", use_cpu=True, disable_tqdm=True)
Trainer(model, args, train_dataset=data, callbacks=[Pause()]).train()
"""


def test_a_hugging_face_run_shows_its_loss_progress_time_left_and_end(serve, tmp_path):
    exporter = serve("--logdir", tmp_path / "logs")
    command = [sys.executable, "-c", TRAINING, tmp_path / "logs/sft"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as trainer:
        loss = float(next(line for line in trainer.stdout if line.startswith("loss ")).split()[1])
        wait_for(lambda: exporter.value("training_epoch", run="sft") == 1.25)
        assert exporter.value("training_loss") == pytest.approx(loss, rel=1e-3)
        assert exporter.value("training_progress_ratio") == 20 / 32
        speed = exporter.value("training_steps_per_second")
        assert exporter.value("training_eta_seconds") == pytest.approx(12 / speed)
        assert exporter.value("training_run_state", state="running") == 1
        trainer.communicate("\n")
    exporter.wait_value(1, "training_run_state", run="sft", state="finished")
    exporter.wait_value(1, "training_progress_ratio")
    assert exporter.value("training_end_timestamp_seconds")
