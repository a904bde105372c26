"""The history's formats. Each function upgrades a file by one, and released ones are never edited."""

import sqlite3
from contextlib import suppress
from typing import Any

from msgspec import DecodeError

from trainmon.model.tags import TagRules
from trainmon.storage.records import decode_plain, encode

Record = dict[str, Any]
DAMAGED = DecodeError, LookupError, TypeError, AttributeError  # One damaged record must not cost the others.

FORMAT_1 = """
    CREATE TABLE runs (
        id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, updated REAL NOT NULL,
        live INTEGER NOT NULL DEFAULT 0, has_files INTEGER NOT NULL DEFAULT 0, record BLOB, brief BLOB, notes BLOB
    );
    CREATE TABLE pushers (
        run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE, rank INTEGER NOT NULL, record BLOB NOT NULL, about BLOB,
        PRIMARY KEY (run, rank)
    );
    CREATE TABLE series (
        id INTEGER PRIMARY KEY, run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
        tag TEXT NOT NULL, rank INTEGER NOT NULL, UNIQUE (run, tag, rank)
    );
    CREATE TABLE chunks (
        id INTEGER PRIMARY KEY, series INTEGER NOT NULL REFERENCES series ON DELETE CASCADE, points BLOB NOT NULL
    );
    CREATE INDEX chunks_of_series ON chunks (series);
    CREATE TABLE gpu_readings (
        time REAL NOT NULL, uuid TEXT NOT NULL, temperature REAL, utilization REAL, memory_percent REAL, power REAL,
        PRIMARY KEY (time, uuid)
    ) WITHOUT ROWID;
    CREATE TABLE extras (name TEXT PRIMARY KEY, value BLOB NOT NULL);
"""
FORMAT_2 = """
    CREATE TABLE keyed_runs (
        id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, name TEXT NOT NULL, updated REAL NOT NULL,
        live INTEGER NOT NULL DEFAULT 0, has_files INTEGER NOT NULL DEFAULT 0, has_typed_notes INTEGER NOT NULL DEFAULT 0,
        skipped_under TEXT, files BLOB, brief BLOB, notes BLOB, record BLOB
    );
    INSERT INTO keyed_runs (id, key, name, updated, live, has_files, has_typed_notes, brief, notes, record)
        SELECT id, lower(hex(randomblob(8))), name, updated, live, has_files, notes IS NOT NULL, brief, notes, record FROM runs;
    DROP TABLE runs;
    ALTER TABLE keyed_runs RENAME TO runs;
    DELETE FROM extras WHERE name GLOB 'shelf:*';
"""
FORMAT_3 = """
    CREATE TABLE gpu_time (
        until REAL NOT NULL, user TEXT NOT NULL, activity TEXT NOT NULL, seconds REAL NOT NULL,
        PRIMARY KEY (until, user, activity)
    ) WITHOUT ROWID;
"""


def _to_format_1(db: sqlite3.Connection) -> None:
    db.executescript(f"BEGIN; {FORMAT_1}")


def _to_format_2(db: sqlite3.Connection) -> None:
    """A run gets an id, and a list of logs in place of one merged log."""
    db.executescript(f"BEGIN; {FORMAT_2}")
    for row, record in db.execute("SELECT id, record FROM runs WHERE record IS NOT NULL").fetchall():
        with suppress(*DAMAGED):
            run = _run(decode_plain(record))
            for number, old in db.execute(
                "SELECT rowid, record FROM pushers WHERE run = ?", (row,)
            ).fetchall():
                pusher = decode_plain(old)
                for path in pusher["details"].get("log_dirs", ()):
                    run["run_paths"].setdefault(path, ["declared", pusher["details"]["started"]])
                new = {
                    "launcher" if pusher["details"].get("launcher") else "rank": pusher | {"writer": pusher}
                }
                new |= {"time_spent": pusher.get("ledger"), "earlier": pusher.get("earlier", False)}
                db.execute("UPDATE pushers SET record = ? WHERE rowid = ?", (encode(new), number))
            files = encode({"run_paths": [*run["run_paths"]]})
            db.execute("UPDATE runs SET record = ?, files = ? WHERE id = ?", (encode(run), files, row))


