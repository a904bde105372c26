"""Alerts on their way from real Prometheus and Alertmanager to the page."""

from playwright.sync_api import expect

from support.exporter import wait_for
from support.gpus import StandInGpus
from support.programs import need_stack
from support.pushes import Pusher, api
from support.stack import Up, hurried_trainmon

OWN_RULE = """
groups:
  - name: mine
    rules:
      - alert: <b>Mine</b>
        expr: vector(1) and on () training_step
        annotations: { summary: Someone's own rule }
"""


def test_alerts_reach_the_right_column_and_the_timelines_that_they_concern(tmp_path, visit):
    need_stack()
    gpus = StandInGpus(tmp_path / "gpus", 2)
    command = hurried_trainmon(tmp_path / "bundle")
    (tmp_path / "bundle/prometheus/rules/mine.yml").write_text(OWN_RULE)
    with Up(tmp_path, "--interval=0.2", env=gpus.env, trainmon=command) as stack:
        stack.wait_until_ready()
        for name, gpu in [("hot", 0), ("shares", 0), ("cool", 1)]:
            Pusher(stack, name, gpus=[gpus.uuid(gpu)]).train([1, 2])
        gpus.set(0, temperature=91)

        def alerts_of(name):
            return {alert["name"] for alert in api(stack, "run", name=name)["alerts"]}

        wait_for(lambda: alerts_of("shares") >= {"GpuTemperatureHigh", "<b>Mine</b>"}, timeout=60)
        assert "GpuTemperatureHigh" in alerts_of("hot") - alerts_of("cool")
        page = visit(stack.url("exporter"), "#/run/hot?view=timeline", locale="zh-CN")
        for column in ("#alerts", "main"):
            expect(page.locator(f"{column} .event", has_text="GPU 0 温度为 91 °C")).to_contain_text(
                "检查风扇"
            )
            expect(page.locator(f"{column} .critical", has_text="<b>Mine</b>")).to_contain_text("own rule")
        page.close()
