"""The profiling fields, which NVML (as GPM) works out from two samples. Hopper and newer cards have them."""

import math
import time
from typing import Any

import pynvml

from trainmon.sources.gpu.answers import Answers, optional

# These are nvml.h's NVML_GPM_METRIC_* numbers.
METRICS = {
    "engine_percent": 1,
    "sm_percent": 2,
    "occupancy_percent": 3,
    "tensor_percent": 5,
    "dram_percent": 10,
    "fp64_percent": 11,
    "fp32_percent": 12,
    "fp16_percent": 13,
    "pcie_tx_mib_per_second": 20,
    "pcie_rx_mib_per_second": 21,
    "nvlink_rx_mib_per_second": 60,
    "nvlink_tx_mib_per_second": 61,
}
MIN_GAP_SECONDS = 0.1  # NVML refreshes its counters no faster than this.


class Profiler:
    """The profiler of a whole GPU, or of one MIG instance on it."""

    def __init__(self, handle: Any, instance: int | None = None) -> None:
        self._handle, self._instance = handle, instance
        support = optional(pynvml.nvmlGpmQueryDeviceSupport, handle)
        self._supported = bool(support and support.isSupportedDevice)
        self._samples: list[Any] = []  # The older sample comes first.
        self._sampled_at: float | None = None
        self._last = Answers(())

    def read(self, answers: Answers, *, anew: bool) -> None:
        """Unless it measures `anew`, it gives its last values."""
        quantities = [each for each in METRICS if each in answers.wanted]
        if not (self._supported and quantities):
            answers.missing.update(dict.fromkeys(quantities, "NVML profiles only Hopper and newer cards"))
            return
        is_due = anew or not (self._last.values or self._last.missing)  # The first sample gives nothing.
        if is_due and (self._sampled_at is None or time.monotonic() - self._sampled_at > MIN_GAP_SECONDS):
            self._last = Answers(quantities)
            try:
                self._measure(quantities)
            except pynvml.NVMLError as error:
                self._sampled_at = None
                self._last.fail(quantities, error)
        answers.include(self._last)

    def close(self) -> None:
        while self._samples:
            optional(pynvml.nvmlGpmSampleFree, self._samples.pop())

    def _measure(self, quantities: list[str]) -> None:
        while len(self._samples) < 2:
            self._samples.append(pynvml.nvmlGpmSampleAlloc())
        self._samples.reverse()
        if self._instance is None:
            pynvml.nvmlGpmSampleGet(self._handle, self._samples[1])
        else:
            pynvml.nvmlGpmMigSampleGet(self._handle, self._instance, self._samples[1])
        first, self._sampled_at = self._sampled_at is None, time.monotonic()
        if first:
            return
        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(quantities)
        request.sample1, request.sample2 = self._samples
        metrics = request.metrics[: len(quantities)]
        for quantity, metric in zip(quantities, metrics, strict=True):
            metric.metricId = METRICS[quantity]
        pynvml.nvmlGpmMetricsGet(request)
        for quantity, metric in zip(quantities, metrics, strict=True):
            if metric.nvmlReturn != pynvml.NVML_SUCCESS:
                self._last.fail([quantity], pynvml.NVMLError(metric.nvmlReturn))
            else:
                self._last.put(quantity, metric.value if math.isfinite(metric.value) else None)
