"""What every dashboard has: a data source to choose, links to the others, and rows of panels."""

from collections.abc import Mapping, Sequence
from itertools import count

from grafana_foundation_sdk.builders import dashboard as build
from grafana_foundation_sdk.models import dashboard as model

from .panels import DATASOURCE, Panel

VERSION = 1
TITLES = ("Overview", "Run", "Compare", "GPUs", "Cluster")


def board(
    title: str,
    description: str,
    rows: Mapping[str, Sequence[Panel]],
    variables: Sequence[build.QueryVariable] = (),
    since: str = "now-1h",
) -> model.Dashboard:
    """A row without a title has no heading."""
    source = build.DatasourceVariable("datasource").label("Data source").type("prometheus")
    made = (
        build.Dashboard(title)
        .uid(f"trainmon-{title.lower()}")
        .description(description)
        .version(VERSION)
        .tags(["trainmon"])
        .time(since, "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .variables(
            [source.current(model.VariableOption(text="Prometheus", value="trainmon-prometheus")), *variables]
        )
    )
    ids = count(1)
    for heading, panels in rows.items():
        if heading:
            made.with_row(build.Row(heading).id(next(ids)))
        for panel in panels:
            made.with_panel(panel.id(next(ids)))
    dashboard = made.build()
    dashboard.links = [_link(other) for other in TITLES if other != title]
    return dashboard


def _link(title: str) -> model.DashboardLink:
    url = f"/d/trainmon-{title.lower()}?var-datasource=${{datasource}}"
    link = build.DashboardLink(title).url(url).icon("dashboard").keep_time(True).build()
    link.placement = None  # type: ignore[assignment]  # the SDK's default hides it in a menu
    return link


def choice(name: str, label: str, values: str) -> build.QueryVariable:
    """One value, which Grafana does not escape as a pattern: match it with `promql.chosen`."""
    return (
        build.QueryVariable(name)
        .label(label)
        .datasource(DATASOURCE)
        .query(f"label_values({values})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
    )


def choices(name: str, label: str, values: str, *, everything: str | None = None) -> build.QueryVariable:
    """Several values, which Grafana escapes: match them with `=~`. `everything` is the pattern for All."""
    variable = choice(name, label, values).multi(True)
    if everything:
        variable.include_all(True).all_value(everything).current(
            model.VariableOption(text="All", value="$__all")
        )
    return variable
