"""The hint that a job prints no loss."""

from types import SimpleNamespace

import pytest

from trainmon.wrapper.attempts import Attempts


@pytest.mark.parametrize(
    ("options", "env", "is_said"),
    [
        ("", {}, True),
        ("--node-rank 0", {"SLURM_PROCID": "1"}, True),
        ("--node-rank 1", {}, False),
        ("--machine_rank=1", {}, False),
        ("", {"NODE_RANK": "1"}, False),
        ("", {"RANK": "1"}, False),
        ("", {"SLURM_PROCID": "1"}, False),
    ],
)
def test_only_the_first_node_misses_the_loss(monkeypatch, caplog, options, env, is_said):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    attempts = Attempts(f"torchrun {options} train.py".split(), None, 0, None, "en")
    attempts._mention_missing_loss(SimpleNamespace(receipt=SimpleNamespace(has_loss=False), details={}))
    assert ("No loss is seen" in caplog.text) == is_said
