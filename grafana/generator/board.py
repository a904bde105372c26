"""What every dashboard has: a data source to choose, links to the others, and rows of panels."""

from collections.abc import Collection, Mapping, Sequence
from itertools import count

from grafana_foundation_sdk.builders import dashboard as build
from grafana_foundation_sdk.models import dashboard as model

from .panels import DATASOURCE, Panel

VERSION = 2
TITLES = ("Overview", "Run", "Compare", "GPUs", "Cluster")


def board(
    title: str,
    description: str,
    rows: Mapping[str, Sequence[Panel]],
    variables: Sequence[build.QueryVariable] = (),
    since: str = "now-1h",
    refresh: str = "30s",
    collapsed: Collection[str] = (),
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
        .refresh(refresh)
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .variables(
            [source.current(model.VariableOption(text="Prometheus", value="trainmon-prometheus")), *variables]
        )
    )
    ids = count(1)
    for heading, panels in rows.items():
        row = build.Row(heading).id(next(ids))
        if heading in collapsed:
            for panel in panels:
                row.with_panel(panel.id(next(ids)))
        if heading:
            made.with_row(row)
        for panel in () if heading in collapsed else panels:
            made.with_panel(panel.id(next(ids)))
    dashboard = made.build()
    dashboard.links = [_link(other) for other in TITLES if other != title]
    return dashboard


def _link(title: str) -> model.DashboardLink:
    url = f"/d/trainmon-{title.lower()}?var-datasource=${{datasource}}"
    # Compare looks back a week, which another dashboard's range would undo.
    return top_link(build.DashboardLink(title).url(url).icon("dashboard").keep_time(title != "Compare"))


def top_link(builder: build.DashboardLink) -> model.DashboardLink:
    link = builder.build()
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


def ranked_choice(name: str, label: str, query: str) -> build.QueryVariable:
    """Like `choice`, for the label of that name, with the series of the highest value first."""
    variable = choice(name, label, "").query(f"query_result(sort_desc({query}))")
    return variable.regex(f'/[{{ ]{name}="([^"]*)"/').sort(model.VariableSort.DISABLED)


def choices(name: str, label: str, values: str, *, everything: str | None = None) -> build.QueryVariable:
    """Several values, which Grafana escapes: match them with `=~`. `everything` is the pattern for All."""
    variable = choice(name, label, values).multi(True)
    if everything:
        variable.include_all(True).all_value(everything).current(
            model.VariableOption(text="All", value="$__all")
        )
    return variable
