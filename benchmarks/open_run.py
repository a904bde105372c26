"""Opening a run of a million points in the page, and what that does to scrapes and pushes.

The peer is TensorBoard's Rust data server reading the same event file. Exits 1 if a target is missed.
"""

import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

from read_logs import rust_server, write_run

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.browser import chromium
from support.exporter import Exporter, wait_for
from support.pushes import Pusher, api

POINTS, BATCH = 1_000_000, 20_000
MAX_SECONDS, MAX_DELAY = 1.0, 0.1
DRAWN = """name => new Promise(done => {
    const start = performance.now();
    location.hash = `#/run/${name}`;
    const look = () => document.querySelector("h1")?.textContent == name && document.querySelector(".plot .js-line")
        ? done((performance.now() - start) / 1000) : setTimeout(look, 5);
    look();
})"""


def slowest_answers(exporter, pusher, during):
    """What `during` returns, and the slowest scrape or push made meanwhile."""
    times, stop = [], threading.Event()

    def probe():
        while not stop.wait(0.01):
            for ask in (exporter.scrape, lambda: pusher.train([pusher.sent + 1])):
                start = time.perf_counter()
                ask()
                times.append(time.perf_counter() - start)

    thread = threading.Thread(target=probe)
    thread.start()
    result = during()
    stop.set()
    thread.join()
    return result, max(times)


def main():
    with tempfile.TemporaryDirectory() as name, chromium() as browser:
        logs = Path(name) / "logs"
        names = [f"{kind}{number}" for kind in ("files", "pushed") for number in range(3)]
        for each in names[:3]:
            write_run(logs / each, ["train/loss"], POINTS)
        exporter = Exporter(name, "--logdir", logs, "--interval", 3)
        try:
            for pusher in (Pusher(exporter, each) for each in names[3:]):
                for start in range(1, POINTS, BATCH):
                    pusher.train(range(start, start + BATCH))
            prober = Pusher(exporter, "small")
            prober.train([1])
            wait_for(lambda: len(api(exporter, "overview")["runs"]) == 7, timeout=120)
            page = browser.new_page()
            page.goto(f"{exporter.url}/monitor")
            page.evaluate(DRAWN, "small")  # loads plotly.js, as the first view does
            _, idle = slowest_answers(exporter, prober, lambda: time.sleep(1))
            opened = {
                each: slowest_answers(exporter, prober, lambda each=each: page.evaluate(DRAWN, each))
                for each in names
            }
        finally:
            exporter.stop()
        peer = rust_server(logs / names[0])[0]
    print(
        f"Rust server reads the file in {peer:.2f} CPU s. Idle, the slowest scrape or push takes {idle * 1000:.0f} ms."
    )
    missed = False
    for kind in ("files", "pushed"):
        seconds, slowest = (
            median(opened[each][column] for each in names if kind in each) for column in (0, 1)
        )
        print(
            f"{kind:7} drawn in {seconds:.2f} s ({seconds / peer:.1f}x the peer); slowest scrape or push {slowest * 1000:.0f} ms"
        )
        missed |= seconds > MAX_SECONDS or slowest > idle + MAX_DELAY
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
