"""A batch is cut only where the gradient stays the same. Each case is a stock model with uneven labels."""

import pytest
import torch
import transformers
from transformers import Trainer, TrainingArguments

from trainmon import MemoryGuard
from trainmon.hf import TrainmonCallback

BERT = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
BART = {"vocab_size": 32, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
SPEECH = BERT | {
    "conv_dim": [8],
    "conv_kernel": [4],
    "conv_stride": [2],
    "num_conv_pos_embedding_groups": 2,
    "mask_time_prob": 0.0,
}
MODELS = {
    "LlamaForCausalLM": (BERT, True),
    "GPT2LMHeadModel": ({"vocab_size": 32, "n_embd": 16, "n_layer": 1, "n_head": 2}, True),
    "MixtralForCausalLM": (BERT | {"num_key_value_heads": 2}, True),
    "BertForMaskedLM": (BERT, True),
    "BertForTokenClassification": (BERT | {"num_labels": 32}, True),
    "T5ForConditionalGeneration": (
        {"vocab_size": 32, "d_model": 16, "d_ff": 16, "num_layers": 1, "decoder_start_token_id": 0},
        True,
    ),
    "BartForConditionalGeneration": (BART, True),
    "BartForCausalLM": (BART, False),
    "Wav2Vec2ForCTC": (SPEECH, False),
}


def gradient(name, directory, pieces):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    config = kind.config_class(**MODELS[name][0])
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    rows = []
    for length in (2, 12, 3, 10):
        ids = torch.randint(3, 32, (12,))
        inputs = {"input_values": torch.randn(200)} if "CTC" in name else {"input_ids": ids}
        rows.append(inputs | {"labels": ids.where(torch.arange(12) < length, -100)})
    found, guard = [], MemoryGuard()

    class Watch(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            guard.pieces = 1 if guard._no_cut else pieces

        def on_pre_optimizer_step(self, *_, model, **__):
            found.extend(each.grad.flatten().clone() for each in model.parameters() if each.grad is not None)

    arguments = TrainingArguments(directory, max_steps=1, max_grad_norm=0, use_cpu=True, save_strategy="no")
    Trainer(
        kind(config), arguments, train_dataset=rows, callbacks=[TrainmonCallback(guard=guard), Watch()]
    ).train()
    return torch.cat(found), guard.pieces


@pytest.mark.parametrize("name", MODELS)
def test_a_cut_keeps_the_gradient_or_is_refused(tmp_path, name):
    (whole, _), (cut, pieces) = (gradient(name, str(tmp_path), each) for each in (1, 4))
    assert pieces == (4 if MODELS[name][1] else 1)
    torch.testing.assert_close(cut, whole, rtol=1e-4, atol=1e-5)
