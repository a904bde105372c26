"""The kinds of panel. Each takes a title, a description, and `empty`: why it may have nothing to show."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple, TypeVar

from grafana_foundation_sdk.builders import common as options
from grafana_foundation_sdk.builders import dashboard as build
from grafana_foundation_sdk.builders import prometheus, stat, statetimeline, table, timeseries, trend
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from . import style
from .style import Levels

DATASOURCE = common.DataSourceRef("prometheus", "${datasource}")
GPU_LEGEND = "{{Hostname}} GPU {{gpu}}"
MAX_POINTS = 500  # A curve against time has this many. Grafana would ask for one a pixel.
# A run may fill only a little of the time range. Grafana rounds this up, and Prometheus allows 11,000.
MAX_STEP_POINTS = 7000
# A metric is shown as `locale`, which drops trailing zeros. Grafana's default would make 1.23 of 1.2341 and 1.2262.
METRIC = "metric"
DECIMALS = {METRIC: 6, "sci": 2, "dtdurations": 1}
WIDTHS: dict[str | None, int] = {
    "dateTimeFromNow": 150,
    METRIC: 100,
    "dtdurations": 175,
    "dateTimeAsIso": 165,
    "locale": 90,
}
HEAT_MAP_COLUMNS, HEAT_MAP_ROWS = 120, 32

Panel = timeseries.Panel | trend.Panel | stat.Panel | table.Panel | statetimeline.Panel
P = TypeVar("P", timeseries.Panel, trend.Panel, stat.Panel, table.Panel, statetimeline.Panel)


class Column(NamedTuple):
    """A table's column: the value of the query `source`, or if it has no unit, the label of that name."""

    source: str
    unit: str | None = None
    levels: Levels | None = None
    words: model.ValueMap | None = None
    link: Mapping[str, str] | None = None
    bar: bool = False
    width: int | None = None  # A text of any length has this many pixels at least, and wraps.


def link(title: str, dashboard: str, **variables: str) -> dict[str, str]:
    chosen = "".join(f"&var-{name}=${{{source}:percentencode}}" for name, source in variables.items())
    url = f"/d/trainmon-{dashboard}?var-datasource=${{datasource}}&${{__url_time_range}}{chosen}"
    return {"title": title, "url": url}


RUN_COLUMN = Column("run", link=link("This run", "run", run="__value.raw"), width=230)
HEALTH_COLUMN = Column("verdict", words=style.VERDICT_WORDS, width=170)
HOST_COLUMN = Column("Hostname", link=link("This host's GPUs", "gpus", host="__value.raw"), width=130)
GPU_COLUMN = Column("gpu", link=link("This GPU", "gpus", host="__data.fields.Hostname", gpu="__value.raw"))
RUN_CURVE_LINK = link("This run", "run", run="__field.labels.run")
GPU_CURVE_LINK = link("This GPU", "gpus", host="__field.labels.Hostname", gpu="__field.labels.gpu")


def figure(
    title: str,
    description: str,
    query: str,
    unit: str,
    *,
    empty: str,
    width: int = 4,
    label: str | None = None,
    name: str | None = None,
    levels: Levels = style.UNJUDGED,
    words: model.ValueMap | None = None,
    links: Sequence[build.DashboardLink] = (),
) -> stat.Panel:
    """One number as of the end of the time range, or the text of one of its labels. `name` is a legend above it."""
    # `lastNotNull` would pass over a NaN.
    shown = options.ReduceDataOptions().calcs(["last"]).fields("" if name else f"/^{label or 'Value'}$/")
    panel = _with_unit(_described(stat.Panel(), title, description, empty, width, 4), unit)
    target = _query(0, query).legend_format(name) if name else _table_query(0, query)
    panel.with_target(target.instant()).reduce_options(shown).graph_mode(common.BigValueGraphMode.NONE)
    panel.text_mode(common.BigValueTextMode.VALUE_AND_NAME if name else common.BigValueTextMode.VALUE)
    panel.mappings([words] if words else []).data_links(list(links)).wide_layout(False)
    return panel.thresholds(_thresholds(levels)).color_scheme(_colours(model.FieldColorModeId.THRESHOLDS))


