"""Splitting a batch so that the pieces' gradients add up to the whole's."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

IGNORED_LABEL = -100
CAUSAL_HEADS = ("ForCausalLM", "LMHeadModel")


def rows_of(batch: Any) -> int:
    """Return the batch's row count, or 0 unless all its tensors have the same number of rows."""
    sizes = {len(leaf) for leaf in _leaves(batch) if getattr(leaf, "ndim", 0)}
    return sizes.pop() if len(sizes) == 1 else 0


def loss_counts(batch: Any, *, shifted: bool) -> list[float]:
    """Count each row's terms in the loss: its labelled tokens, or else one."""
    if isinstance(batch, Mapping):
        shifted = shifted and "shift_labels" not in batch
        labels = batch.get("shift_labels", batch.get("labels"))
    else:
        labels = batch[-1] if isinstance(batch, tuple | list) and len(batch) > 1 else None
    if labels is None or not hasattr(labels, "is_floating_point") or labels.is_floating_point():
        return [1] * rows_of(batch)
    counted = (labels[:, 1:] if shifted and labels.ndim == 2 else labels).ne(IGNORED_LABEL)
    return list(counted.reshape(len(counted), -1).sum(dim=1).tolist())


def pieces_of(batch: Any, counts: Sequence[float], pieces: int) -> list[tuple[Any, float]]:
    """Return each piece with its share of the loss. One with no share would give 0/0, so it is left out."""
    rows, total = len(counts), sum(counts)
    if not total:
        return [(batch, 1.0)]
    edges = sorted({rows * index // pieces for index in range(pieces + 1)})
    shares = ((slice(start, stop), sum(counts[start:stop]) / total) for start, stop in pairwise(edges))
    return [(_part(batch, part, rows), share) for part, share in shares if share]


def shifts_labels(model: Any) -> bool:
    """Detect Hugging Face's causal models, which do not predict the first token."""
    names = (type(module).__name__ for module in model.modules())
    return any(name.endswith(CAUSAL_HEADS) for name in names)


def why_no_cut(model: Any, *, distributed: bool) -> str | None:
    kinds = {kind.__name__ for module in model.modules() for kind in type(module).__mro__}
    if "DeepSpeedEngine" in kinds:
        return "DeepSpeed"
    if kinds & {"FullyShardedDataParallel", "FSDPModule"}:
        return "FSDP"
    if "_BatchNorm" in kinds:
        return "BatchNorm"
    if distributed and not hasattr(model, "no_sync"):
        return "no DistributedDataParallel"
    return None


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        for each in value:
            yield from _leaves(each)
    else:
        yield value


def _part(value: Any, part: slice, rows: int) -> Any:
    if isinstance(value, Mapping):
        return {key: _part(each, part, rows) for key, each in value.items()}
    if not isinstance(value, tuple | list):
        return value[part] if getattr(value, "ndim", 0) else value
    if not any(getattr(leaf, "ndim", 0) for leaf in _leaves(value)):
        return value[part] if len(value) == rows else value  # A list may hold each row's name.
    parts = [_part(each, part, rows) for each in value]
    return getattr(type(value), "_make", type(value))(parts)
