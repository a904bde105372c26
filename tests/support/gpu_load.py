"""PyTorch work for `make test-gpu`, and what it loses while something else runs."""

import contextlib
import statistics
import threading
import time

import psutil
import torch


def training_step(device, width, batch):
    layers = [layer for _ in range(8) for layer in (torch.nn.Linear(width, width), torch.nn.GELU())]
    model = torch.nn.Sequential(*layers).to(device)
    optimizer, inputs = torch.optim.AdamW(model.parameters()), torch.randn(batch, width, device=device)

    def step():
        with torch.autocast(device, enabled=device == "cuda"):
            loss = (model(inputs) - inputs).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()  # waits for the GPU, as a loop that logs does

    return step


@contextlib.contextmanager
def repeating(step):
    stop = threading.Event()

    def work():
        while not stop.is_set():
            step()

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextlib.contextmanager
def switched_off(exporter):
    """Freezes the exporter, and yields a context in which it polls."""
    process = psutil.Process(exporter.process.pid)

    @contextlib.contextmanager
    def polling():
        process.resume()
        yield
        process.suspend()

    process.suspend()
    try:
        yield polling
    finally:
        process.resume()


def slowdown(step, watching, rounds, seconds, clock=time.perf_counter):
    """The share by which steps take longer inside `watching()`, and its standard error."""

    def step_time():
        start, steps = clock(), 0
        while clock() - start < seconds:
            step()
            steps += 1
        return (clock() - start) / steps

    shares, before = [], step_time()
    for _ in range(rounds):  # each watched stretch lies between two others, which cancels a card's warming
        with watching():
            watched = step_time()
        after = step_time()
        shares.append(2 * watched / (before + after) - 1)
        before = after
    return statistics.mean(shares), statistics.stdev(shares) / rounds**0.5
