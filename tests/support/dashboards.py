"""The dashboards' queries, with their variables filled in as Grafana fills them.

prometheus = Prometheus("http://127.0.0.1:9090")
for query in queries(load("run"), prometheus, Span(start, end), run="qwen-sft"):
    prometheus.answer(query)
"""

import json
import math
import re
from typing import NamedTuple
from urllib.parse import urlencode

from support.exporter import request
from trainmon.up.bundle import BUNDLE

DIRECTORY = BUNDLE / "grafana/dashboards"
NAMES = sorted(path.stem for path in DIRECTORY.glob("*.json"))
SCRAPE_SECONDS = 5  # the data source's `timeInterval`
PIXELS = 1000  # a panel with no `maxDataPoints` asks for a point a pixel
# Grafana rounds an interval to a nearby one of these.
INTERVALS = (5, 10, 15, 20, 30, 60, 120, 300, 600, 900, 1200, 1800, 3600, 7200, 10800, 21600, 43200, 86400)
VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+(?::raw)?)\})")


class Span(NamedTuple):
    start: float
    end: float


class Query(NamedTuple):
    place: str  # a panel's title and the query's letter, `variable NAME` or `annotation NAME`
    path: str  # under /api/v1/
    parameters: dict


class Prometheus:
    """Prometheus's API, or Grafana's proxy to it."""

    def __init__(self, url):
        self.url = url

    def answer(self, query):
        """The series, or a variable's values."""
        url, form = f"{self.url}/api/v1/{query.path}", urlencode(query.parameters)
        status, text = (
            request(url, form.encode()) if "query" in query.parameters else request(f"{url}?{form}")
        )
        assert status == 200, f"{query.place}: {text}"
        data = json.loads(text)["data"]
        return data if isinstance(data, list) else data["result"]


def load(name):
    return json.loads((DIRECTORY / f"{name}.json").read_text("utf-8"))


def panels(dashboard):
    """A collapsed row holds its panels."""
    return [
        panel
        for each in dashboard["panels"]
        for panel in (each["panels"] if each["type"] == "row" else [each])
    ]


def queries(dashboard, prometheus, span, **chosen):
    """Every variable's, annotation's and panel's query. A variable that is not `chosen` has its default."""
    values = {}
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            name = variable["name"]
            query, options = _options(variable, fill(variable["query"], values), prometheus, span)
            yield query
            values[name] = _text_of(variable, chosen.get(name), options)
            values[f"{name}:raw"] = chosen.get(name) or next(iter(options), "")
    for annotation in dashboard["annotations"].get("list", ()):
        yield _query(f"annotation {annotation['name']}", annotation["target"], values, span, PIXELS)
    for panel in panels(dashboard):
        for target in panel["targets"]:
            place = f"{panel['title']} {target['refId']}"
            yield _query(place, target, values, span, panel.get("maxDataPoints", PIXELS))


def _options(variable, text, prometheus, span):
    """A variable's query, and its values in the order of its menu."""
    place = f"variable {variable['name']}"
    if ranked := re.fullmatch(r"query_result\((.+)\)", text):
        query = _query(place, {"expr": ranked[1], "instant": True}, {}, span, PIXELS)
        lines = (
            ", ".join(f'{k}="{v}"' for k, v in each["metric"].items()) for each in prometheus.answer(query)
        )
        return query, [re.search(variable["regex"].strip("/"), f"{{{line}}} 1 0")[1] for line in lines]
    selector, label = re.fullmatch(r"label_values\((.+),\s*(.+)\)", text).groups()
    query = Query(place, f"label/{label}/values", {"match[]": selector, **span._asdict()})
    return query, sorted(prometheus.answer(query))


def unanswered(dashboard, prometheus, span, views):
    """The places that have no data in any of these views, each of which is a choice of variables."""
    places, answered = set(), set()
    for chosen in views:
        for query in queries(dashboard, prometheus, span, **chosen):
            places.add(query.place)
            if prometheus.answer(query):
                answered.add(query.place)
    return places - answered


def fill(text, values):
    return VARIABLE.sub(lambda found: str(values.get(found[1] or found[2], found[0])), text)


def _text_of(variable, chosen, options):
    if chosen is None and variable["includeAll"]:
        return variable["allValue"]  # which is not escaped
    chosen = [chosen] if isinstance(chosen, str) else chosen or options[:1] or [""]
    if not (variable["multi"] or variable["includeAll"]):
        return chosen[0].replace("\\", "\\\\").replace("'", "\\\\'")
    patterns = [re.sub(r"[$^*{}\[\]'+?.()|]", r"\\\\\g<0>", each.replace("\\", "\\" * 4)) for each in chosen]
    return f"({'|'.join(patterns)})" if patterns[1:] else patterns[0]


def _query(place, target, values, span, points):
    seconds = round(span.end - span.start)
    step = min(INTERVALS, key=lambda interval: abs(interval - seconds / points))
    built_in = {
        "__range": f"{seconds}s",
        "__range_s": seconds,
        "__interval": f"{step}s",
        "__interval_ms": 1000 * step,
        "__rate_interval": f"{max(step + SCRAPE_SECONDS, 4 * SCRAPE_SECONDS)}s",
    }
    expression = fill(target["expr"], values | built_in)
    if target.get("instant"):
        return Query(place, "query", {"query": expression, "time": span.end})
    start, end = (step * math.floor(moment / step) for moment in span)
    return Query(place, "query_range", {"query": expression, "start": start, "end": end, "step": step})