def chart(
    title: str,
    description: str,
    curves: Mapping[str, str],
    unit: str,
    *,
    empty: str,
    width: int = 8,
    colours: Mapping[str, str] | None = None,
    marks: Levels | None = None,
    top: float | None = None,
    link: Mapping[str, str] | None = None,
) -> timeseries.Panel:
    """Curves against time. `curves` holds a query for each legend."""
    panel = _lines(_described(timeseries.Panel(), title, description, empty, width, 8), unit, colours or {})
    panel.targets(_curve_queries(curves))
    if GPU_LEGEND in curves:
        for index, colour in enumerate(style.GPU_COLOURS):
            panel.override_by_regexp(f"/.*GPU ({index}|{index + 8})$/", properties({"color": _fixed(colour)}))
    if top:
        panel.min(0).axis_soft_max(top)
    if marks:
        dashed = options.GraphThresholdsStyleConfig().mode(common.GraphThresholdsStyleMode.DASHED)
        panel.thresholds(
            _thresholds(tuple(each for each in marks if each[1] != style.GOOD))
        ).thresholds_style(dashed)
    if link:
        panel.override_by_query("A", properties({"links": [link]}))
    return panel


def by_step(
    title: str,
    description: str,
    step: str,
    curves: Mapping[str, str],
    *,
    empty: str,
    colours: Mapping[str, str],
) -> trend.Panel:
    """One run's curves against its step."""
    panel = _against_step(title, description, step, curves, METRIC, empty, colours)
    return panel.with_transformation(_transformation("organize", excludeByName={"run": True}))


def runs_by_step(
    title: str, description: str, step: str, query: str, unit: str, *, empty: str
) -> trend.Panel:
    """A curve for each run against its own step."""
    panel = _against_step(title, description, step, {"value": query}, unit, empty, {})
    # The sort has come first: afterwards the step's field has another name.
    return panel.with_transformation(_matrix(rows="step", columns="run", values="value"))


def _against_step(
    title: str,
    description: str,
    step: str,
    curves: Mapping[str, str],
    unit: str,
    empty: str,
    colours: Mapping[str, str],
) -> trend.Panel:
    """The trend panel takes one frame, whose first number is the x axis and must ascend."""
    queries = {"step": step, **curves}
    names = {f"Value #{ascii_uppercase[index]}": name for index, name in enumerate(queries)}
    unknown = [{"fieldName": name, "config": {"id": "isNull", "options": {}}} for name in list(queries)[:2]]
    panel = _lines(_described(trend.Panel(), title, description, empty, 12, 9), unit, colours).span_nulls(
        True
    )
    panel.max_data_points(MAX_STEP_POINTS)
    panel.targets([_table_query(index, query).range() for index, query in enumerate(queries.values())])
    panel.override_by_name("step", properties({"unit": "locale", "decimals": 0, "custom.axisLabel": "step"}))
    return panel.transformations(
        [
            _transformation("merge"),
            _transformation("organize", excludeByName={"Time": True}, renameByName=names),
            _transformation("filterByValue", type="exclude", match="any", filters=unknown),
            _transformation("sortBy", sort=[{"field": "step"}]),
        ]
    )


