"""One round of NVML queries: the values, and why the others are missing."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import pynvml

from trainmon.model.gpu import GpuReading

# These mean that a card or driver does not offer one value. Any other error is a fault.
UNAVAILABLE = {
    pynvml.NVML_ERROR_NOT_SUPPORTED: "the card does not report it",
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: "the driver or nvidia-ml-py is too old",
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH: "the driver or nvidia-ml-py is too old",
    pynvml.NVML_ERROR_INVALID_ARGUMENT: "the driver does not know it",
    pynvml.NVML_ERROR_NO_PERMISSION: "it needs privileges",
    pynvml.NVML_ERROR_NOT_FOUND: "the card does not report it",
}
# These mean that the whole GPU has failed, whatever else it still answers.
FATAL = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "it has fallen off the bus; reboot, and check its power and cooling",
    pynvml.NVML_ERROR_RESET_REQUIRED: "it needs a reset: stop its jobs and trainmon, and run nvidia-smi -r",
    28: "the driver no longer finds it; reboot",  # Older bindings do not name GPU_NOT_FOUND.
}
NEEDS_RESET = pynvml.NVML_ERROR_RESET_REQUIRED  # Such a card answers other calls, as a lost one does not.
GONE = FATAL.keys() - {NEEDS_RESET}


def describe(error: pynvml.NVMLError) -> str:
    # Avoid str(error), which calls a library that may be closed.
    return FATAL.get(error.value) or UNAVAILABLE.get(error.value) or f"NVML fails with error {error.value}"


def nvml(name: str) -> Callable[..., Any]:
    """Look up a function of the binding. If it is absent, calling it fails as it would on an old driver."""

    def lacking(*_: object) -> None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

    return getattr(pynvml, name, lacking)


def optional(call: Callable[..., Any], *arguments: object) -> Any:
    """Return the call's result, or None on an error. Raise only if the GPU is gone."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in GONE:
            raise
        return None


class Answers:
    def __init__(self, wanted: Collection[str]) -> None:
        self.wanted = frozenset(wanted)
        self.values: dict[str, float] = {}
        self.missing: dict[str, str] = {}
        self.fault: pynvml.NVMLError | None = None

    @property
    def needs_reset(self) -> bool:
        return self.fault is not None and self.fault.value == NEEDS_RESET

    def include(self, other: "Answers") -> None:
        self.values.update(other.values)
        self.missing.update(other.missing)
        self.fault = self.fault if self.needs_reset else other.fault or self.fault

    def ask(self, queries: Mapping[tuple[str, ...], Callable[[Any], Any]], handle: Any) -> None:
        """Run the wanted queries. Each gives one value, or a tuple in the order of its quantities."""
        for quantities, query in queries.items():
            if self.wanted.isdisjoint(quantities):
                continue
            try:
                answer = query(handle)
            except pynvml.NVMLError as error:
                self.fail(quantities, error)
                continue
            if len(quantities) == 1:
                self.put(quantities[0], answer)
            else:
                for each, value in zip(quantities, answer, strict=True):
                    self.put(each, value)

    def put(self, quantity: str, value: float | None) -> None:
        if value is None:
            self.missing[quantity] = UNAVAILABLE[pynvml.NVML_ERROR_NOT_SUPPORTED]
        else:
            self.values[quantity] = value

    def fail(self, quantities: Iterable[str], error: pynvml.NVMLError) -> None:
        """Mark the quantities as missing, so that one bad sensor loses only its own values."""
        if error.value in GONE:
            raise error
        if error.value not in UNAVAILABLE and not self.needs_reset:
            self.fault = error
        self.missing.update(dict.fromkeys(quantities, describe(error)))

    def reading(self) -> GpuReading:
        return GpuReading.of(self.values, self.missing)
