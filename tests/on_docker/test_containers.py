"""`make test-compose`: the real containers with the demo, and each dashboard through Grafana."""

from urllib.parse import urlencode

import pytest

from support.browser import chromium
from support.compose_stack import ComposeStack, drawing_faults
from support.dashboards import NAMES, Query, load
from support.demo_views import VIEWS, push_a_loss_without_a_run, wait_until_all_answer
from support.exporter import wait_for
from trainmon.up.bundle import BUNDLE

PICTURES = BUNDLE / "build/dashboards"


@pytest.fixture(scope="module")
def stack():
    started = ComposeStack()
    started.compose("ls")  # fails at once, with Docker's own words, if there is no engine
    try:
        started.compose("up", "--build", "--wait")
        push_a_loss_without_a_run(started.demo)
        yield started
    finally:
        print(started.compose("logs", "--tail=30"))
        started.compose("down", "--volumes", "--rmi=local")


def test_every_query_has_data_through_grafana(stack):
    wait_until_all_answer(stack.prometheus("trainmon-demo"), timeout=300, read=stack.dashboard)


def test_the_demo_stays_out_of_the_users_prometheus(stack):
    def ask(expression):
        return stack.prometheus("trainmon-prometheus").answer(
            Query(expression, "query", {"query": expression})
        )

    wait_for(lambda: len(ask("up == 1")) == 3)
    assert ask('{run=~"demo/.+"} or {modelName="Simulated GPU"}') == []


@pytest.mark.parametrize("name", NAMES)
def test_grafana_draws_every_panel(stack, name):
    with chromium() as browser:
        for number, chosen in enumerate(VIEWS.get(name, [{}]), 1):
            variables = {
                f"var-{key}": value for key, value in (chosen | {"datasource": "trainmon-demo"}).items()
            }
            # Grafana loads only what is in view
            page = browser.new_page(viewport={"width": 1600, "height": 6000})
            page.goto(f"{stack.grafana}/d/trainmon-{name}?from=now-5m&to=now&{urlencode(variables)}")
            faults = drawing_faults(page, load(name))
            page.screenshot(path=PICTURES / f"{name}-{number}.png")
            assert faults == []
