"""The settings of a PEFT model's adapters, such as LoRA's rank."""

from collections.abc import Mapping
from enum import Enum
from typing import Any


def peft_settings(model: Any) -> dict[str, object]:
    """The PEFT model may be a part of this one, as it is of a LightningModule."""
    parts = model.modules() if hasattr(model, "modules") else ()
    found = next(filter(None, (getattr(each, "peft_config", None) for each in parts)), None)
    if not isinstance(found, Mapping):
        return {}
    return {
        "peft" if len(found) == 1 else f"peft.{name}": {
            key: _plain(value) for key, value in config.to_dict().items() if value is not None
        }
        for name, config in found.items()
    }


def _plain(value: object) -> object:
    """A set's order changes with each process, and two runs would then seem to differ."""
    return value.value if isinstance(value, Enum) else sorted(value) if isinstance(value, set) else value
