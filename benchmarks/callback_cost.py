"""What timing a batch and a callback cost, beside the same loop without them. Exits 1 if a goal is missed.

python benchmarks/callback_cost.py
"""

import os
import tempfile
import time
from itertools import repeat

import lightning
import torch
from transformers import PrinterCallback, Trainer, TrainingArguments

import trainmon
import trainmon.hf
import trainmon.lightning

BATCHES, STEPS, ROUNDS = 1_000_000, 1000, 5
STEP_SECONDS, MAX_SHARE, MAX_BATCH_SECONDS = 0.05, 0.005, 2e-6
ROWS = [{"x": x, "labels": x.sum()} for x in torch.randn(64, 4)]


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x, labels):
        return {"loss": (self.layer(x)[:, 0] - labels).pow(2).mean()}

    def training_step(self, batch, _):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def hugging_face(watched, directory):
    arguments = TrainingArguments(
        directory, max_steps=STEPS, use_cpu=True, disable_tqdm=True, save_strategy="no"
    )
    trainer = Trainer(
        Model(), arguments, train_dataset=ROWS, callbacks=[trainmon.hf.TrainmonCallback()] * watched
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()


def with_lightning(watched, directory):
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    callbacks = [trainmon.lightning.TrainmonCallback()] * watched
    trainer = lightning.Trainer(
        max_steps=STEPS, accelerator="cpu", callbacks=callbacks, default_root_dir=directory, **quiet
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(ROWS, 8))


def least(work, *arguments):
    """Return the CPU seconds of all threads, since ours take the GIL too."""
    seconds = []
    for _ in range(ROUNDS):
        start = time.process_time()
        work(*arguments)
        seconds.append(time.process_time() - start)
    return min(seconds)


def loop(batches):
    for _ in batches(repeat(0, BATCHES)):
        pass


def main():
    os.environ["TRAINMON_URL"] = (
        "http://127.0.0.1:9"  # The calls are queued and encoded, and nobody takes them.
    )
    torch.set_num_threads(1)
    with trainmon.init("cost") as run:
        timing = (least(loop, run.batches) - least(loop, iter)) / BATCHES
    print(f"Timing a batch: {timing * 1e6:.2f} µs")
    missed = timing > MAX_BATCH_SECONDS
    with tempfile.TemporaryDirectory() as directory:
        for name, train in (("Hugging Face", hugging_face), ("Lightning", with_lightning)):
            bare, watched = (least(train, each, directory) / STEPS for each in (False, True))
            share = (watched - bare) / STEP_SECONDS
            print(
                f"{name}: {bare * 1e6:.0f} µs a step bare, {watched * 1e6:.0f} watched; {share:.2%} of a 50 ms step"
            )
            missed |= share > MAX_SHARE
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
