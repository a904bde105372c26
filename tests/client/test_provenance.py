"""The git commit and the adapter settings that are recorded with a run."""

import subprocess

from support.pushes import api
from support.scripts import python, script
from trainmon.client.identity import commit_of
from trainmon.client.reporter import peft_settings
from trainmon.model.secrets import safe_settings


def git(directory, *arguments):
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    return subprocess.check_output(["git", "-C", directory, *author, *arguments], text=True).strip()


def test_the_commit_is_the_one_that_git_names(tmp_path, monkeypatch, exporter):
    repo, tree = tmp_path / "repo", tmp_path / "tree"
    (repo / "src").mkdir(parents=True)
    train = script(repo / "src", "import trainmon; trainmon.init('r').finish()")
    monkeypatch.chdir(tmp_path)
    git(repo, "init", "-q")
    assert commit_of(["python", str(train)]) is None
    git(repo, "add", ".")
    for change in (["commit", "-qm", "one"], ["pack-refs", "--all"], ["checkout", "-q", "--detach"]):
        git(repo, *change)
        assert commit_of(["python", str(train)]) == git(repo, "rev-parse", "HEAD")
    git(repo, "worktree", "add", "-q", tree)
    git(tree, "commit", "-qm", "two", "--allow-empty")
    monkeypatch.chdir(tree / "src")
    assert commit_of(["llamafactory-cli", "train"]) == git(tree, "rev-parse", "HEAD")
    python(train)
    assert api(exporter, "run", name="r")["git_commit"] == git(repo, "rev-parse", "HEAD")


def test_an_adapter_is_found_inside_a_module():
    import peft
    import torch

    plain = torch.nn.ModuleDict({"b": torch.nn.Linear(2, 2), "a": torch.nn.Linear(2, 2)})
    assert peft_settings(plain) == peft_settings(None) == {}
    model = torch.nn.Sequential(peft.get_peft_model(plain, peft.LoraConfig(r=4, target_modules=["b", "a"])))
    found = safe_settings(peft_settings(model))
    assert (found["peft.r"], found["peft.peft_type"], found["peft.target_modules"]) == (
        4,
        "LORA",
        "['a', 'b']",
    )
