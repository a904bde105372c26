"""The settings that advice can use, as frameworks name them."""

import re
from collections.abc import Mapping

from trainmon.model.run import Setting

# In each tuple, the most specific name comes first.
BATCH = (
    "per_device_train_batch_size",
    "train_micro_batch_size_per_gpu",
    "ppo_micro_batch_size_per_gpu",
    "micro_batch_size",
    "per_gpu_train_batch_size",
    "batch_size_per_gpu",
    "batch_size",
)
ACCUMULATION = ("gradient_accumulation_steps", "accumulate_grad_batches", "grad_accum_steps", "accum_iter")
WORKERS = ("dataloader_num_workers", "num_workers", "worker_num", "workers")
LEARNING_RATE = ("learning_rate", "lr")
TIMEOUT = ("ddp_timeout",)

_SPELLED_OUT = {
    "instantaneous batch size per device": "per_device_train_batch_size",
    "gradient accumulation steps": "gradient_accumulation_steps",
}
# The learning rate is left out: a log prints its schedule, not the setting.
_NAMES = "|".join(
    name.replace("_", "[_-]") for name in (*BATCH, *ACCUMULATION, *WORKERS, *TIMEOUT, *_SPELLED_OUT)
)
_PRINTED = re.compile(rf"(?<![\w-])(?:--)?({_NAMES})['\"]?(?: ?[:=] ?| \.+ | )['\"]?(\d{{1,9}})(?!\.?\d)")
SETTING_WORDS = ("batch", "accum", "worker", "timeout")  # Every printed name holds one of these.


def printed_settings(text: str) -> dict[str, Setting]:
    text = text.lower()
    if not any(word in text for word in SETTING_WORDS):
        return {}
    return {
        _SPELLED_OUT.get(name, name.replace("-", "_")): int(value) for name, value in _PRINTED.findall(text)
    }


def lookup(settings: Mapping[str, Setting], names: tuple[str, ...]) -> tuple[str, float] | None:
    """Find the first numeric setting of these, also under a section such as `data.`, but not an evaluation's."""
    for name in names:
        for key, value in settings.items():
            ours = key == name or (key.endswith("." + name) and not re.search(r"(?i)val|test", key))
            if ours and not isinstance(value, bool) and re.fullmatch(r"\d{1,9}(\.\d+)?(e-\d+)?", str(value)):
                return key, float(str(value))
    return None
