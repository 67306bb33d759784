"""Fine-tunes a pretrained model with AdamW in float32, in plain bf16 and in six bytes a parameter.

Each run prints a JSON line with its held-out loss. A seed sets the order of the data, the dropout and a new
head's weights.

Needs: pip install transformers scikit-learn
"""

import argparse
import itertools
import json
import time
from pydoc_data.topics import topics

import torch
from finetune_resnet import pretrained
from sklearn.datasets import load_digits
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import scriptoptim as so

# The model's dtype, and its optimizer.
MODES = {
    "float32": (torch.float32, torch.optim.AdamW, {"fused": True}),
    "bf16": (torch.bfloat16, so.AdamW, {}),
    "compact": (torch.bfloat16, so.AdamW, {"state_dtype": "8bit", "stochastic_rounding": True}),
}


class Manual:
    """DistilGPT2 learns Python's manual. Its last pages are held out."""

    name, lr, steps, batch_size = "distilbert/distilgpt2", 5e-5, 80, 2

    def __init__(self):
        # Some topics repeat others, which would leak into the held-out text.
        text = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
        tokens = AutoTokenizer.from_pretrained(self.name)(" ".join(text.split()), verbose=False).input_ids
        rows = torch.tensor(tokens[: len(tokens) // 64 * 64]).view(-1, 64)
        self.train, self.held_out = (rows[:-48],), (rows[-48:],)

    def model(self):
        return AutoModelForCausalLM.from_pretrained(self.name)

    def loss(self, model, tokens):
        return model(tokens, labels=tokens, use_cache=False).loss


class Digits:
    """ResNet-18 learns scikit-learn's digits, at 32 by 32 pixels."""

    lr, steps, batch_size = 2e-3, 160, 32

    def __init__(self):
        digits = load_digits()
        images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 8 - 1
        images = nn.functional.interpolate(images, size=32, mode="bilinear").repeat(1, 3, 1, 1)
        labels = torch.tensor(digits.target)
        self.train, self.held_out = (images[:1280], labels[:1280]), (images[1280:], labels[1280:])

    def model(self):
        return pretrained(classes=10)

    def loss(self, model, images, labels):
        return nn.functional.cross_entropy(model(images.to(model.fc.weight.dtype)).float(), labels)


TASKS = {"distilgpt2": Manual, "resnet18": Digits}


def batches(task):
    """Drawn before training, since dropout in bf16 may take other numbers from the generator."""
    rows = len(task.train[0])
    epochs = 1 + task.steps * task.batch_size // rows
    order = torch.cat([torch.randperm(rows) for _ in range(epochs)]).split(task.batch_size)
    return [[column[picked] for column in task.train] for picked in order[: task.steps]]


@torch.no_grad()
def held_out_loss(task, model):
    model.eval()
    parts = list(zip(*(column.split(8) for column in task.held_out), strict=True))
    return sum(task.loss(model, *part).item() * len(part[0]) for part in parts) / len(task.held_out[0])


def bytes_per_parameter(opt):
    params = opt.param_groups[0]["params"]
    state = [value for entry in opt.state_dict()["state"].values() for value in entry.values()]
    held = sum(tensor.nbytes for tensor in (*params, *(param.grad for param in params), *state))
    return held / sum(param.numel() for param in params)


def run(task, mode, seed):
    torch.manual_seed(seed)
    dtype, kind, options = MODES[mode]
    model, start = task.model().to(dtype).train(), time.perf_counter()
    opt = kind(model.parameters(), lr=task.lr, **options)
    decay = torch.optim.lr_scheduler.LinearLR(opt, 1.0, 0.0, task.steps)
    for batch in batches(task):
        opt.zero_grad()
        task.loss(model, *batch).backward()
        opt.step()
        decay.step()
    result = {"seconds": time.perf_counter() - start, "bytes_per_parameter": bytes_per_parameter(opt)}
    # In float32 for every mode, so that only the weights differ.
    result["held_out_loss"] = held_out_loss(task, model.float())
    return {key: round(value, 4) for key, value in result.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    task = TASKS[args.task]()
    for mode, seed in itertools.product(args.modes, args.seeds):
        line = {"task": args.task, "mode": mode, "seed": seed, **run(task, mode, seed)}
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
