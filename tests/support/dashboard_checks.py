"""Faults that Grafana passes over in silence. Each check yields what is wrong with a dashboard."""

import re
from itertools import combinations

from support.dashboards import NAMES, VARIABLE, load, panels

# Of Grafana's ids, those that have been looked up in its source. Look one up before you add it.
UNITS = {
    *(
        "none",
        "string",
        "short",
        "locale",
        "sci",
        "percent",
        "percentunit",
        "s",
        "dtdurations",
        "dateTimeAsIso",
        "dateTimeFromNow",
    ),
    *("bytes", "mbytes", "binBps", "celsius", "watt", "watth", "hertz"),
}
TRANSFORMATIONS = {
    *(
        "merge",
        "organize",
        "sortBy",
        "groupingToMatrix",
        "filterByValue",
        "filterFieldsByName",
        "convertFieldType",
    ),
}
PANEL_TYPES = {"timeseries", "trend", "stat", "table", "state-timeline"}
BUILT_IN = {"__range", "__range_s", "__interval", "__interval_ms", "__rate_interval"}
DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}


def nested(value, key):
    """Every value under that key, at any depth."""
    if isinstance(value, dict) and key in value:
        yield value[key]
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from nested(each, key)


def variables(dashboard):
    return {variable["name"]: variable for variable in dashboard["templating"]["list"]}


def units(dashboard):
    for panel in panels(dashboard):
        config = panel["fieldConfig"]
        used = [each["value"] for own in nested(config, "properties") for each in own if each["id"] == "unit"]
        used += [] if panel["type"] == "table" else [config["defaults"].get("unit")]
        yield from (f"{panel['title']}: unit {unit}" for unit in used if unit not in UNITS)


def transformations(dashboard):
    for steps in nested(dashboard, "transformations"):
        yield from (f"transformation {step['id']}" for step in steps if step["id"] not in TRANSFORMATIONS)


def panel_types(dashboard):
    yield from (f"type {panel['type']}" for panel in panels(dashboard) if panel["type"] not in PANEL_TYPES)


def datasources(dashboard):
    if variables(dashboard).get("datasource", {}).get("query") != "prometheus":
        yield "no variable for the data source"
    users = [*panels(dashboard), *dashboard["annotations"].get("list", ())]
    users += [each for each in variables(dashboard).values() if each["type"] == "query"]
    sources = [*(each.get("datasource") for each in users), *nested(dashboard, "datasource")]
    yield from (f"data source {source}" for source in sources if source != DATASOURCE)


def ids(dashboard):
    rows = [each for each in dashboard["panels"] if each["type"] == "row"]
    numbers = [each.get("id") for each in (*rows, *panels(dashboard))]
    if not all(numbers) or len(set(numbers)) < len(numbers):
        yield f"panel ids {numbers}"
    for panel in panels(dashboard):
        if len({target["refId"] for target in panel["targets"]}) < len(panel["targets"]):
            yield f"{panel['title']}: two queries have one refId"
    if "id" in dashboard or not dashboard.get("uid") or not dashboard.get("version"):
        yield "a dashboard needs a uid and a version, and no id"


def layout(dashboard):
    def cells(panel):
        at = panel["gridPos"]
        return {(at["x"] + x, at["y"] + y) for x in range(at["w"]) for y in range(at["h"])}

    for panel in dashboard["panels"]:
        if any(x >= 24 for x, _y in cells(panel)):
            yield f"{panel['title']} is off the grid"
    for group in (dashboard["panels"], *(each.get("panels", ()) for each in dashboard["panels"])):
        for one, other in combinations(group, 2):
            if cells(one) & cells(other):
                yield f"{one['title']} overlaps {other['title']}"


def wording(dashboard):
    for panel in panels(dashboard):
        texts = (
            panel.get("title"),
            panel.get("description"),
            panel["fieldConfig"]["defaults"].get("noValue"),
        )
        if not all(texts) or "\n" in panel["description"]:
            yield f"panel {panel['id']} needs a title, a line of description and a reason for being empty"
    for legend in nested(dashboard, "legendFormat"):
        if "{{gpu}}" in legend and "{{Hostname}}" not in legend:
            yield f"{legend} names no host"


def matchers(dashboard):
    """Grafana escapes a variable as a pattern only if it can have several values, and else wrongly."""
    known = variables(dashboard)
    for query in [*nested(dashboard, "expr"), *(each["query"] for each in known.values())]:
        names = {plain or braced.removesuffix(":raw") for plain, braced in VARIABLE.findall(query)}
        # `$1` is label_replace's.
        yield from (f"unknown variable {name}" for name in names - known.keys() - BUILT_IN - {"1"})
        for name in names & known.keys():
            several = known[name]["multi"] or known[name]["includeAll"]
            rest = query.replace(f'=~"${name}"' if several else f"=`${{{name}:raw}}`", "")
            if re.search(rf"\${{?{name}\b", rest):
                yield f"the matcher does not suit ${name}"


def links(dashboard):
    targets = {each["uid"]: variables(each) for each in map(load, NAMES)}
    for url in nested(dashboard, "url"):
        if url == "${page:raw}/monitor#/run/${run:percentencode}" and "page" in variables(dashboard):
            continue
        path, _, query = url.partition("?")
        given = dict(re.findall(r"var-(\w+)=([^&]*)", query))
        if "datasource" not in given or not given.keys() <= targets.get(path.removeprefix("/d/"), {}).keys():
            yield f"{url} leads nowhere, or to another data source"
        if any(
            name != "datasource" and not value.endswith(":percentencode}") for name, value in given.items()
        ):
            yield f"{url} does not escape a name"


CHECKS = (units, transformations, panel_types, datasources, ids, layout, wording, matchers, links)
