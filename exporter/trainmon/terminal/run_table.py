"""`inspect`'s report for a terminal."""

from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

STATE_STYLES = {"running": "green", "paused": "yellow", "stalled": "red", "failed": "red", "finished": "blue"}
NUMBERS = {"Loss": "loss", "Eval loss": "eval_loss", "LR": "learning_rate", "Steps/s": "steps_per_second"}
DROPS = {
    "damaged": "damaged records were skipped",
    "tag_cap": "points were over the cap on tags (--max-tags)",
}


def print_report(report: dict[str, Any], directory: Path, language: str) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    runs = report["runs"]
    if runs:
        console.print(_table(runs))
    else:
        console.print(f"No runs in {directory}: it has no log with a loss or other metrics.")
    for run in runs:
        if notes := _notes(run, language):
            console.print(_plain(f"\n{run['name']}", "bold"), *notes, sep="\n")
    for reason, count in report["dropped"].items():
        console.print(f"\n{count:,} {DROPS[reason]}.", style="yellow")
    for path, reason in report["unreadable"].items():
        console.print(_plain(f"Cannot read {path}: {reason}", "red"))


def _table(runs: list[dict[str, Any]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("Run", overflow="fold")
    table.add_column("State", no_wrap=True)
    is_rl = any("reward" in run["metrics"] for run in runs)
    numbers = {"Reward": "reward"} | NUMBERS if is_rl else NUMBERS
    for title in ("Step", *numbers, "Time left"):
        table.add_column(title, justify="right", no_wrap=True)
    for run in runs:
        metrics = run["metrics"]
        step = "-" if run["step"] is None else f"{run['step']:,}"
        table.add_row(
            _plain(run["name"]),
            _state(run),
            f"{step}/{metrics['planned_steps']:,}" if "planned_steps" in metrics else step,
            *(_number(metrics.get(name, "-")) for name in numbers.values()),
            str(timedelta(seconds=round(min(metrics["eta_seconds"], 1e12))))
            if "eta_seconds" in metrics
            else "-",
        )
    return table


def _state(run: dict[str, Any]) -> Text:
    if run["health"] == "critical" and run["state"] not in ("stalled", "failed"):
        return Text(f"{run['state']}, critical", "red")
    return Text(run["state"], STATE_STYLES.get(run["state"], ""))


def _notes(run: dict[str, Any], language: str) -> list[Text]:
    notes = [_plain(f"  {run['loss_note'][language]}")] if run["loss_note"] else []
    for role, tags in run["ambiguous"].items():
        listed = ", ".join(tags[:8]) + (f" and {len(tags) - 8} more" if len(tags) > 8 else "")
        notes.append(
            _plain(f"  No {role}: {listed} compete. Choose one with `tags: {{{role}: TAG}}` in --config.")
        )
    findings = [each | each.get(language, {}) for each in run["findings"]]
    for finding in findings:
        where = "" if finding["step"] is None else f" at step {finding['step']:,}"
        style = "red" if finding["severity"] == "critical" else "yellow"
        notes.append(_plain(f"  {finding['kind']}{where}: ", style) + _plain(finding["message"], "default"))
        if finding["evidence"]:
            notes.append(_plain(f"    > {finding['evidence']}", "dim"))
        notes.extend(_plain(f"    - {advice}") for advice in finding["advice"])
    if summary := run["summary"]:
        given = {advice for each in findings for advice in each["advice"]}
        notes.extend(map(_plain, _summary(summary | summary.get(language, {}), given, run["roles"])))
    return notes


def _summary(summary: dict[str, Any], given: set[str], roles: dict[str, str]) -> Iterator[str]:
    lasted = (
        f" after {timedelta(seconds=round(min(summary['duration'], 1e12)))}" if summary["duration"] else ""
    )
    yield f"  {summary['outcome'].capitalize()}{lasted}."
    if (best := summary["best_score"]) and roles["score"] not in (
        roles.get("eval_loss"),
        roles.get("eval_accuracy"),
    ):
        yield f"  Best {roles['score']}: {best['value']:.4g}, at step {best['step']:,}."
    for key, name in (("best_eval_loss", "loss"), ("best_eval_accuracy", "accuracy")):
        if best := summary[key]:
            yield f"  Best evaluation {name}: {best['value']:.4g}, at step {best['step']:,}."
    if spent := summary["account"]:
        yield (
            "  Time: "
            + ", ".join(f"{name} {timedelta(seconds=round(each))}" for name, each in spent.items())
            + "."
        )
    if summary["joules"]:
        yield f"  GPU energy: {summary['joules'] / 3.6e6:.3g} kWh."
    yield from (f"    - {advice}" for advice in summary["advice"] if advice not in given)


def _number(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:.4g}"


def _plain(text: str, style: str = "") -> Text:
    """A tag or a file name must not be able to steer the terminal."""
    return Text("".join(char if char.isprintable() or char == "\n" else "?" for char in text), style)
