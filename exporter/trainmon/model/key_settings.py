"""The few settings that become labels, and what frameworks call them."""

from collections.abc import Mapping

from trainmon.model.run import Setting

KEY_SETTINGS = {
    "model": ("model", "model_name", "model_name_or_path", "_name_or_path", "arch"),
    "batch_size": ("batch_size", "per_device_train_batch_size", "micro_batch_size", "train_batch_size"),
    "accumulation": ("gradient_accumulation_steps", "accumulate_grad_batches", "accumulation", "grad_accum"),
    "learning_rate": ("learning_rate", "lr"),
    "optimizer": ("optimizer", "optim"),
}
MAX_LABEL_LENGTH = 100


def key_settings(config: Mapping[str, Setting]) -> dict[str, str]:
    found = {}
    for label, names in KEY_SETTINGS.items():
        value = next((config[name] for name in names if config.get(name) not in (None, "")), None)
        if value is not None:
            found[label] = str(value)[-MAX_LABEL_LENGTH:]
    return found
