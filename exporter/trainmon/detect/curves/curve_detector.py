"""The base of the detectors that follow a run's curves."""

from trainmon.detect.curves.context import Context
from trainmon.detect.detector import Detector

RECOVERY_POINTS = 50


class CurveDetector(Detector):
    def __init__(self, context: Context) -> None:
        self._context = context

    @property
    def ready(self) -> bool:
        return self._context.live_points >= RECOVERY_POINTS
