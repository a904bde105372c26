"""Hugging Face's Trainer with trainmon's callback, on a tiny model that needs no download.

python examples/hf_trainer.py
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from trainmon.hf import TrainmonCallback


def counting(rows: int) -> list[dict[str, torch.Tensor]]:
    sequences = (torch.randint(32, (rows, 1)) + torch.arange(16)) % 32
    return [{"input_ids": each, "labels": each} for each in sequences]


if __name__ == "__main__":
    size = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    Trainer(
        LlamaForCausalLM(LlamaConfig(vocab_size=32, **size)),
        TrainingArguments(
            "output/counting",
            max_steps=200,
            learning_rate=1e-3,
            logging_steps=10,
            eval_strategy="steps",
            eval_steps=50,
        ),
        train_dataset=counting(800),
        eval_dataset=counting(32),
        callbacks=[TrainmonCallback(guard=True)],
    ).train()
