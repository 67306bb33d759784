"""Trains under DeepSpeed and FSDP2 on two CPU ranks: what is accepted must match torch's AdamW."""

import json
import os
import tempfile

import deepspeed
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from page import recipe
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import scriptoptim as so

STEPS, STOP = 20, 10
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


def check_stages():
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


def large_enough_for_codes():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128))


def batches():
    """Each step's, for each of the two ranks."""
    return torch.randn(STEPS, 2, 4, 128, generator=torch.Generator().manual_seed(1))


def under_deepspeed(folder, resumes):
    made = recipe("deepspeed_offload", deepspeed=deepspeed, model=large_enough_for_codes())
    engine = made["engine"]
    if resumes:
        engine.load_checkpoint(folder)
    for step, inputs in list(enumerate(batches()))[STOP * resumes :]:
        engine.backward(engine(inputs[dist.get_rank()]).square().mean())
        engine.step()
        if step + 1 == STOP:
            engine.save_checkpoint(folder)
    return made["opt"], engine(torch.eye(128)).detach()


def under_fsdp2(folder, resumes):
    opt = recipe("fsdp2_offload", model=(model := large_enough_for_codes()))["opt"]

    def state():
        return dict(zip(("model", "opt"), get_state_dict(model, opt), strict=True))

    if resumes:
        dcp.load(saved := state(), checkpoint_id=folder)
        set_state_dict(model, opt, model_state_dict=saved["model"], optim_state_dict=saved["opt"])
    for step, inputs in list(enumerate(batches()))[STOP * resumes :]:
        opt.zero_grad()
        model(inputs[dist.get_rank()]).square().mean().backward()
        opt.step()
        if step + 1 == STOP:
            dcp.save(state(), checkpoint_id=folder)
    with torch.no_grad():
        return opt, model(torch.eye(128))


def check_offloading(name, train, folder):
    model = large_enough_for_codes()
    start, theirs = model(torch.eye(128)).detach(), torch.optim.AdamW(model.parameters(), lr=1e-3)
    for inputs in batches():
        theirs.zero_grad()
        model(inputs).square().mean().backward()
        theirs.step()
    wanted, (opt, found) = model(torch.eye(128)).detach(), train(folder, False)
    assert any("exp_avg_codes" in entry for entry in opt.state.values())
    assert opt.kernel == "native" and json.loads(opt.module.describe())["last_step"]["portable"] == 0
    # A code has three bits of mantissa, so each is good to an eighth.
    error = (found - wanted).norm() / (wanted - start).norm()
    assert error < 1 / 8, error
    torch.testing.assert_close(train(folder, True)[1], found, rtol=0, atol=0)
    print(f"{name} with 8-bit state: within {error:.1%} of torch.optim.AdamW's way, and resumes exactly")


def main(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_SIZE="2")
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    check_offloading("FSDP2's offloading", under_fsdp2, f"{folder}/fsdp2")
    deepspeed.init_distributed("gloo")
    check_offloading("DeepSpeed's offloading", under_deepspeed, f"{folder}/deepspeed")
    check_stages()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(main, (scratch,), 2)
