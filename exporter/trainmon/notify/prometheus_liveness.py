"""Outages of Prometheus. During one, Alertmanager expires its alerts and posts them as resolved."""

import math

MIN_GAP_SECONDS = 100.0  # No alert expires during a shorter outage.
LEASE_SECONDS = 300.0  # Prometheus sends each alert as valid for four minutes.


class PrometheusLiveness:
    """The times of Prometheus's scrapes. A relay that is never scraped trusts every resolution."""

    def __init__(self) -> None:
        self._last = self._last_before_gap = -math.inf

    def note(self, now: float) -> None:
        if now - self._last > MIN_GAP_SECONDS:
            self._last_before_gap = self._last
        self._last = now

    def may_have_lapsed(self, ended: float) -> bool:
        scrapes = (self._last, self._last_before_gap)
        return any(MIN_GAP_SECONDS < ended - each < LEASE_SECONDS for each in scrapes)
