"""Trains under DeepSpeed's ZeRO on a CPU: what is accepted must equal torch's AdamW, and the rest be refused.

Needs: pip install deepspeed
Run: torchrun --nproc-per-node 2 tools/examples/check_deepspeed.py
"""

import deepspeed
import torch
from torch import nn

import scriptoptim as so

REFUSED = [
    (so.LAMB, {}),
    (so.Prodigy, {}),
    (so.ScheduleFreeAdamW, {}),
    (so.AdamW, {"max_grad_norm": 1.0}),
    (so.AdamW, {"schedule": so.schedules.CosineAnnealingLR(20)}),
]


def train(stage, kind, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    groups = [{"params": list(model[0].parameters())}, {"params": list(model[2].parameters()), "eps": 0.01}]
    opt = kind(groups, lr=0.01, **options)
    getattr(opt, "train", lambda: None)()
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": stage},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=opt, config=config)
    torch.manual_seed(1 + torch.distributed.get_rank())
    for inputs in torch.randn(10, 4, 4):
        engine.backward((engine(inputs) - inputs[:, :1]).square().mean())
        engine.step()
    return engine(torch.eye(4)).detach()


if __name__ == "__main__":
    deepspeed.init_distributed("gloo")
    for stage in (1, 2, 3):
        torch.testing.assert_close(train(stage, so.AdamW), train(stage, torch.optim.AdamW))
        print(f"ZeRO-{stage}: equals torch.optim.AdamW")
        for kind, options in REFUSED:
            try:
                train(stage, kind, **options)
            except ValueError as error:
                print(f"ZeRO-{stage}: {error}")
            else:
                raise AssertionError(f"ZeRO-{stage} has taken {kind.__name__} with {options}")
