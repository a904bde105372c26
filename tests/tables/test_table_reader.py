import json
import os
import random
from contextlib import suppress

import pytest
from click.testing import CliRunner

from support.reading import Reading
from trainmon.cli.inspect import inspect
from trainmon.sources.logs.formats import CONSOLE, format_of_file
from trainmon.sources.logs.tables.columns import NotALogError
from trainmon.sources.logs.tables.reader import HEAD_BYTES, TableReader

COLUMNS = ["step", "loss", "val_loss", "lr", "准确率"]


class TableReading(Reading):
    def poll(self):
        with suppress(NotALogError):
            super().poll()
        return self


def random_rows(rng):
    return [
        {"step": step, "loss": rng.random()}
        | {name: rng.uniform(-1, 1) * 10 ** rng.randint(-9, 9) for name in COLUMNS[2:] if rng.random() < 0.5}
        for step in sorted(rng.sample(range(10**5), rng.randint(1, 40)))
    ]


def as_csv(rows, rng):
    columns, delimiter = rng.sample(COLUMNS, len(COLUMNS)), rng.choice(",;\t")
    point = "." if delimiter == "," else rng.choice(".,")
    absent, form = rng.choice(["", "NA"]), rng.choice(["{}", "{:>25}", '"{}"'])
    cells = [[str(row.get(name, absent)).replace(".", point) for name in columns] for row in rows]
    lines = [delimiter.join(map(form.format, each)) for each in (columns, *cells)]
    end = rng.choice(["\n", "\r\n", "\r", "\n\n"])
    return rng.choice(["", "\ufeff", "Run 7, second try" + end]) + end.join(lines) + end


def as_json_lines(rows, rng):
    end = rng.choice(["\n", "\r\n"])
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in [{"seed": "x"}, *rows])


@pytest.mark.parametrize("form", [as_csv, as_json_lines])
def test_random_tables_in_random_pieces_give_their_points(tmp_path, form):
    for seed in range(150):
        rng = random.Random(seed)
        rows = random_rows(rng)
        reading = TableReading(tmp_path / "table", TableReader())
        reading.append_in_pieces(form(rows, rng).encode(), rng)
        found = {tag: [(step, value) for step, _, value in points] for tag, points in reading.points.items()}
        logged = {name: [(row["step"], row[name]) for row in rows if name in row] for name in COLUMNS[1:]}
        assert (found, reading.damaged) == ({name: each for name, each in logged.items() if each}, 0), seed


@pytest.mark.parametrize("form", [as_csv, as_json_lines])
def test_garbage_never_raises_or_gives_an_impossible_step(tmp_path, form):
    junk = [b'"', b"\0", b"\xff", b"\n", b"[" * 2000, b"9" * 5000, b"nan", b"-", b",", b"\\ud800", b"e999"]
    for seed in range(150):
        rng = random.Random(seed)
        data = bytearray(form(random_rows(rng), rng).encode())
        for _ in range(rng.randint(1, 20)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.randint(0, 5)] = rng.choice([*junk, rng.randbytes(9)])
        reading = TableReading(tmp_path / "table", TableReader()).append_in_pieces(bytes(data), rng)
        format_of_file(reading.path)
        assert all(0 <= step < 2**63 for points in reading.points.values() for step, _, _ in points), seed


@pytest.mark.parametrize(
    "text",
    [
        b'{"step": 1, "loss": 3},\n{"step": 2, "loss": 2},\t\n',
        b'{"step": 1, "loss": 3,}\n{"step": 2, "metrics": {"loss": 2, }, "sizes": [4,], },\n',
        b'[{"step": 1, "loss": 3},\n{"step": 2, "loss": 2}]\n',
        b'[\n  {"step": 1, "loss": 3}\n, {"step": 2, "loss": 2}\n]\n',
    ],
)
def test_spare_commas_and_an_arrays_brackets_lose_no_row(tmp_path, text):
    reading = TableReading(tmp_path / "log.jsonl", TableReader()).append_in_pieces(text, random.Random(0))
    assert (reading.values, reading.damaged) == ({"loss": [3, 2]}, 0)


def test_a_last_row_with_no_line_break_counts_once_the_file_is_quiet(tmp_path):
    reading = TableReading(tmp_path / "log.csv", TableReader()).append(b"step,loss\n1,3\n2,2.5")
    assert reading.values == {"loss": [3]}
    os.utime(reading.path, (0, 0))
    assert reading.poll().values == {"loss": [3, 2.5]}


def test_only_the_head_of_a_data_set_is_read(tmp_path, monkeypatch):
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, at: sizes.append(size) or pread(file, size, at))
    TableReading(tmp_path / "results.csv", TableReader()).append(b"id,label\n" + b"1,0\n" * 10**6)
    assert sizes == [HEAD_BYTES]


def inspected(path, data):
    path.write_bytes(data)
    return json.loads(CliRunner().invoke(inspect, [str(path), "--json"], catch_exceptions=False).output)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("training.log", b"epoch,loss\n0,2\n1,1.5\n"),
        ("anything", b'{"iter": 0, "loss": 2}\n{"iter": 1, "loss": 1.5}\n'),
        ("swift.jsonl", b'# A note\r{"loss": "1.5", "global_step/max_steps": "1/9"}\n'),
        ("mine.csv", b'Step,Train Loss\n0,2\n1,"tensor(1.5, device=cuda)"\n'),
    ],
)
def test_a_table_of_any_name_is_read(tmp_path, name, data):
    (run,) = inspected(tmp_path / name, data)["runs"]
    assert (run["step"], run["metrics"]["loss"], run["loss_source"]["source"]) == (1, 1.5, "table")


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.csv", b"step,acc\n1,2\n", "no loss column"),
        ("a", b"lr;loss\n1;2\n", "no step"),
        ("a.jsonl", b'{"text": "hello"}\n', "no step, iteration or epoch column and no loss"),
        ("a.csv", "step,loss\n1,2\n".encode("utf-16"), "UTF-8"),
        ("a.csv", b"step,loss\n1,0,5\n2,0,4\n", "1,0,5"),
        ("a.csv", b"", "empty"),
        ("metrics.json", b'{"step": 900, "loss": 1}', "one JSON object"),
        ("metrics.json", b'[{"step": 900, "loss": 1}]', "one JSON object"),
        ("metrics.json", b'{\n "loss": [1, 2]\n}\n', "not JSON Lines"),
    ],
)
def test_a_table_that_is_no_log_is_refused_with_the_cause(tmp_path, name, data, cause):
    report = inspected(tmp_path / name, data)
    assert report["runs"] == []
    assert cause in report["unreadable"][str(tmp_path / name)]


def test_a_console_log_with_commas_stays_one(tmp_path):
    (tmp_path / "out").write_text("epoch 1, loss 0.5, acc 0.1\nepoch 2, loss 0.4, acc 0.2\n")
    assert format_of_file(tmp_path / "out") is CONSOLE
