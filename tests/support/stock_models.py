"""Tiny random models of today's kinds. Each maker returns the model, a loss or None, and a batch's maker."""

import torch
from torch import nn

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


def tokens(rows, length=7):
    lengths = torch.randint(3, length + 1, (rows, 1))
    return torch.randint(3, 50, (rows, length)), (torch.arange(length) < lengths).long()


def texts(labels):
    def batch(rows):
        ids, mask = tokens(rows)
        return {"input_ids": ids, "attention_mask": mask, "labels": labels(ids, mask)}

    return batch


def images(size):
    return lambda rows: {
        "pixel_values": torch.randn(rows, 3, size, size),
        "labels": torch.randint(3, (rows,)),
    }


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    model = BertForSequenceClassification(BertConfig(vocab_size=50, num_labels=3, **SMALL))
    return model.eval(), None, texts(lambda ids, mask: ids[:, 0] % 3)  # As from_pretrained returns it.


def plain_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(vocab_size=50, num_key_value_heads=1, **SMALL))


def llama_with_lora():
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return (
        get_peft_model(plain_llama().eval(), lora),
        None,
        texts(lambda ids, mask: ids.where(mask > 0, -100)),
    )


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
    config.decoder_start_token_id = 0
    return T5ForConditionalGeneration(config), None, texts(lambda ids, mask: ids[:, :5].flip(1))


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(image_size=8, patch_size=4, num_labels=3, hidden_dropout_prob=0.1, **SMALL)
    return (
        ViTForImageClassification(config),
        lambda output, labels: nn.functional.cross_entropy(output.logits, labels, label_smoothing=0.1),
        lambda rows: list(images(8)(rows).values()),
    )


def swin():
    from transformers import SwinConfig, SwinForImageClassification

    shape = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2]}
    config = SwinConfig(**shape, window_size=4, drop_path_rate=0.5, num_labels=3)
    return SwinForImageClassification(config), None, images(16)


def whisper():
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = WhisperConfig(
        **{f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1),
        vocab_size=50,
        num_mel_bins=8,
        d_model=16,
        dropout=0.1,
        max_source_positions=6,
        max_target_positions=8,
    )
    return (
        WhisperForConditionalGeneration(config),
        None,
        lambda rows: {"input_features": torch.randn(rows, 8, 12), "labels": tokens(rows, 5)[0]},
    )


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 6), nn.Linear(16, 3)
        self.lstm = nn.LSTM(6, 8, num_layers=2, dropout=0.2, bidirectional=True, batch_first=True)

    def forward(self, ids, lengths, **unused):
        packed = nn.utils.rnn.pack_padded_sequence(self.table(ids), lengths, True, enforce_sorted=False)
        states, _ = nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        return self.head(states.sum(1) / lengths.unsqueeze(1))


def packed_lstm():
    def batch(rows):
        ids, mask = tokens(rows)
        return [ids, mask.sum(1), ids[:, 0] % 3]

    return Packed(), nn.CrossEntropyLoss(), batch


def weight_norm():
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3)
    nn.utils.parametrizations.weight_norm(layers[0])
    return nn.Sequential(*layers), nn.MSELoss(), lambda rows: [torch.randn(rows, 4), torch.randn(rows, 3)]


STOCK = [bert, llama_with_lora, t5, vit, swin, whisper, packed_lstm, weight_norm]
