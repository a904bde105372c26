"""When Prometheus was away. Alertmanager then ends its alerts by itself, and posts that as it would a real end."""

import math

MIN_GAP_SECONDS = 100.0  # a shorter absence lets no alert lapse
LEASE_SECONDS = 300.0  # Prometheus sends an alert as good for four minutes


class PrometheusLiveness:
    """A relay that Prometheus never scrapes believes every end."""

    def __init__(self) -> None:
        self._last = self._last_before_gap = -math.inf

    def note(self, now: float) -> None:
        if now - self._last > MIN_GAP_SECONDS:
            self._last_before_gap = self._last
        self._last = now

    def may_have_lapsed(self, ended: float) -> bool:
        scrapes = (self._last, self._last_before_gap)
        return any(MIN_GAP_SECONDS < ended - each < LEASE_SECONDS for each in scrapes)
