import math
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from transformers import Trainer, TrainingArguments

import trainmon
from support.exporter import wait_for
from support.runs import states
from trainmon import Memory, MemoryGuard
from trainmon.client.hf_steps import why_no_cut
from trainmon.hf import TrainmonCallback

EXAMPLES = Path(__file__).parents[2] / "examples"
SIZE = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
LENGTHS = [3, 16, 5, 9, 2, 14, 7, 4] * 4


def rows(classify=False):
    ids = torch.randint(1, 32, (len(LENGTHS), 16), generator=torch.Generator().manual_seed(0))
    masks = torch.arange(16) < torch.tensor(LENGTHS)[:, None]
    return [
        {
            "input_ids": each,
            "attention_mask": mask.long(),
            "labels": each[0] % 2 if classify else each.where(mask, -100),
        }
        for each, mask in zip(ids, masks, strict=True)
    ]


def trainer_for(directory, *callbacks, classify=False, kind=Trainer, **arguments):
    torch.manual_seed(0)
    model = transformers.LlamaForSequenceClassification if classify else transformers.LlamaForCausalLM
    settings = {"max_steps": 8, "per_device_train_batch_size": 8, "logging_steps": 4, "save_strategy": "no"}
    settings |= {"optim": "sgd", "learning_rate": 0.5, "use_cpu": True, "disable_tqdm": True} | arguments
    return kind(
        model(transformers.LlamaConfig(pad_token_id=0, **SIZE)),
        TrainingArguments(str(directory / "sft"), **settings),
        train_dataset=rows(classify),
        eval_dataset=rows(classify),
        callbacks=list(callbacks),
    )


def weights(trainer):
    return torch.cat([each.detach().flatten() for each in trainer.model.parameters()])


