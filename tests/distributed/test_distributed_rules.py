"""What some rules and formats ask of `DistributedOptimizer`: an average, sums over all, and compact state."""

import pytest
import torch
from rpc_pool import OWNERS, on_trainer
from rpc_twins import dense, fetch, grouped, place, run_both, step, twins
from torch.testing import assert_close

import scriptoptim as so
from scriptoptim.distributed import DistributedOptimizer


@on_trainer
def test_schedule_free_has_train_and_eval():
    params, rrefs = twins()
    optimizer = DistributedOptimizer(so.ScheduleFreeAdamW, grouped(rrefs), lr=0.1, kernel="portable")
    reference = so.ScheduleFreeAdamW(grouped(params), lr=0.1, kernel="portable")
    for _ in range(2):
        for each in (optimizer, reference):
            each.train()
        run_both(optimizer, reference)
        for each in (optimizer, reference):
            each.eval()
        assert_close(fetch(rrefs), params)
        with pytest.raises(RuntimeError, match="hold their average"):
            step(optimizer, rrefs, dense())
    assert [group["train_mode"] for group in optimizer.param_groups] == [False, False]
    assert not hasattr(DistributedOptimizer(so.SGD, rrefs, kernel="portable"), "train")


@on_trainer
def test_prodigy_needs_one_owner():
    with pytest.raises(ValueError, match="one worker must own them all, but they are on left and right"):
        DistributedOptimizer(so.Prodigy, twins()[1])
    params, rrefs = twins(["left"])
    optimizer = DistributedOptimizer(so.Prodigy, rrefs, d0=0.01, kernel="portable")
    with pytest.raises(ValueError, match="one worker must own them all"):
        optimizer.add_param_group({"params": place(params[:1], ["right"])})
    run_both(optimizer, so.Prodigy(params, d0=0.01, kernel="portable"))


def stored_as(state_dict):
    return [entry.get("exp_avg_codes", entry.get("exp_avg")).dtype for entry in state_dict["state"].values()]


@on_trainer
def test_checkpoints_stay_compact_and_either_form_loads():
    params = [torch.randn(64, 64) for _ in OWNERS]
    rrefs, grads = place(params), [torch.randn(64, 64) for _ in OWNERS]
    compact = DistributedOptimizer(so.Adam, rrefs, state_dtype="8bit", kernel="portable")
    step(compact, rrefs, grads)
    saved, expanded = compact.state_dict(), compact.state_dict(expand=True)
    assert stored_as(saved) == [torch.int8] * 2 and "state_dtype" not in expanded["param_groups"][0]
    theirs = torch.optim.Adam(params)
    theirs.load_state_dict(expanded)
    assert_close([theirs.state[p]["exp_avg"] for p in params], [g / 10 for g in grads], rtol=0.13, atol=1e-4)

    wide = DistributedOptimizer(so.Adam, rrefs, kernel="portable")
    wide.load_state_dict(saved)
    assert "state_dtype" not in wide.param_groups[0]
    assert_close(wide.state_dict()["state"], expanded["state"], rtol=0, atol=0)
    for form in (saved, expanded):
        compact.load_state_dict(form)
        assert stored_as(compact.state_dict()) == [torch.int8] * 2
        assert compact.param_groups[0]["state_dtype"] == "8bit"
        assert_close(compact.state_dict(expand=True)["state"], expanded["state"], rtol=0, atol=0)

    wide.param_groups[0]["state_dtype"] = torch.bfloat16
    step(wide, rrefs, grads)
    assert stored_as(wide.state_dict()) == [torch.bfloat16] * 2
    del wide.param_groups[0]["state_dtype"]
    step(wide, rrefs, grads)
    assert stored_as(wide.state_dict()) == [torch.float32] * 2
