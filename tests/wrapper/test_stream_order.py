"""Standard output and error reach the watcher by separate ways, and on a busy host either may lag."""

import sys
from pathlib import Path

from support.exporter import trainmon
from support.pushes import api
from support.runs import states
from support.scripts import script
from trainmon.wrapper import forwarder

LATE_FORWARDER = """
from trainmon.wrapper import forwarder, output, reader
reader.FORWARDING_SECONDS, start, own = 20, output.Channel.__init__, forwarder.__file__
def start_late(channel, outlet):
    forwarder.__file__ = {late!r} if outlet == 1 else own
    start(channel, outlet)
output.Channel.__init__ = start_late
"""
SPIN = "import time\nuntil = time.time() + 0.7\nwhile time.time() < until: pass\n"
# Its thread is held up after each piece, and so between the two streams.
SLOW_READER = """
import threading, time
from trainmon.wrapper.reader import Reader
read = Reader._read
def read_slowly(*arguments):
    read(*arguments)
    time.sleep(0.6 * (threading.current_thread().name == "output"))
Reader._read = read_slowly
"""
STUDY = """
    import sys, time
    for trial in range(8):
        for epoch in range(1, 9):
            print(f"epoch {epoch}/8 loss {1 / epoch + trial:.4f}")
            time.sleep(0.04)
        said = f"Trial {trial} finished with value: {trial + 0.125} and parameters: {{'lr': {trial}}}."
        print(f"[I 2027-01-04 10:00:00,000] {said} Best is trial 0 with value: 0.125.", file=sys.stderr)
"""


def test_last_words_come_after_the_steps_of_a_forwarder_that_is_late(exporter, tmp_path):
    late = script(tmp_path, SPIN + Path(forwarder.__file__).read_text(), "forwarder.py")
    job = script(tmp_path, "for n in range(1, 9): print(f'step {n} loss {1 / n}')\nexit('config is missing')")
    trainmon("run", "--name=r", sys.executable, job, first=LATE_FORWARDER.format(late=str(late)))
    assert "config is missing" in api(exporter, "run", name="r")["findings"][0]["evidence"]


def test_each_trial_gets_its_value_though_the_next_ones_lines_are_read_first(exporter, tmp_path):
    trainmon("run", "--name=r", sys.executable, script(tmp_path, STUDY), first=SLOW_READER)
    found = [api(exporter, "run", name=name)["standing"]["values"] for name in states(exporter)]
    assert sorted((each["last loss"], each.get("objective")) for each in found) == [
        (trial + 0.125, trial + 0.125) for trial in range(8)
    ]
