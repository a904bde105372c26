"""Compare: which run did better, and what differed?"""

from grafana_foundation_sdk.models.dashboard import Dashboard

from . import promql, style
from .board import board, choice, choices
from .panels import (
    HEALTH_COLUMN,
    METRIC,
    RUN_COLUMN,
    RUN_CURVE_LINK,
    Column,
    Panel,
    chart,
    listing,
    runs_by_step,
)
from .promql import last_seen, unclaimed

RUNS = 'run=~"$run"'
NOT_LOGGED = "The chosen runs have not logged it in this time range"


def per_run(metric: str, how: str = "avg") -> str:
    return unclaimed(promql.per_run(metric, RUNS, how))


def smoothed(metric: str, how: str = "avg") -> str:
    return unclaimed(promql.smoothed(metric, RUNS, how))


def latest(metric: str, how: str = "avg") -> str:
    return unclaimed(promql.latest(metric, RUNS, how))


def best(metric: str, how: str) -> str:
    """The exporter has seen every evaluation. Of a backfilled run, Prometheus has."""
    backfilled = f'{how}_over_time(training_{metric}{{{RUNS},rank=""}}[$__range])'
    return unclaimed(f"{promql.latest(f'best_{metric}', RUNS)} or {how} by (run) ({backfilled})")


def settings() -> str:
    """One row a run. Its nodes may differ, since one that only reads its files may know no settings."""
    known = [f'training_run_info{{{RUNS},{label}!=""}}' for label in ("batch_size", "learning_rate", "model")]
    known.append(f"training_run_info{{{RUNS}}}")
    return " or on (run) ".join(f"topk by (run) (1, {each})" for each in [*known, *map(last_seen, known)])


def overlay(title: str, description: str, query: str, unit: str = METRIC) -> Panel:
    about = f"{description} A point is a minute of a week's range; the page has every step."
    return runs_by_step(title, about, smoothed("step", "max"), query, unit, empty=NOT_LOGGED)


def build() -> Dashboard:
    every_run = (
        f"group by (run) ({settings()} or {latest('step')} or {last_seen(f'training_run_state{{{RUNS}}}')})"
    )
    best_loss = f"({best('eval_loss', 'min')}) < Inf or {unclaimed(every_run)} * Inf"
    # fmt: off
    results = listing(
        "Settings and best results", "Every chosen run that was seen in this time range, the lowest eval loss first.",
        {
            "Run": RUN_COLUMN,
            "Health": HEALTH_COLUMN,
            "Best eval loss": Column(best_loss, METRIC, words=style.INFINITE_IS_UNKNOWN),
            "At step": Column(latest("best_eval_step", "max"), "locale"),
            "Best score": Column(latest("best_score"), METRIC),
            "Score is": Column("tag", width=120),
            "Best eval accuracy": Column(best("eval_accuracy", "max"), METRIC),
            "Last loss": Column(latest("loss"), METRIC, words=style.NOT_FINITE),
            "Step": Column(latest("step", "max"), "locale"),
            "Learning rate": Column("learning_rate"),
            "Batch size": Column("batch_size"),
            "Accumulation": Column("accumulation"),
            "Optimizer": Column("optimizer", width=110),
            "Model": Column("model", width=200),
        },
        labels_from=[unclaimed(settings()), promql.verdict(RUNS, past=True), unclaimed(promql.score(RUNS))],
        sort="Best eval loss", height=10, empty="No run was seen in this time range",
    )
    curves = [
        overlay("Loss", "The mean of each run's ranks.", smoothed("loss")),
        overlay("Score", "Each run's headline metric.", unclaimed(f"avg by (run) (training_score{{{RUNS}}})")),
        overlay("Eval loss", "Each run's last evaluation, as of each step.", per_run("eval_loss")),
        overlay("Eval accuracy", "On the scale that each run logged it in.", per_run("eval_accuracy")),
        overlay("Learning rate", "As last logged.", per_run("learning_rate", "max"), "sci"),
        overlay("Gradient norm", "The highest of each run's ranks.", smoothed("grad_norm", "max")),
        overlay("Reward", "An RL run's mean reward.", smoothed("reward")),
        overlay("Scalar: $tag", "The tag chosen at the top.", unclaimed(promql.scalar(RUNS, promql.chosen("tag")))),
    ]
    speeds: list[Panel] = [
        chart(f"{unit.capitalize()} a second", "Of each run's ranks together, against time.",
              {"{{run}}": per_run(f"{unit}_per_second", "sum")}, "short", width=12, link=RUN_CURVE_LINK,
              empty=f"The chosen runs count no {unit}")
        for unit in ("samples", "tokens")
    ]
    # fmt: on
    variables = [
        choices("run", "Runs", "training_step, run", everything=".+"),
        choice("tag", "Scalar", f"training_scalar{{{RUNS}}}, tag"),
    ]
    rows: dict[str, list[Panel]] = {"": [results], "By step": curves, "Throughput": speeds}
    return board(
        "Compare", "Which run did better, and what differed?", rows, variables, since="now-7d", refresh="5m"
    )