def _run(old: Record) -> Record:
    """Most fields keep their names, and a reader ignores those that it does not know."""
    if old.get("cleared_at_end", True):  # Release 0.1.0 closed every episode at a run's end.
        for episode in old["episodes"]:
            finished_a_stall = old["state"] == "finished" and episode["finding"]["kind"] == "stall"
            if episode["cleared"] == old["ended"] and not finished_a_stall:
                episode["cleared"] = None
    findings = old | {"last_raised": {(kind, severity): time for kind, severity, time in old["last_raised"]}}
    renamed = {
        "seconds_since_progress": old["silence"],
        "time_spent": old["ledger"],
        "timeouts": old["rhythms"],
    }
    since, consoles, logs = old.get("files_since", 0.0), old.get("console", {}), {}
    if files := old.get("files"):
        origin, place = files.get("origin") or {}, files["place"]
        source = origin.get("source", "events" if place["source"] else "console")
        shown = files | {"source": source, "writer": files | {"unit": origin.get("unit", "step")}}
        if (
            source == "console" and place["source"]
        ):  # A console was shown in place of the directory's checkpoints.
            logs[place["home"]] = {"place": place, "source": "checkpoint", "writer": {}}
            own = (each for _, each in files["paths"].values() if not each["source"])
            shown["place"] = next(own, place | {"source": "", "home": "<output>"})
        logs[shown["place"]["home"]] = shown
    for path in (consoles.keys() | old["outlived"].keys()) - {"<output>"}:
        place = {"source": "", "run": path, "long_name": path, "home": path, "dir": ""}
        log = logs.setdefault(path, {"place": place, "source": "console", "writer": {}})
        log["output"] = {"lines": consoles.get(path, ""), "handled": old["outlived"].get(path)}
    for log in logs.values():
        log["location"] = _location(log["place"])
        log["paths"] = {key: (file, _location(each)) for key, (file, each) in log.get("paths", {}).items()}
    paths = {path: ["place", since] for path in logs if path != "<output>"}
    return {
        **{
            name: old[name]
            for name in ("previous", "undecided", "earlier_counts", "checkpoints")
            if name in old
        },
        "id": "",
        "name": "",
        "lifecycle": {"alertable": True} | old | renamed | {"findings": findings},
        "gpu_usage": old["usage"],
        "run_paths": paths | {path: ["declared", time] for path, time in old.get("log_dirs", {}).items()},
        "logs": [*logs.values()],
        "since": since,
        "read_until": old["files_read_until"],
        "retired_clients": old["retired_clients"],
        "pushed_output": consoles.get("<output>", ""),
    }


def _location(place: Record) -> Record:
    return place | {"run_path": place["home"]}


def _to_format_3(db: sqlite3.Connection) -> None:
    db.executescript(f"BEGIN; {FORMAT_3}")


def _to_format_4(db: sqlite3.Connection) -> None:
    """A writer is stored as it is, in place of a summary."""
    db.execute("BEGIN")
    for table in ("runs", "pushers"):
        for row, record in db.execute(
            f"SELECT rowid, record FROM {table} WHERE record IS NOT NULL"
        ).fetchall():
            with suppress(*DAMAGED):
                new = decode_plain(record)
                for owner in filter(None, [*new.get("logs", ()), new.get("rank")]):
                    owner["writer"] = _writer(owner["writer"])
                db.execute(f"UPDATE {table} SET record = ? WHERE rowid = ?", (encode(new), row))


def _writer(saved: Record) -> Record:
    old = {name: value for name, value in saved.items() if value is not None}
    scalars, tallies = old.get("scalars", {}), old.get("tallies", {})
    bests = {tag: {"known": points} for tag, points in old.get("extremes", {}).items()}
    for tag, point in old.get("bests", {}).values():
        bests.setdefault(tag, {"known": []})["known"].append(point)
    for best in bests.values():
        best["first_step"] = min((step for step, _, _ in best["known"]), default=None)
    # Hugging Face logs these means over the whole run at its end.
    means = ("train/train_loss", "train/train_samples_per_second") if "train/train_runtime" in scalars else ()
    by_role = {each.role: scalars[tag][2] for tag in scalars if (each := TagRules().candidate(tag))}
    units = ("samples", "tokens")
    tallied = [unit for unit, (total, _) in tallies.items() if total is not None]
    return old | {
        "scalars": {
            tag: {"last": last, "count": 1, "began": last[1], "has_role": tag not in means}
            for tag, last in scalars.items()
        },
        "is_relaunched": "step" not in old and "first_step" in old,
        "has_fractional_epochs": by_role.get("epoch", 0) % 1 > 0,
        "counters": {
            unit: dict(zip(("total", "count"), tallies.get(unit, ()), strict=False)) for unit in units
        },
        "counted": old.get("counted", [unit for unit in tallied if f"{unit}_total" not in by_role]),
        "bests": bests,
        "sample": [*old.get("sample", ([], [])), old.get("unit", "step")],
    }


MIGRATIONS = (_to_format_1, _to_format_2, _to_format_3, _to_format_4)
FORMAT = len(MIGRATIONS)


def migrate(db: sqlite3.Connection, found: int) -> None:
    """Each step is one transaction. Foreign keys must be off, since a step may replace a table."""
    for number, step in enumerate(MIGRATIONS[found:], found + 1):
        with db:
            step(db)
            db.execute(f"PRAGMA user_version = {number}")
