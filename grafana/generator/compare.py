"""Compare: which run did better, and what differed?"""

from grafana_foundation_sdk.models.dashboard import Dashboard

from . import promql, style
from .board import board, choice, choices
from .panels import RUN_COLUMN, RUN_CURVE_LINK, Column, Panel, chart, listing, runs_by_step
from .promql import last_seen, unclaimed

RUNS = 'run=~"$run"'
NOT_LOGGED = "The chosen runs have not logged it in this time range"


def per_run(metric: str, how: str = "avg") -> str:
    return unclaimed(promql.per_run(metric, RUNS, how))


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


def overlay(title: str, description: str, query: str, unit: str = "none") -> Panel:
    return runs_by_step(title, description, per_run("step", "max"), query, unit, empty=NOT_LOGGED)


def build() -> Dashboard:
    # fmt: off
    results = listing(
        "Settings and best results", "Every chosen run that was seen in this time range, the lowest eval loss first.",
        {
            "Run": RUN_COLUMN,
            "State": Column(promql.state(RUNS), "none", words=style.STATE_WORDS),
            "Model": Column("model"),
            "Batch size": Column("batch_size"),
            "Accumulation": Column("accumulation"),
            "Learning rate": Column("learning_rate"),
            "Optimizer": Column("optimizer"),
            "Step": Column(latest("step", "max"), "locale"),
            "Last loss": Column(latest("loss"), "none"),
            "Best eval loss": Column(best("eval_loss", "min"), "none"),
            "At step": Column(latest("best_eval_step", "max"), "locale"),
            "Best eval accuracy": Column(best("eval_accuracy", "max"), "none"),
        },
        labels_from=[unclaimed(settings())], sort="Best eval loss", empty="No run was seen in this time range",
    )
    curves = [
        overlay("Loss", "The mean of each run's ranks.", per_run("loss")),
        overlay("Eval loss", "Each run's last evaluation, as of each step.", per_run("eval_loss")),
        overlay("Eval accuracy", "On the scale that each run logged it in.", per_run("eval_accuracy")),
        overlay("Learning rate", "As last logged.", per_run("learning_rate", "max"), "sci"),
        overlay("Gradient norm", "The highest of each run's ranks.", per_run("grad_norm", "max")),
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
    return board("Compare", "Which run did better, and what differed?", rows, variables, since="now-6h")
