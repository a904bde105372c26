import re
from pathlib import Path

import click
import pytest

from support.exporter import free_port, trainmon
from trainmon.cli.serve import serve
from trainmon.model.metrics import DECLARED

DOCS = Path(__file__).parents[2] / "docs"


def options(tmp_path, content, *arguments):
    path = tmp_path / "trainmon.yml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return serve.make_context("serve", ["--config", str(path), *arguments]).params


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINMON_INTERVAL", "2")
    monkeypatch.setenv("TRAINMON_STALL_AFTER", "2")
    found = options(tmp_path, "interval: 1\nstall-after: 1\nkeep_ended: 1\n", "--interval", "3")
    assert (found["interval"], found["stall_after"], found["keep_ended"]) == (3, 2, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_stay_as_typed(tmp_path, encoding):
    found = options(tmp_path, "notify: off\r\ntoken: 0123\r\nlogdir: ~/训练 a\r\n".encode(encoding))
    assert (found["notify"], found["token"], found["logdir"]) == ("off", "0123", (Path.home() / "训练 a",))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("logdirs: [a]", "the nearest is 'logdir'"),
        ("interval: 1\ninterval: 2", "line 2: 'interval' is given twice"),
        ("stall_after: 1\nstall-after: 2", "line 2: 'stall-after' is given twice"),
        ("stall_after: 5m", "trainmon.yml: 'stall_after': '5m' is not a number of seconds"),
        *((f"interval: {text}", "seconds above 0") for text in ("0", "-1", "nan")),
        ("host_logdri: a", "the nearest is 'logdir'"),
        ("listen: 9400", "trainmon.yml: 'listen': '9400' is not HOST:PORT"),
        *(
            (f"notify: off\ninterval{gap}1\ntoken: a", "line 2: write `key: value`")
            for gap in [":", "：", ":\xa0"]
        ),
        ("interval:1", "a space after each colon"),
        ("logdir:\n\t- a", "line 2"),
        ("listen: [a, b]", "takes plain text"),
        ("logdir: 训练".encode("gbk"), "save it as UTF-8"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, content, said):
    with pytest.raises(click.UsageError, match=re.escape(said)):
        options(tmp_path, content)


def test_the_reference_pages_list_every_option_and_metric():
    configuration, metrics = (DOCS / "configuration.md").read_text(), (DOCS / "metrics.md").read_text()
    flags = [param.opts[0] for param in serve.params if not param.hidden]
    assert [flag for flag in flags if f"`{flag}" not in configuration] == []
    assert set(re.findall(r"`((?:training|trainmon)_\w+)", metrics)) >= DECLARED.keys()


@pytest.mark.parametrize("key", ["logdir", "log", "data_dir", "collectors", "hostname"])
def test_what_the_locale_cannot_spell_is_refused_with_the_fix(tmp_path, key):
    path = tmp_path / "trainmon.yml"
    path.write_bytes(f"{key}: 训练".encode())
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "XDG_STATE_HOME": str(tmp_path), "PATH": ""}
    done = trainmon("up", "--config", path, "--listen", f"127.0.0.1:{free_port()}", env=env, cwd=tmp_path)
    assert done.returncode and done.stderr.endswith("set PYTHONUTF8=1\n"), done.stderr


def test_a_tilde_that_names_no_user_stays_as_in_a_shell(tmp_path):
    assert options(tmp_path, "logdir: ~runs")["logdir"] == (Path("~runs"),)


def test_an_empty_list_item_is_not_the_working_directory(tmp_path):
    assert options(tmp_path, "logdir:\n  - /runs\n  -\n")["logdir"] == (Path("/runs"),)


def test_a_misread_secret_is_not_shown(tmp_path):
    with pytest.raises(click.UsageError, match="put quotes") as refusal:
        options(tmp_path, "token: {hush}")
    assert "hush" not in refusal.value.message


def test_the_list_of_commands_cuts_no_summary_short():
    commands = trainmon("-h", env={"COLUMNS": "80"}).stdout.partition("Commands:")[2]
    assert "doctor" in commands and "..." not in commands


def test_a_hidden_option_is_not_suggested():
    said = trainmon("serve", "--logdri", "a").stderr
    assert ("--logdir" in said, "--host-logdir" in said) == (True, False)
