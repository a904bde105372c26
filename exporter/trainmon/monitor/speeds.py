"""The speed of the fastest run of each script, against which its later runs are judged."""

import hashlib
from collections.abc import Iterable

from trainmon.detect.slowdown import Speed
from trainmon.model.run import is_passing
from trainmon.monitor.run.run import Run

MAX_SCRIPTS = 500
REMEMBERED_SECONDS = 30 * 86_400.0


class Speeds:
    def __init__(self) -> None:
        self.fastest: dict[str, Speed] = {}

    def compare(self, run: Run, gpu_names: Iterable[str]) -> None:
        step_seconds, began = run.detectors.slowdown.step_seconds, run.lifecycle.began
        if not (run.pushers and step_seconds and began and (details := run.pushers[0].details).script):
            return
        settings = sorted(
            (name, str(value)) for name, value in run.plan.config.items() if not is_passing(name)
        )
        key = hashlib.sha256(ascii((details.script, details.world, settings)).encode()).hexdigest()[:16]
        setup = {"host": details.host, "GPU": ", ".join(sorted(set(gpu_names))) or "-", **details.setup}
        own, earlier = Speed(run.name, began, step_seconds, setup), self.fastest.get(key)
        is_rival = earlier and 0 < began - earlier.began < REMEMBERED_SECONDS
        if earlier and is_rival:
            run.detectors.slower_run.judge(
                own, earlier._replace(run=run.previous or earlier.run) if earlier.run == run.name else earlier
            )
        if (
            earlier is None
            or step_seconds < earlier.step_seconds
            or (not is_rival and began >= earlier.began)
        ):
            self.fastest.pop(key, None)
            self.fastest[key] = own
            if len(self.fastest) > MAX_SCRIPTS:
                del self.fastest[next(iter(self.fastest))]
