"""The demo's runs. Each rank is a thread that reports through the ordinary client."""

import contextlib
import math
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy

from trainmon.client.exit_hooks import open_runs
from trainmon.client.exporter_client import ExporterClient
from trainmon.client.run import Run
from trainmon.demo.gpus import CAPACITY, GIB, Card, SimulatedGpus
from trainmon.demo.network import CLASSES, Batch, Network, spirals, write_samples
from trainmon.model.push_protocol import Allocator

STEPS_PER_TIMEOUT = 200  # The demo's speed follows --stall-after.
EPOCH_STEPS = 200
EVALUATE_EVERY = 50
TROUBLE_STEP = 300
OUT_OF_MEMORY = (
    "CUDA out of memory. Tried to allocate 12.00 GiB. GPU 6 has a total capacity of 80.00 GiB of which "
    "9.00 GiB is free. (This error is simulated by trainmon demo.)"
)


@dataclass(frozen=True)
class Scenario:
    name: str
    description: str
    gpus: tuple[int, ...]
    steps: int
    batch_size: int = 256
    learning_rate: float = 0.05
    width: int = 48
    rows: int | None = None  # If set, a fixed training set of this size replaces fresh samples.


SCENARIOS = (
    Scenario(
        "healthy", "Two ranks that learn, and give no cause to look.", (0, 1), 72_000, learning_rate=0.01
    ),
    Scenario("spike", "Meets a stretch of mislabelled data, and recovers.", (2,), 72_000),
    Scenario(
        "overfit",
        "A wide model on 60 samples.",
        (3,),
        800,
        batch_size=60,
        width=128,
        learning_rate=0.1,
        rows=60,
    ),
    Scenario("hang", "Rank 1 never gets its next batch, and rank 0 waits for it.", (4, 5), 5000),
    Scenario("crash", "Runs out of simulated GPU memory.", (6,), 5000, batch_size=512),
)


def start_trainings(link: ExporterClient, gpus: SimulatedGpus, logs: Path, timeout: float) -> None:
    for scenario in SCENARIOS:
        barrier = threading.Barrier(len(scenario.gpus))
        for rank, index in enumerate(scenario.gpus):
            run = Run(f"demo/{scenario.name}", rank, link)
            open_runs.discard(run)  # At exit it would wait for the exporter, which is this process.
            trainer = Trainer(
                scenario, run, gpus.cards[index], barrier, logs / scenario.name, timeout / STEPS_PER_TIMEOUT
            )
            threading.Thread(target=trainer.work, name=run.name, daemon=True).start()


@dataclass
class Trainer:
    scenario: Scenario
    run: Run
    card: Card
    barrier: threading.Barrier
    logs: Path
    step_seconds: float

    def work(self) -> None:
        scenario, run = self.scenario, self.run
        config: dict[str, object] = {"model": f"mlp-{scenario.width}", "optimizer": "sgd", "num_workers": 4}
        config |= {"batch_size": scenario.batch_size, "learning_rate": scenario.learning_rate}
        run.update(total_steps=scenario.steps, config=config, tags=["demo"], description=scenario.description)
        run.claim(self.logs)
        self._hold(30 * GIB + scenario.batch_size * GIB // 16)
        with contextlib.suppress(RuntimeError), run:
            self._train()
        self.card.activity, self.card.memory_bytes = "idle", 0

    def _train(self) -> None:
        scenario, run = self.scenario, self.run
        random = numpy.random.default_rng(run.rank)
        network = Network(random, scenario.width)
        # Fresh samples get ever less noisy, and a noisier held-out set would really be fitted ever worse.
        held_out = spirals(random, 1000, noise=0.1 if scenario.rows else 0.04)
        fixed = spirals(random, scenario.rows, noise=0.16) if scenario.rows else None
        for step in range(1, scenario.steps + 1):
            noise = 0.12 * (1 + step / 500) ** -0.2  # The noise decays, so that a long run keeps improving.
            batch = self._load_batch(step, fixed or spirals(random, scenario.batch_size, noise))
            self.card.activity = "training"
            time.sleep(self.step_seconds)
            loss, accuracy = network.evaluate(batch)
            self._all_reduce(step)
            rate = scenario.learning_rate * min(
                step / 40, 0.55 + 0.45 * math.cos(math.pi * step / scenario.steps)
            )
            values = {"loss": loss, "accuracy": accuracy, "lr": rate, "grad_norm": network.learn(rate)}
            run.log(
                values | {"epoch": step / EPOCH_STEPS}, step, samples=len(batch[1]), tokens=2 * len(batch[1])
            )
            if step % EVALUATE_EVERY == 0:
                self._evaluate(step, network, held_out)

    def _load_batch(self, step: int, batch: Batch) -> Batch:
        trouble = self.scenario.name if TROUBLE_STEP <= step < TROUBLE_STEP + 5 else None
        if trouble == "crash":
            raise RuntimeError(OUT_OF_MEMORY)
        if trouble == "hang" and self.run.rank == 1:
            self.card.activity = "idle"
            threading.Event().wait()
        return (batch[0], (batch[1] + 1) % CLASSES) if trouble == "spike" else batch

    def _all_reduce(self, step: int) -> None:
        if self.scenario.name == "hang" and step == TROUBLE_STEP:
            self.card.activity = "waiting"
        self.barrier.wait()

    def _evaluate(self, step: int, network: Network, held_out: Batch) -> None:
        with self.run.phase("eval"):
            loss, accuracy = network.evaluate(held_out)
            time.sleep(2 * self.step_seconds)
            self.run.log({"eval_loss": loss, "eval_accuracy": accuracy}, step)
            if self.run.rank == 0 and (step <= 1000 or step % 1000 == 0):
                write_samples(
                    self.logs,
                    step,
                    network,
                    f"After {step} steps it gets {accuracy:.0%} of the held-out points right.",
                )

    def _hold(self, peak: int) -> None:
        self.card.memory_bytes = peak + 2 * GIB
        self.run.set_device([self.card.gpu.uuid], Allocator(peak // 2, peak, peak + GIB, CAPACITY - GIB))
