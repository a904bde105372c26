"""TRL's real GRPO trainer on a tiny model, seen through nothing but what it prints."""

import json
import os
import subprocess
import sys

from support.exporter import trainmon
from support.scripts import script

TRAIN = """
import contextlib, json, torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer

torch.set_num_threads(1)
words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["<pad>", "<eos>", *"abcd"])}, "<pad>"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
shape = dict(vocab_size=6, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)

def reward(prompts, completions, **_):
    if case == "constant":
        return [1.0] * len(prompts)
    return [float(answer[:1] == prompt and len(answer) < 14) for prompt, answer in zip(prompts, completions)]

class Trainer(GRPOTrainer):
    def training_step(self, *more, **keywords):
        if case == "wrecked" and self.state.global_step >= 70:
            for group in self.optimizer.param_groups:
                group["lr"] = 1.0
        return super().training_step(*more, **keywords)

for case, steps in (("healthy", 100), ("wrecked", 100), ("constant", 30), ("short", 30)):
    set_seed(0)
    arguments = GRPOConfig(
        "out", max_steps=steps, logging_steps=1, learning_rate=5e-3, lr_scheduler_type="constant", use_cpu=True, bf16=False,
        per_device_train_batch_size=64, max_completion_length=1 if case == "short" else 12, gradient_checkpointing=False,
    )
    model = LlamaForCausalLM(LlamaConfig(**shape, eos_token_id=1, pad_token_id=0))
    prompts = Dataset.from_dict({"prompt": [*"abcd"] * 64})
    with open(f"logs/{case}.log", "w") as log, contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
        trainer = Trainer(model, reward, arguments, train_dataset=prompts, processing_class=tokenizer)
        trainer.train()
    json.dump(trainer.state.log_history[-2], open(f"{case}.json", "w"))
"""


def test_a_constant_reward_a_short_limit_and_a_wrecking_rate_are_caught_and_their_twin_is_quiet(tmp_path):
    (tmp_path / "logs").mkdir()
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run([sys.executable, script(tmp_path, TRAIN)], cwd=tmp_path, env=env, check=True, timeout=300)
    runs = {
        run["name"]: run
        for run in json.loads(trainmon("inspect", "--json", tmp_path / "logs").stdout)["runs"]
    }
    kinds = {name: {each["kind"] for each in run["findings"]} for name, run in runs.items()}
    assert "reward_collapse" in kinds.pop("wrecked")
    assert kinds == {"healthy": set(), "constant": {"no_learning"}, "short": {"truncation"}}
    for name, run in runs.items():
        logged = json.loads((tmp_path / f"{name}.json").read_text())
        assert (run["state"], run["step"]) == ("finished", logged["step"])
        assert run["metrics"]["reward"] == float(f"{logged['reward']:.4g}")
