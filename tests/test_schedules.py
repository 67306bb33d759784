"""Every schedule against its namesake in torch.optim.lr_scheduler."""

import io
from typing import Optional

import pytest
import torch
from schedule_cases import CASES, TorchSchedulers

from scriptoptim import schedules
from scriptoptim.scripted import jit
from scriptoptim.scripted.protocols import Schedule


class Host(torch.nn.Module):
    schedule: Optional[Schedule]  # noqa: UP045
    options: list[dict[str, float]]

    def __init__(self, schedule):
        super().__init__()
        self.schedule = schedule
        self.options = []

    @jit.export
    def add(self, group: dict[str, float]) -> None:
        schedule = self.schedule
        assert schedule is not None
        self.options.append(group)
        schedule.add_group(self.options)

    @jit.export
    def step(self, metric: float) -> None:
        schedule = self.schedule
        assert schedule is not None
        schedule.advance(self.options)
        schedule.report(metric, self.options)
        schedule.set_state(schedule.get_state())


@pytest.mark.parametrize("case", [*CASES, "plateau"])
def test_equals_torch(case):
    make = CASES.get(
        case, lambda s: s.ReduceLROnPlateau(patience=7, cooldown=3, min_lr=[1e-4, 0], factor=0.7)
    )
    groups = [{"lr": 0.1, "momentum": 0.9}, {"lr": 0.03, "momentum": 0.5}]
    reference = torch.optim.SGD([{"params": [torch.zeros(1)], **group} for group in groups])
    scheduler = make(TorchSchedulers(reference))
    host = jit.script(Host(make(schedules)._build(groups)))
    for group in groups:
        host.add(group)
    for step in range(200):
        reference.step()
        scheduler.step(*([abs(step - 50.0)] if case == "plateau" else []))
        host.step(abs(step - 50.0))
        for ours, theirs in zip(host.options, reference.param_groups, strict=True):
            assert ours == pytest.approx({name: theirs[name] for name in ours}, rel=1e-12, abs=1e-16), step
        if step == 99:
            file = io.BytesIO()
            jit.save(host, file)
            host = jit.load(io.BytesIO(file.getvalue()))