def test_one_line_reports_everything_and_its_event_files_are_no_second_run(
    serve, monkeypatch, tmp_path, caplog
):
    exporter = serve("--logdir", tmp_path / "out")
    monkeypatch.setenv("TRAINMON_URL", exporter.url)

    class Detectors(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:  # long before the Trainer logs
                exporter.wait_value(1 / 8, "training_progress_ratio")

        def on_prediction_step(self, *_, **__):
            exporter.wait_value(1, "training_phase_info", phase="eval")

    arguments = {
        "eval_strategy": "steps",
        "eval_steps": 8,
        "report_to": "tensorboard",
        "gradient_accumulation_steps": 2,
    }
    trainer = trainer_for(tmp_path / "out", TrainmonCallback(), Detectors(), **arguments)
    trainer.train()
    logged = {key: value for entry in trainer.state.log_history for key, value in entry.items()}
    expected = {name: logged[name] for name in ("loss", "eval_loss", "learning_rate", "grad_norm", "epoch")}
    expected |= {"step": 8, "planned_steps": 8, "samples_total": 128, "tokens_total": 4 * sum(LENGTHS)}
    wait_for(lambda: exporter.value("trainmon_source_dropped_total", source="logdir", reason="damaged") == 0)
    assert {name: exporter.value(f"training_{name}") for name in expected} == pytest.approx(expected)
    assert [each.labels for each in exporter.samples("training_run_state") if each.value] == [
        {"run": "sft", "state": "finished"}
    ]
    assert exporter.value("training_run_info", batch_size="8", accumulation="2") == 1
    assert "trainmon" not in caplog.text
    assert "training_step" not in vars(trainer)


def test_the_nan_that_the_log_filter_hides_is_seen(exporter, tmp_path):
    class Poison(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 5:
                model.lm_head.weight.data.fill_(math.nan)

    trainer = trainer_for(tmp_path, TrainmonCallback(), Poison())
    trainer.train()
    assert all(math.isfinite(entry.get("loss", 0)) for entry in trainer.state.log_history)
    assert math.isnan(exporter.value("training_loss"))
    assert exporter.value("training_findings_total", kind="non_finite") == 1


def test_a_run_that_the_user_began_is_used_and_left_open(exporter, tmp_path):
    with trainmon.init("mine"):
        trainer_for(tmp_path, TrainmonCallback()).train()
        exporter.wait_value(8, "training_step", run="mine")
        assert exporter.value("training_run_state", state="running") == 1


@pytest.mark.parametrize("classify", [False, True], ids=["uses num_items_in_batch", "ignores it"])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_cut_batch_trains_the_same_weights(tmp_path, classify, accumulation):
    guard = MemoryGuard(every=2, memory=lambda: Memory(88 + 6 / guard.pieces, 100))
    cut, whole = (
        trainer_for(tmp_path, *callbacks, classify=classify, gradient_accumulation_steps=accumulation)
        for callbacks in ([TrainmonCallback(guard=guard)], [])
    )
    assert cut.train().training_loss == pytest.approx(whole.train().training_loss, rel=1e-5)
    assert guard.pieces == 4
    torch.testing.assert_close(weights(cut), weights(whole), rtol=0, atol=1e-6)


def test_a_trainer_with_a_loss_of_its_own_is_not_cut(tmp_path, caplog):
    class Pairs(Trainer):
        def compute_loss(self, *arguments, **keywords):
            return super().compute_loss(*arguments, **keywords)

    guard = MemoryGuard(every=2, memory=lambda: Memory(92, 100))
    trainer_for(tmp_path, TrainmonCallback(guard=guard), kind=Pairs).train()
    assert (guard.pieces, "Pairs.compute_loss" in caplog.text) == (1, True)


def test_a_trainer_from_before_labels_were_counted_is_not_cut(tmp_path):
    trainer = trainer_for(tmp_path)
    assert why_no_cut(trainer) is None
    del trainer.compute_loss_func  # Transformers 4.44 has none.
    assert why_no_cut(trainer) == "Transformers before 4.46"


def test_a_guard_stop_is_no_finish_and_its_checkpoint_resumes(exporter, tmp_path):
    needs = iter(range(9500, 10_000, 20))
    guard = MemoryGuard(cut_at=None, every=2, memory=lambda: Memory(next(needs), 10_000))
    with pytest.raises(SystemExit) as stop:
        trainer_for(tmp_path, TrainmonCallback(guard=guard), max_steps=24).train()
    assert (stop.value.code, exporter.value("training_run_state", state="failed")) == (86, 1)
    assert (tmp_path / f"sft/checkpoint-{exporter.value('training_step'):.0f}").is_dir()
    resumed, whole = (
        trainer_for(tmp_path, TrainmonCallback(), max_steps=24),
        trainer_for(tmp_path / "b", max_steps=24),
    )
    resumed.train(resume_from_checkpoint=True)
    whole.train()
    torch.testing.assert_close(weights(resumed), weights(whole))
    assert (
        exporter.value("training_run_state", state="finished"),
        exporter.value("training_samples_total"),
    ) == (1, 24 * 8)


@pytest.mark.parametrize(
    ("example", "steps"), [("hf_trainer", 200), ("lightning_trainer", 200), ("guarded_loop", 300)]
)
def test_the_examples_finish_with_no_finding(exporter, tmp_path, monkeypatch, example, steps):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")
    assert (exporter.value("training_step"), exporter.value("training_run_state", state="finished")) == (
        steps,
        1,
    )
    assert exporter.samples("training_findings_total") == []


def test_the_next_trainer_does_not_go_on_in_the_run_of_one_that_crashed(exporter, tmp_path):
    class Crash(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            raise ZeroDivisionError

    crashed = trainer_for(tmp_path / "a", TrainmonCallback(), Crash())
    with pytest.raises(ZeroDivisionError):
        crashed.train()
    trainer_for(tmp_path / "b", TrainmonCallback()).train()
    assert states(exporter) == {"sft": "ended", "b/sft": "finished"}
