import math
import time

from support.events import EventFile
from support.exporter import free_port, trainmon, wait_for
from support.programs import need_stack
from support.stack import Up

DAY = 86400


def test_whole_curves_reach_real_prometheus_and_a_second_run_changes_nothing(tmp_path):
    need_stack()
    logs, now = tmp_path / "logs", time.time()
    for name, start in (("旧 run", now - 30 * DAY), ("live", now - 60), ("ancient", now - 100 * DAY)):
        file = EventFile(logs / name, start)
        for step in range(1, 51):
            file.log(step, start + step // 2, {"loss": math.nan if step == 7 else step / 4, "other": 1})
        if name == "live":
            live = file

    with Up(tmp_path, "--logdir", logs, "--interval", "0.2") as up:
        up.wait_until_ready()
        wait_for(lambda: up.query('training_step{run="live"}'))
        live.log(51, time.time(), {"loss": 0.5})

        def curves(metric):
            found = up.api("query", query=f"{metric}[89d]", time=now)["result"]
            assert len({series["metric"]["run"] for series in found}) == len(found)
            return {series["metric"]["run"]: [value for _, value in series["values"]] for series in found}

        for _ in range(2):
            result = trainmon(
                "backfill", logs, "--prometheus-url", up.bare_url("prometheus"), "--data-dir", up.data_dir
            )
            assert "Loaded 200 points of 2 of 3 runs" in result.stdout, result.stderr
            assert "100 points were left out as older" in result.stdout
            losses = ["NaN" if step == 7 else f"{step / 4:g}" for step in range(1, 51)]
            assert curves("training_loss") == {"旧 run": losses, "live": losses}
            assert curves("training_step")["live"] == [str(step) for step in range(1, 51)]
        # One series, so the past and the scraped present are one curve.
        wait_for(lambda: up.query('training_loss{run="live"}') == {None: 0.5})
        # All three have a NaN and a rising loss. Only the one that was seen to train may alert for that.
        wait_for(lambda: up.api("query", query='ALERTS{run="live"}')["result"])
        assert up.api("query", query='ALERTS{run!="live"}')["result"] == []


def test_no_prometheus_is_one_line(tmp_path):
    result = trainmon("backfill", tmp_path, "--prometheus-url", f"http://127.0.0.1:{free_port()}")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "no Prometheus at" in result.stderr
