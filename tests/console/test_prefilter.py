import random
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from trainmon.detect.console.analyzer import LogAnalyzer
from trainmon.detect.console.diagnoser import Diagnoser
from trainmon.detect.console.lines import parse_raw
from trainmon.detect.console.patterns import Literals
from trainmon.detect.console.settings import printed_settings

CASES = Path(__file__).with_name("cases.txt").read_text(encoding="utf-8").split("\n=== ")[1:]
LOGS = [case.partition("\n")[2] for case in CASES]
PROSE = "\n".join(topics.values()).splitlines()


def disguise(log, chance):
    """Wrap the log, put prose into it, and give its lines a prefix."""
    width, prefix = chance.choice([10_000, chance.randint(50, 160)]), chance.choice(["", "worker-1: "])
    lines = []
    for line in log.splitlines():
        if chance.random() < 0.2:
            start = chance.randrange(len(PROSE))
            lines += PROSE[start : start + chance.randint(1, 30)]
        lines += textwrap.wrap(line, width)
    return "".join(f"{prefix}{line}\n" for line in lines).encode()


def read_in_pieces(data, chance):
    diagnoser, start, most = Diagnoser(), 0, chance.choice([50, 1000, 100_000])
    while start < len(data):
        end = start + chance.randint(1, most)
        diagnoser.feed(data[start:end])
        start = end
    return diagnoser


def read_every_line(data):
    analyzer, settings = LogAnalyzer(), {}
    for line in map(parse_raw, data.splitlines()):
        analyzer.read(line)
        settings |= printed_settings(line.text)
    return analyzer.verdict, settings


@pytest.mark.parametrize("seed", range(3))
def test_skipping_lines_changes_no_verdict(seed):
    chance = random.Random(seed)
    for log in LOGS:
        data = disguise(log, chance)
        diagnoser = read_in_pieces(data, chance)
        verdict = diagnoser._analyzer.verdict
        assert (verdict and verdict._replace(position=0), diagnoser.settings) == read_every_line(data), data


def test_literals_are_found_where_they_overlap():
    found = Literals(["ab", "abc", "bcd", "x", ""]).find("abcd ab")
    assert list(found) == [(0, "ab"), (0, "abc"), (1, "bcd"), (5, "ab")]
