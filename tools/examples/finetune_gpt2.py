"""Fine-tunes a traced DistilGPT2 on Python's manual in the C++ runner, and checks it against torch.optim.

Needs: pip install transformers
"""

import warnings
from pydoc_data.topics import topics

import torch
from runner_check import compare, python_losses, runner_losses
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import scriptoptim as so
from scriptoptim.scripted import jit  # torch.jit, under the same names on every version of torch

NAME = "distilbert/distilgpt2"
BATCH_SIZE, LENGTH, EPOCHS = 2, 32, 3


class NextTokenLoss(nn.Module):
    """Tensors in, one tensor out, as tracing wants. The output is the loss, so the job needs no other."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        logits = self.model(tokens, use_cache=False).logits
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def main():
    # A trace keeps the mode it was made in. Without dropout the two runs can be compared.
    model = NextTokenLoss(AutoModelForCausalLM.from_pretrained(NAME)).eval()
    tokens = AutoTokenizer.from_pretrained(NAME)(topics["assert"], return_tensors="pt").input_ids
    data = (tokens[0, : 4 * LENGTH].view(4, LENGTH),)
    with warnings.catch_warnings():
        # They say that the trace holds for this sequence length only.
        warnings.filterwarnings("ignore", message=".*trace")
        traced = jit.trace(model, data[0][:BATCH_SIZE], check_trace=False)

    warm_up = so.schedules.LinearLR(0.25, total_iters=3)
    opt = so.AdamW(model.parameters(), lr=5e-5, max_grad_norm=1.0, schedule=warm_up)
    runner = runner_losses(lambda path: so.save(opt, path, model=traced), data, BATCH_SIZE, EPOCHS)

    # The runner trained the saved copy, so `model` still holds the pretrained weights.
    reference = torch.optim.AdamW(model.parameters(), lr=5e-5)
    scheduler = torch.optim.lr_scheduler.LinearLR(reference, 0.25, total_iters=3)

    def step():
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        reference.step()
        scheduler.step()
        reference.zero_grad()

    compare(runner, python_losses(model, step, data, BATCH_SIZE, EPOCHS))


if __name__ == "__main__":
    main()