def listing(
    title: str,
    description: str,
    columns: Mapping[str, Column],
    *,
    empty: str,
    sort: str,
    labels_from: Sequence[str] = (),
    width: int = 24,
    height: int = 8,
) -> table.Panel:
    """Queries joined on their labels. `sort` is a column, after a minus sign if it descends.

    `labels_from` are queries whose values are not shown. They come first, since only then may one of them
    have several rows for the same labels of the others, as when two runs share a GPU.
    """
    queries = [*labels_from, *(column.source for column in columns.values() if column.unit)]
    values = [f"Value #{letter}" for letter in ascii_uppercase[: len(queries)]] if queries[1:] else ["Value"]
    shown = iter(values[len(labels_from) :])
    names = {next(shown) if column.unit else column.source: name for name, column in columns.items()}
    order = options.TableSortByFieldState().display_name(sort.lstrip("-")).desc(sort.startswith("-"))

    panel = _described(table.Panel(), title, description, empty, width, height).sort_by([order]).min_width(80)
    panel.targets([_table_query(index, query).instant() for index, query in enumerate(queries)])
    panel.thresholds(_thresholds(style.UNJUDGED)).color_scheme(_colours(model.FieldColorModeId.THRESHOLDS))
    panel.transformations(
        [
            _transformation("merge"),
            _transformation("filterFieldsByName", include={"names": list(names)}),
            _transformation(
                "organize", indexByName={field: at for at, field in enumerate(names)}, renameByName=names
            ),
        ]
    )
    for name, column in columns.items():
        panel.override_by_name(
            name, properties(_column_settings(name, column) | {"custom.wrapHeaderText": True})
        )
    panel.build().options.footer = None  # type: ignore[attr-defined]  # the SDK's default, which Grafana has dropped
    return panel


def _column_settings(title: str, column: Column) -> dict[str, Any]:
    # Without a `noValue` of its own, each blank cell would hold the reason for an empty table.
    settings: dict[str, Any] = {"unit": _unit_id(column.unit or "string"), "noValue": "-"}
    if column.unit in DECIMALS:
        settings["decimals"] = DECIMALS[column.unit]
    if width := column.width:
        settings |= {"custom.minWidth": width, "custom.wrapText": True}
    else:
        # Grafana shares the rest of the width equally, which would waste it on numbers.
        fitting = max(
            8 * len(max(title.split(), key=len)) + 40, 140 if column.bar else WIDTHS.get(column.unit, 80)
        )
        settings["custom.width"] = fitting
    if column.levels:
        settings |= {
            "thresholds": _thresholds(column.levels).build(),
            "custom.cellOptions": {"type": "color-text"},
        }
    if column.words:
        settings |= {"mappings": [column.words], "custom.cellOptions": {"type": "color-text"}}
    if column.bar:
        settings |= {"min": 0, "max": 100 if column.unit == "percent" else 1, "decimals": 0}
        settings["custom.cellOptions"] = {"type": "gauge", "mode": "basic", "valueDisplayMode": "text"}
    if column.link:
        settings["links"] = [column.link]
    return settings


def timeline(
    title: str,
    description: str,
    rows: Mapping[str, str],
    *,
    empty: str,
    width: int,
    height: int = 6,
    words: model.ValueMap | None = None,
    colours: Mapping[str, str] | None = None,
) -> statetimeline.Panel:
    """A bar wherever a series exists. `words` colours it by its value, or `colours` by a pattern for its name."""
    panel = _bars(title, description, empty, width, height).unit("none").max_data_points(MAX_POINTS)
    panel.targets(_curve_queries(rows)).color_scheme(
        _colours(model.FieldColorModeId.FIXED).fixed_color(style.NEUTRAL)
    )
    panel.mappings([words] if words else []).show_value(
        common.VisibilityMode.AUTO if words else common.VisibilityMode.NEVER
    )
    if height < 8:
        panel.build().options.per_page = 0  # type: ignore[attr-defined]  # page buttons would take the room
    for pattern, colour in (colours or {}).items():
        panel.override_by_regexp(f"/{pattern}/", properties({"color": _fixed(colour)}))
    return panel


