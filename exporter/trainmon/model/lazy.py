"""Libraries that are loaded at their first use. They take 14 MiB, which an exporter with no run does not need."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeAlias

__all__ = ["Array", "Lazy", "numpy", "yaml"]


class Lazy:
    """It stands for a module or a class. `importlib.util.LazyLoader` is not safe between threads before Python 3.12."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self._load = cache(load)

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = getattr(self._load(), name)
        return value

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        return self._load()(*arguments, **keywords)


if TYPE_CHECKING:
    import numpy
    import yaml

    Array: TypeAlias = numpy.ndarray[Any, Any]
else:
    numpy, yaml, Array = Lazy(partial(import_module, "numpy")), Lazy(partial(import_module, "yaml")), Any
