"""Advice that a run's own settings rule out, since it is followed already or does not apply."""

import re
from collections.abc import Iterable, Mapping

from trainmon.detect.console.advice import CHECKPOINTING, MIXED_PRECISION
from trainmon.detect.curves.context import CLIP, USE_BF16
from trainmon.model.finding import Localized
from trainmon.model.run import Setting

_OFF = ("none", "false", "0", "0.0", "no", "")


def advice_that_fits(advice: Iterable[Localized], settings: Mapping[str, Setting]) -> tuple[Localized, ...]:
    known = {key.rpartition(".")[2]: str(value).lower() for key, value in settings.items()}

    def is_on(*keys: str) -> bool:
        return any(known.get(key, "") not in _OFF for key in keys)

    precision = " ".join(
        known.get(key, "") for key in ("precision", "mixed_precision", "dtype", "torch_dtype")
    )
    is_fp16 = is_on("fp16") or bool(
        re.search(r"(?<![bf])(?:fp|float)?16", precision.replace("bfloat16", "bf16"))
    )
    is_bf16 = is_on("bf16") or "bf" in precision
    ruled_out = {
        USE_BF16: not is_fp16 and (is_bf16 or "fp16" in known or "32" in precision),
        MIXED_PRECISION: is_fp16 or is_bf16 or is_on("amp"),
        CHECKPOINTING: is_on("gradient_checkpointing"),
        CLIP: is_on("max_grad_norm", "gradient_clip_val", "clip_grad", "grad_clip"),
    }
    return tuple(each for each in advice if not ruled_out.get(each))