def heat_map(
    title: str,
    description: str,
    query: str,
    unit: str,
    levels: Levels,
    *,
    row: str,
    highest_first: bool,
    empty: str,
    height: int = 11,
) -> statetimeline.Panel:
    """The rows whose means are the most extreme, in that order. `query` has one series for each `row` label.

    Prometheus and Grafana's heatmap panel both order rows by name. So each row's mean travels as a label,
    by which the frame is sorted, and a state timeline draws it.
    """
    mean = f"avg_over_time(({query})[$__range:$__interval] @ end())"
    chosen = (
        f'count_values by ({row}) ("mean", {"topk" if highest_first else "bottomk"}({HEAT_MAP_ROWS}, {mean}))'
    )
    panel = _bars(title, description, empty, 12, height).unit(unit).max_data_points(HEAT_MAP_COLUMNS)
    panel.per_page(2 * height - 6)
    panel.with_target(_table_query(0, f"({query}) * on ({row}) group_left (mean) {chosen}").range())
    panel.thresholds(_thresholds(levels)).color_scheme(_colours(model.FieldColorModeId.THRESHOLDS))
    panel.merge_values(False).show_value(common.VisibilityMode.NEVER).legend(
        options.VizLegendOptions().show_legend(True)
    )
    for each in (
        _transformation(
            "convertFieldType", conversions=[{"targetField": "mean", "destinationType": "number"}]
        ),
        _transformation("sortBy", sort=[{"field": "mean", "desc": highest_first}]),
        _matrix(rows="Time", columns=row, values="Value"),
        _transformation("sortBy", sort=[{"field": f"Time\\{row}"}]),
    ):
        panel.with_transformation(each)
    return panel


def properties(settings: Mapping[str, Any]) -> list[model.DynamicConfigValue]:
    return [model.DynamicConfigValue(name, value) for name, value in settings.items()]


def _described(panel: P, title: str, description: str, empty: str, width: int, height: int) -> P:
    return (
        panel.title(title)
        .description(description)
        .no_value(empty)
        .datasource(DATASOURCE)
        .span(width)
        .height(height)
    )


def _unit_id(unit: str) -> str:
    return "locale" if unit == METRIC else unit


def _with_unit(panel: P, unit: str) -> P:
    return panel.unit(unit) if unit not in DECIMALS else panel.unit(_unit_id(unit)).decimals(DECIMALS[unit])


def _fixed(colour: str) -> dict[str, str]:
    return {"mode": "fixed", "fixedColor": colour}


L = TypeVar("L", timeseries.Panel, trend.Panel)


def _lines(panel: L, unit: str, colours: Mapping[str, str]) -> L:
    # By name, so that a run or a GPU has one colour in every panel.
    _with_unit(panel, unit).color_scheme(_colours(model.FieldColorModeId.PALETTE_CLASSIC_BY_NAME))
    panel.legend(options.VizLegendOptions().show_legend(True)).max_data_points(MAX_POINTS)
    panel.tooltip(
        options.VizTooltipOptions().mode(common.TooltipDisplayMode.MULTI).sort(common.SortOrder.DESCENDING)
    )
    for name, colour in colours.items():
        panel.override_by_name(name, properties({"color": _fixed(colour)}))
    return panel


def _bars(title: str, description: str, empty: str, width: int, height: int) -> statetimeline.Panel:
    panel = _described(statetimeline.Panel(), title, description, empty, width, height).fill_opacity(90)
    # An empty answer is a frame with no fields. Unless this drops it, the panel complains of a missing time field.
    return panel.with_transformation(_transformation("filterFieldsByName", include={"pattern": ".*"}))


def _query(index: int, expression: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id(ascii_uppercase[index]).datasource(DATASOURCE).expr(expression)


def _table_query(index: int, expression: str) -> prometheus.Dataquery:
    return _query(index, expression).format(PromQueryFormat.TABLE)


def _curve_queries(curves: Mapping[str, str]) -> list[Any]:
    return [
        _query(index, query).legend_format(legend).range()
        for index, (legend, query) in enumerate(curves.items())
    ]


def _transformation(name: str, **settings: Any) -> model.DataTransformerConfig:
    return model.DataTransformerConfig(id_val=name, options=settings)


def _matrix(*, rows: str, columns: str, values: str) -> model.DataTransformerConfig:
    return _transformation(
        "groupingToMatrix", rowField=rows, columnField=columns, valueField=values, emptyValue="null"
    )


def _thresholds(levels: Levels) -> build.ThresholdsConfig:
    return build.ThresholdsConfig().steps([model.Threshold(value, colour) for value, colour in levels])


def _colours(mode: model.FieldColorModeId) -> build.FieldColor:
    return build.FieldColor().mode(mode)
