"""The manual's links lead somewhere, its commands parse, and its snippets run."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

import trainmon
from support.exporter import trainmon as run_command
from support.programs import need
from trainmon.cli.main import COMMANDS
from trainmon.cli.main import trainmon as cli
from trainmon.model.finding import KINDS
from trainmon.model.runbooks import RUNBOOKS
from trainmon.notify.targets import targets_in
from trainmon.terminal.run_table import HEALTHS, STATES

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(language, *names):
    pages = [page for page in PAGES if not names or page.stem in names]
    return [text for page in pages for kind, text in BLOCK.findall(page.read_text()) if kind == language]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_every_page_is_in_the_readme():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES if page.name not in readme] == ["README.md"]


def test_every_command_parses():
    inline = (span for page in PAGES for span in re.findall(r"`([^`\n]+)`", page.read_text()))
    lines = [*inline, *(line for text in blocks("sh") for line in text.replace("\\\n", " ").splitlines())]
    commands = [
        found[1] for line in lines if (found := re.search(r"(?:^|[|] |exec \w+ )trainmon ([a-z][^|]*)", line))
    ]
    assert {command.split()[0] for command in commands} == set(COMMANDS)
    for name, *words in (shlex.split(command, comments=True) for command in commands):
        own = words[: words.index("--")] if "--" in words else words
        known = {"--help", *(flag for param in cli.get_command(None, name).params for flag in param.opts)}
        assert {word.partition("=")[0] for word in own if re.match(r"--?\w", word)} <= known, (name, words)
    targets = {found[1] for line in lines if (found := re.match(r"make ([a-z-]+)\b", line))}
    assert targets <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    for text in blocks("sh"):
        subprocess.run(["bash", "-n"], input=text, text=True, check=True)


def test_every_variable_is_one_that_is_read():
    files = [
        *ROOT.glob("exporter/trainmon/**/*.py"),
        *ROOT.glob("docker-compose*.yml"),
        ROOT / "grafana/start.sh",
        ROOT / ".ci/run",
    ]
    known = set(re.findall(r"TRAINMON_\w+", "".join(path.read_text() for path in files)))
    params = [param for name in COMMANDS for param in cli.get_command(None, name).params]
    known |= set(re.findall(r"TRAINMON_\w+", str([param.envvar for param in params])))
    assert set(re.findall(r"TRAINMON_[A-Z_]+", "".join(page.read_text() for page in PAGES))) - known == set()


@pytest.mark.parametrize(
    ("pages", "steps"),
    [
        (("trainer", "guard"), {"qwen-sft": 100}),
        (("notebooks",), {"try-lora": 100}),
        (("start.zh", "chats.zh"), {"first": 100}),
    ],
)
def test_the_python_snippets_run(exporter, pages, steps, monkeypatch):
    monkeypatch.setenv("TRAINMON_FEISHU_URL", "")  # A snippet sets it.
    model = torch.nn.Linear(1, 1)
    around = {"trainmon": trainmon, "model": model, "optimizer": torch.optim.SGD(model.parameters())}
    around |= {
        "loader": [torch.ones(2, 1)],
        "mean_loss": lambda model, batch: model(batch).mean(),
        "save_checkpoint": None,
    }
    for text in blocks("python", *pages):
        exec(re.sub(r"https://[^\"]+", "", text), dict(around))  # No test may call a real chat.
    trainmon.finish()
    assert {each.labels["run"]: each.value for each in exporter.samples("training_step")} == steps
    assert model.weight.grad is None


@pytest.mark.parametrize(
    ("english", "chinese"), [("README", "README.zh"), ("start", "start.zh"), ("alerts", "chats.zh")]
)
def test_a_chinese_page_begins_with_the_commands_of_the_english_one(english, chinese):
    def commands(name):
        lines = (shlex.split(line, comments=True) for line in blocks("sh", name)[0].splitlines())
        return [words for words in lines if words and words != ["export", "TRAINMON_LANGUAGE=zh"]]

    assert commands(chinese) == commands(english)


@pytest.mark.parametrize(("page", "language"), [("start", "en"), ("start.zh", "zh")])
def test_the_first_example_prints_what_the_page_shows(tmp_path, page, language):
    (tmp_path / "train.py").write_text(blocks("python", page)[0])
    _, *watch, _, script = shlex.split(blocks("sh", page)[0].splitlines()[-1])
    env = {"TRAINMON_LANGUAGE": language}

    assert run_command(*watch, sys.executable, script, env=env, cwd=tmp_path).returncode == 0

    assert ["$ trainmon status\n" + run_command("status", env=env).stdout] == blocks("console", page)


def test_the_glossary_has_the_chinese_terms_of_the_page_the_terminal_and_the_chats():
    rows = re.findall(r"^\| `?(\w+)`? \| (.+?) \|", (ROOT / "docs/glossary.md").read_text(), re.MULTILINE)
    page = (ROOT / "exporter/trainmon/web/static/words.js").read_text()
    on_page = dict(re.findall(r'(\w+): \["[^"]+", "([^"]+)"\]', page))
    in_terminal = {name: words.zh for name, words in STATES.items()}
    in_terminal |= {name: words.zh for name, (words, _) in HEALTHS.items()}
    assert in_terminal.items() <= set(rows)
    assert all(on_page.get(name, word) == word for name, word in in_terminal.items())
    assert {(kind, KINDS[kind].title.zh) for kind in ("stall", "plateau")} <= set(rows)
    assert RUNBOOKS["TrainingStalled"].title.zh == KINDS["stall"].title.zh


def test_every_kind_of_finding_is_explained():
    assert set(re.findall(r"`(\w+)`", (ROOT / "docs/detectors.md").read_text())) >= KINDS.keys()


def test_every_alert_is_listed_and_stands_beside_its_kind_of_finding():
    alerts, detectors = ((ROOT / "docs" / name).read_text() for name in ("alerts.md", "detectors.md"))
    rules = "".join(path.read_text() for path in ROOT.glob("prometheus/rules/*.yml"))
    assert set(re.findall(r"- alert: (\w+)", rules)) <= set(re.findall(r"`(\w+)`", alerts + detectors))

    listed = set()
    for kinds, names in re.findall(r"^\| (`.+?`) \| .+ \| (`Training.+`) \|$", detectors, re.MULTILINE):
        listed |= set(zip(re.findall(r"\w+", names), re.findall(r"\w+", kinds), strict=True))
    assert listed == set(re.findall(r'- alert: (\w+)\s+expr: run:finding:episode{kind="(\w+)"}', rules))


def test_the_example_rule_fires_only_for_a_free_gpu_that_works(tmp_path):
    (tmp_path / "mine.yml").write_text(*blocks("yaml", "rules"))
    series = [
        {"series": f'{name}{{UUID="{uuid}"}}', "values": f"{value}x10"}
        for uuid, used, up in (("free", 5, 1), ("held", 9000, 1), ("failed", 0, 0))
        for name, value in (("DCGM_FI_DEV_FB_USED", used), ("trainmon_gpu_up", up))
    ]
    check = {"eval_time": "6m", "alertname": "GpuIsFree", "exp_alerts": [{"exp_labels": {"UUID": "free"}}]}
    case = {"interval": "1m", "input_series": series, "alert_rule_test": [check]}
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": ["mine.yml"], "tests": [case]}))
    done = subprocess.run([need("promtool"), "test", "rules", "test.yml"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("text", blocks("yaml"))
def test_the_yaml_snippets_are_taken_by_what_they_are_for(tmp_path, text):
    path, content = tmp_path / "snippet.yml", yaml.safe_load(text)
    path.write_text(text)
    if isinstance(content, list):
        assert targets_in(tmp_path)
    elif content.keys() & {"groups", "scrape_configs"}:
        kind = "rules" if "groups" in content else "config"
        subprocess.run([need("promtool"), "check", kind, path], check=True, capture_output=True)
    else:
        assert cli.get_command(None, "serve").make_context("serve", ["--config", str(path)]).params["tags"]
