"""Hosts learn the same facts about an engine whatever its format."""

from pathlib import Path

import stored
import torch

import scriptoptim as so
from scriptoptim._facts import facts_of

FIRST_FORMAT = Path(__file__).parents[1] / "fixtures/format1"


def test_facts():
    opt = so.Adam([("w", torch.ones(1))], kernel="portable", skip_nonfinite=True)
    assert facts_of(opt.module) == ("Adam", ["w"], (None, True, False), False, False)
    assert facts_of(so.LBFGS([torch.ones(1)]).module).searches


def test_the_first_format_has_the_same_facts():
    old = so.load(FIRST_FORMAT / "optimizer.pt", kernel="portable")
    assert facts_of(old) == facts_of(stored.ours(stored.model(), kernel="portable").module)
    assert facts_of(so.load(FIRST_FORMAT / "lbfgs.pt").engine).searches
