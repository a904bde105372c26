"""Real Chromium before a real stack: what another site's page can do, and silences from our own."""

import json
import threading
import time
from datetime import datetime, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cramjam
import pytest
from playwright.sync_api import expect

from support.exporter import request, wait_for
from support.programs import need_stack
from support.pushes import Pusher, api
from support.stack import TIMEOUT, Up, Webhook, hurried_trainmon
from trainmon.sources.prometheus_api import WriteRequest

CRASH = {"outcome": "failed", "error": "RuntimeError: boom"}
JSON = {"Content-Type": "application/json"}
# The answer's text if the page may read it, and otherwise null.
FETCH = """([url, options]) => {
  if (Array.isArray(options.body)) options.body = new Uint8Array(options.body);
  return fetch(url, { credentials: "include", ...options }).then((answer) => (answer.ok ? answer.text() : null), () => null);
}"""


@pytest.fixture(scope="module")
def webhook():
    with Webhook() as started:
        yield started


@pytest.fixture(scope="module")
def stack(tmp_path_factory, webhook):
    need_stack()
    directory = tmp_path_factory.mktemp("closed")
    command = hurried_trainmon(directory / "bundle")
    env = {"TRAINMON_WEBHOOK_URL": webhook.url, "TRAINMON_TOKEN": ""}
    with Up(directory, "--interval=0.2", env=env, trainmon=command) as started:
        started.wait_until_ready()
        wait_for(lambda: started.api("alertmanagers")["activeAlertmanagers"], TIMEOUT)
        yield started


class EmptyPage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(b"<p>Another site")


@pytest.fixture
def other_site():
    with ThreadingHTTPServer(("127.0.0.1", 0), EmptyPage) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://other.example:{server.server_port}"
        server.shutdown()


def silence_of(*matchers):
    now = datetime.now(timezone.utc).isoformat()
    times = {"startsAt": now, "endsAt": "2099-01-01T00:00:00Z"}
    return json.dumps({"matchers": matchers, "createdBy": "ann", "comment": "<b>a sweep</b>", **times})


def remote_write(name):
    samples = [{"value": 1, "timestamp": int(1000 * time.time())}]
    series = {"labels": [{"name": "__name__", "value": name}], "samples": samples}
    return bytes(cramjam.snappy.compress_raw(WriteRequest(timeseries=[series]).SerializeToString()))


def sent(webhook):
    return {alert["labels"].get("run") for alert in webhook.alerts if alert["status"] == "firing"}


def test_another_site_neither_reads_nor_writes_even_by_dns_rebinding(stack, browser, other_site):
    alert = json.dumps([{"labels": {"alertname": "Forged"}}])
    silence = silence_of({"name": "alertname", "value": "Forged", "isRegex": False})
    reads = {
        "prometheus": "/api/v1/query?query=up",
        "alertmanager": "/api/v2/alerts",
        "exporter": "/api/overview",
    }
    writes = [
        ("prometheus", "/api/v1/write", list(remote_write("forged"))),
        *(("alertmanager", f"/api/{version}/alerts", alert) for version in ("v1", "v2")),
        *(("alertmanager", f"/api/{version}/silences", silence) for version in ("v1", "v2")),
        ("exporter", "/api/silences", json.dumps({"labels": {"alertname": "Forged"}, "seconds": 600})),
    ]

    def attempt(page, name, base):
        assert page.evaluate(FETCH, [base + reads[name], {}]) is None
        assert page.evaluate(FETCH, [base + reads[name], {"credentials": "omit"}]) is None
        for path, body in (each[1:] for each in writes if each[0] == name):
            for options in ({"mode": "no-cors"}, {"headers": JSON, "credentials": "omit"}):
                page.evaluate(FETCH, [base + path, {"method": "POST", "body": body, **options}])

    for name in reads:
        page = browser.new_page(http_credentials={"username": "trainmon", "password": "a guess"})
        page.goto(other_site)
        assert page.evaluate(FETCH, [other_site, {}]) == "<p>Another site"
        attempt(page, name, stack.bare_url(name))
        # After a rebinding, the site's script has the server's own origin, as it has on the page of a refusal.
        rebound = f"http://other.example:{stack.ports[name]}"
        assert page.goto(rebound + reads[name]).status == (403 if name == "exporter" else 401)
        attempt(page, name, rebound)
        page.close()

    assert "Forged" not in stack.get("alertmanager", "/api/v2/alerts") + stack.get(
        "alertmanager", "/api/v2/silences"
    )
    assert stack.query("forged") == {}
    # The same body is taken with the login.
    assert request(stack.url("prometheus") + "/api/v1/write", remote_write("honest"))[0] == 204
    wait_for(lambda: stack.query("honest"))


def test_one_click_silences_a_crash_and_one_ends_the_silence(stack, webhook, visit):
    Pusher(stack, "loop").train([1, 2], end=CRASH)
    page = visit(stack.url("exporter"))
    card = page.locator("#alerts .event", has_text="loop")
    card.get_by_role("button", name="2 hours").click()
    expect(card).to_contain_text("Silenced by trainmon (127.0.0.1) until")
    (silence,) = (
        each for each in api(stack, "overview")["silences"] if ["run", "=", "loop"] in each["matchers"]
    )
    assert silence["end"] - silence["start"] == pytest.approx(7200, abs=TIMEOUT)
    wait_for(lambda: any(alert["silence"] for alert in api(stack, "run", name="loop")["alerts"]), TIMEOUT)
    expect(card).to_have_count(1)

    page.locator(".silence", has_text='run="loop"').get_by_role("button", name="End the silence").click()
    expect(card.get_by_role("button", name="2 hours")).to_be_visible()
    wait_for(lambda: "loop" in sent(webhook), TIMEOUT)


def test_a_crash_under_someones_silence_is_not_sent_and_leaves_a_trace(stack, webhook, visit):
    silence = silence_of({"name": "run", "value": "sweep-.*", "isRegex": True})
    assert request(stack.url("alertmanager") + "/api/v2/silences", silence.encode(), headers=JSON)[0] == 200
    Pusher(stack, "sweep-1").train([1, 2], end=CRASH)
    page = visit(stack.url("exporter"), "#/run/sweep-1?view=timeline", locale="zh-CN")
    expect(page.locator("#alerts .event", has_text="sweep-1")).to_contain_text(
        "已被 ann 静默", timeout=1000 * TIMEOUT
    )
    expect(page.locator("main .silenced")).to_contain_text("已被 ann 静默")
    expect(page.locator(".silence", has_text='run=~"sweep-.*"')).to_contain_text("<b>a sweep</b>")

    Pusher(stack, "control").train([1, 2], end=CRASH)
    wait_for(lambda: "control" in sent(webhook), TIMEOUT)
    assert "sweep-1" not in sent(webhook)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"labels": {}, "seconds": 60}, 400),
        ({"labels": {"run": "a"}, "seconds": 1e12}, 400),
        ({"labels": {"run": ""}, "seconds": 60}, 502),  # Alertmanager refuses what would match everything.
    ],
)
def test_a_bad_silence_is_refused(stack, body, status):
    assert stack.request("/api/silences", json.dumps(body).encode())[0] == status


def test_without_alertmanager_the_page_offers_no_silence(exporter, visit):
    Pusher(exporter, "alone").train([1, 2], end=CRASH)
    card = visit(exporter.url).locator("#alerts .event", has_text="alone")
    expect(card).to_contain_text("boom")
    expect(card.get_by_role("button")).to_have_text(["Dismiss"])
    assert exporter.request("/api/silences", b'{"labels": {"run": "a"}, "seconds": 60}')[0] == 409
