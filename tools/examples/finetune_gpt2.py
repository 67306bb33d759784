"""Fine-tunes DistilGPT2 on Python's manual in the C++ runner, and checks it against torch.optim.

Needs: pip install transformers
"""

from pydoc_data.topics import topics

import torch
from runner_check import compare, python_losses, runner_losses
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import scriptoptim as so

NAME = "distilbert/distilgpt2"
BATCH_SIZE, LENGTH, EPOCHS = 2, 32, 3


def main():
    # Without dropout the two runs can be compared.
    model = AutoModelForCausalLM.from_pretrained(NAME, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    tokens = AutoTokenizer.from_pretrained(NAME)(topics["assert"], return_tensors="pt").input_ids
    data = (tokens[0, : 4 * LENGTH].view(4, LENGTH),) * 2
    example = {"input_ids": data[0], "labels": data[1]}

    warm_up = so.schedules.LinearLR(0.25, total_iters=3)
    opt = so.AdamW(model.parameters(), lr=5e-5, max_grad_norm=1.0, schedule=warm_up)
    runner = runner_losses(
        lambda path: so.save(opt, path, model=model, example=example), data, BATCH_SIZE, EPOCHS
    )

    # The runner trained the saved copy, so `model` still holds the pretrained weights.
    reference = torch.optim.AdamW(model.parameters(), lr=5e-5)
    scheduler = torch.optim.lr_scheduler.LinearLR(reference, 0.25, total_iters=3)

    def step():
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        reference.step()
        scheduler.step()
        reference.zero_grad()

    def loss_of(inputs, labels):
        return model(inputs, labels=labels).loss

    compare(runner, python_losses(loss_of, step, data, BATCH_SIZE, EPOCHS))


if __name__ == "__main__":
    main()
