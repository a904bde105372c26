"""Lines with many values of changing width are read as they would be one by one."""

import random

import pytest

from trainmon.model.line_layout import layout_of
from trainmon.sources.printed.lines import Lines, Reader

NAMES = ["lr", "kl", "reward", "len/mean", "len/max", "val_loss", "data time", "clip", "entropy"]
# Each has the line and how it writes a pair.
STYLES = {
    "TRL": ("{{'loss': 0.5{pairs}, 'epoch': {epoch}}}", ", '{}': {}"),
    "TRL with strings": ("{{'loss': '0.5'{pairs}, 'epoch': '{epoch}'}}", ", '{}': '{}'"),
    "verl": ("step:{n} - actor/pg_loss:0.5{pairs} - training/global_step:{n}", " - {}:{}"),
    "a rank and an epoch that is sometimes whole": (
        "[rank{digit}] iter {n}/900 loss 0.5{pairs} epoch {epoch}",
        " {} {}",
    ),
    "digits in a name": ("step {n} | loss 0.5{pairs} | top{digit} 0.5", " | {} {}"),
    "no spaces": ("step={n},loss=0.5{pairs}", ",{}={}"),
}


def number(chance):
    if chance.random() < 0.01:
        return chance.choice(["nan", "-inf", "1,234", "None", "12:30:01"])
    return format(
        chance.choice([0, 256, chance.gauss(0, 10 ** chance.randint(-6, 5))]), chance.choice([".4g", ".3f"])
    )


def log_of(style):
    (line, pair), chance = STYLES[style], random.Random(0)
    for n in range(400):
        pairs = "".join(pair.format(name, number(chance)) for name in NAMES)
        yield line.format(n=n, pairs=pairs, epoch=f"{n / 8:g}", digit=chance.choice("15"))


def reading(line, reader):
    getters = reader.training, reader.evaluation, reader.step, reader.epoch, reader.rank
    return reader.kind, reader.tags, reader.layout.evaluation.tags, [each and each(line) for each in getters]


@pytest.mark.parametrize("style", STYLES)
def test_each_line_is_read_as_it_would_be_alone(style):
    lines = list(log_of(style))
    found = [reading(*each) for each in Lines().read("\n".join(lines).encode(), last=True)]
    assert found == [reading(line, Reader(layout_of(line))) for line in lines]


@pytest.mark.parametrize("style", ["TRL", "TRL with strings", "verl"])
def test_most_lines_share_a_reader(style):
    readers = {reader for _, reader in Lines().read("\n".join(log_of(style)).encode(), last=True)}
    assert len(readers) < 150
