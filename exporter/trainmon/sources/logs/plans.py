"""A run's total steps and settings, from the text that frameworks log at the start."""

import json
import math
from collections.abc import Mapping

from trainmon.model.run import Plan
from trainmon.model.secrets import safe_settings


def plan_from_texts(texts: Mapping[str, str]) -> Plan | None:
    by_name = {tag.removesuffix("/text_summary"): text for tag, text in texts.items()}
    if "train_iters" in by_name:  # Megatron logs a text for each argument.
        total, batch = whole(by_name["train_iters"]), whole(by_name.get("global_batch_size"))
        return Plan(total, global_batch=batch, config=safe_settings(by_name))
    try:
        args = json.loads(by_name["args"])  # Hugging Face and PaddleNLP log one JSON text.
    except (KeyError, ValueError, RecursionError):
        return None
    if not isinstance(args, dict):
        return None
    # Hugging Face does not log the number of processes, so its global batch stays unknown.
    total, epochs = whole(args.get("max_steps")), positive(args.get("num_train_epochs"))
    return Plan(total, None if total else epochs, whole(args.get("global_batch_size")), safe_settings(args))


def positive(value: object) -> float | None:
    try:
        number = float(str(value))
    except ValueError:
        return None
    return number if 0 < number < math.inf else None


def whole(value: object) -> int | None:
    return int(positive(value) or 0) or None
