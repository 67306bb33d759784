"""What format 2 added. Each is stored in three ways, with the weights that its release went on to."""

import pickle

import torch
from stored_kinds import wave

import scriptoptim as so

SHAPES = [(64, 64), (5,), (2, 3)]  # The first is large enough for 8 bits.
STORED, LATER = range(4), range(4, 9)


def _schedule_free(params):
    opt = so.ScheduleFreeAdamW(params, lr=0.05, warmup_steps=6)
    opt.train()
    return opt


def _combined(params):
    parts = [so.LAMB(params[:1], lr=0.05), so.RowWiseAdagrad(params[1:], lr=0.1)]
    return so.combine(parts, schedule=so.schedules.StepLR(3, 0.5), max_grad_norm=1.0)


def _combined_compact(params):
    compact = {"lr": 0.05, "stochastic_rounding": True}
    parts = [
        so.AdamW(params[:1], state_dtype="8bit", **compact),
        so.Lion(params[1:], state_dtype=torch.float32, **compact),
    ]
    return so.combine(parts, skip_nonfinite=True)


ADDITIONS = {
    "compact": lambda params: so.AdamW(params, lr=0.05, state_dtype="8bit"),
    "schedule_free": _schedule_free,
    "prodigy": lambda params: so.Prodigy(params, d0=1e-2),
    "sliced_prodigy": lambda params: so.Prodigy(params, d0=1e-2, slice_p=3),
    "combined": _combined,
    "combined_compact": _combined_compact,
}


def params():
    return [wave(*shape, phase=index) for index, shape in enumerate(SHAPES)]


def grads(step):
    return [wave(*shape, phase=0.3 * step + index) for index, shape in enumerate(SHAPES)]


def store_additions(folder):
    """Returns the artifacts' paths."""
    for name, build in ADDITIONS.items():
        opt = build(weights := params())
        for step in STORED:
            opt.step(grads=grads(step))
        so.save(opt, folder / f"{name}.pt")
        kept = {"pickle": torch.frombuffer(bytearray(pickle.dumps(opt)), dtype=torch.uint8)}
        kept |= pickle.loads(pickle.dumps({"start": weights, "state_dict": opt.state_dict()}))
        for step in LATER:
            opt.step(grads=grads(step))
        torch.save({**kept, "end": weights}, folder / f"{name}.states.pt")
    return [folder / f"{name}.pt" for name in ADDITIONS]
