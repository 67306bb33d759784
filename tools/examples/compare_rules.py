"""Trains one small language model with AdamW, Muon, NorMuon and SOAP, and draws docs/rules.png.

Each rule gets the same grid of rates, and its best by the last held-out loss. Needs: pip install matplotlib
"""

import multiprocessing
import sys
from pydoc_data.topics import topics

import torch
from matplotlib import pyplot
from torch import nn

import scriptoptim as so

RULES, RATES = ("AdamW", "Muon", "NorMuon", "SOAP"), (0.004, 0.008, 0.016, 0.032)
STEPS, EVERY, BATCH_SIZE, LENGTH, WIDTH = 400, 20, 16, 64, 96
# Python's manual, as bytes. Its topics share paragraphs, so each is taken once.
PARAGRAPHS = dict.fromkeys(part for _, text in sorted(topics.items()) for part in text.split("\n\n"))
TEXT = torch.tensor(list("\n\n".join(PARAGRAPHS).encode()))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, **options) for _ in "ab")
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, starts: torch.Tensor) -> torch.Tensor:
        rows = TEXT[starts.unsqueeze(1) + torch.arange(LENGTH + 1)]
        x, mask = (
            self.tokens(rows[:, :-1]) + self.places,
            nn.Transformer.generate_square_subsequent_mask(LENGTH),
        )
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), rows[:, 1:].flatten())


def optimizer(rule: str, model: Model, lr: float) -> so.Optimizer:
    """The rule steps the blocks' matrices, and AdamW the rest. Muon's steps are scaled to AdamW's size."""
    matrices = {param: None for param in model.blocks.parameters() if param.dim() == 2}
    own = {"Muon": {"adjust_lr_fn": "match_rms_adamw"}, "NorMuon": {"update_scale": "match_rms"}}
    parts = [
        getattr(so, rule)(matrices, lr, weight_decay=0.01, **own.get(rule, {})),
        so.AdamW([param for param in model.parameters() if param not in matrices], lr, weight_decay=0.01),
    ]
    stages = [so.schedules.LinearLR(0.05, total_iters=20), so.schedules.CosineAnnealingLR(STEPS - 20)]
    return so.combine(parts, so.schedules.SequentialLR(stages, [20]), max_grad_norm=1.0)


def held_out_losses(rule: str, lr: float) -> list[float]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, border = Model(), len(TEXT) * 9 // 10
    opt, losses = optimizer(rule, model, lr), []
    held_out = torch.linspace(border, len(TEXT) - LENGTH - 2, 64).long()
    for step, starts in enumerate(torch.randint(border - LENGTH, (STEPS, BATCH_SIZE)), 1):
        opt.zero_grad()
        model(starts).backward()
        opt.step()
        if step % EVERY == 0:
            with torch.no_grad():
                losses.append(model(held_out).item())
    return losses


def main(path: str) -> None:
    runs = [(rule, lr) for rule in RULES for lr in RATES]
    with multiprocessing.get_context("spawn").Pool() as pool:
        curves = dict(zip(runs, pool.starmap(held_out_losses, runs, 1), strict=True))
    pyplot.figure(figsize=(6, 3.5), layout="constrained")
    for rule in RULES:
        print(rule, *(f"{lr}: {curves[rule, lr][-1]:.3f}" for lr in RATES), sep="\t")
        best = min(RATES, key=lambda lr: curves[rule, lr][-1])
        pyplot.plot(range(EVERY, STEPS + 1, EVERY), curves[rule, best], label=f"{rule}, lr {best}")
    pyplot.gca().set(xlabel="step", ylabel="held-out loss, in nats a byte")
    pyplot.legend()
    pyplot.savefig(path, dpi=110)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "docs/rules.png")
