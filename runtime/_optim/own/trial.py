"""Steps a user's rule on small tensors, compiled and as plain Python, and refuses it if the two differ."""

import contextlib
import copy
import io
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from scriptoptim._errors import plain
from scriptoptim._native.graphs import all_nodes, constant_of, inlined
from scriptoptim._optim.own.errors import Fault, refusing
from scriptoptim._optim.values import Options
from scriptoptim.scripted import jit
from scriptoptim.scripted.batch import Batch, Traits, is_elementwise
from scriptoptim.scripted.protocols import Rule

# TorchScript optimises a graph after its first calls, and a rule may act only on every few steps.
_STEPS, _LATE_BOUNDS = 6, 12
# Neither so small that it hides a difference, nor 1.
_PLAIN_RATE = 0.125
_LENGTHS = (3, 5, 7, 2, 2)
_MOST_ELEMENTS = 2**22

# Each result, under the words that a message has for it.
Results = dict[str, Tensor]


class _Calls(nn.Module):
    """A rule, with arguments that can be passed from Python. Its graphs are not the engine's, which would
    otherwise be optimised for the trial's tensors."""

    def __init__(self, rule: Rule) -> None:
        super().__init__()
        self.rule = rule

    @jit.export
    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return self.rule.init(param, options)

    @jit.export
    def update(
        self,
        params: list[Tensor],
        grads: list[Tensor],
        state: dict[str, list[Tensor]],
        scalars: dict[str, float],
        step: float,
        options: dict[str, float],
    ) -> dict[str, float]:
        batch = Batch(params, grads, state, scalars, step)
        self.rule.update(batch, options)
        return batch.scalars


class _Unsuited(Exception):
    """The rule raises on these tensors or options, in Python too."""


class _Fails(_Unsuited):
    """And it is an operator in `update` that does, which would leave a step half done."""


def _is_close(found: Tensor, wanted: Tensor) -> bool:
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype) or not wanted.is_floating_point():
        return found.dtype == wanted.dtype and torch.equal(found, wanted)
    scale = float(wanted.nan_to_num(0.0, 0.0, 0.0).abs().max()) if wanted.numel() else 0.0
    return torch.allclose(found, wanted, rtol=0.0, atol=1e-5 * scale, equal_nan=True)


def _attempt(action: Callable[[Any], Any], calls: Any) -> Any:
    """Returns what it raises. Each attempt draws the same random numbers."""
    try:
        with torch.random.fork_rng(devices=[]):
            return action(calls)
    except Exception as error:
        return error


class _Trial:
    def __init__(self, rule: type, traits: Traits) -> None:
        self.traits, self.python = traits, _Calls(rule())
        scripted = jit.script(_Calls(rule()))
        self.compiled = {"compiled": scripted}
        init, update = (
            {node.kind() for node in all_nodes(inlined(scripted, name))} for name in ("init", "update")
        )
        graph = inlined(scripted, "update")
        constants = (
            constant_of(node.output()) for node in all_nodes(graph) if node.kind() == "prim::Constant"
        )
        self.constants = [value for value in constants if isinstance(value, int | float)]
        self.starts_unset = any("empty" in kind for kind in init)
        if "prim::PythonOp" not in init | update:  # That cannot be saved.
            jit.save(scripted, file := io.BytesIO())
            file.seek(0)
            self.compiled["saved and loaded"] = jit.load(file)
        # Whether the rule ran, for each kind of parameter and options.
        self.outcomes: dict[object, _Unsuited | None] = {}

    def agreed(self, what: str, action: Callable[[Any], Any], results: Callable[[Any], Results]) -> Any:
        """The action's result, if every form of the rule has the same."""
        wanted = _attempt(action, self.python)
        for form, calls in self.compiled.items():
            found = _attempt(action, calls)
            if isinstance(found, Exception):
                if not isinstance(wanted, Exception):
                    hint = "; `min` and `max` take no tensors: write float(x)" * ("integral" in str(found))
                    raise Fault(
                        f"{what} raises when it is {form}, but not as plain Python: {plain(found)}{hint}"
                    )
                is_meant = isinstance(found, jit.Error) or "device" in str(wanted) or what == "init"
                raise (_Unsuited if is_meant else _Fails)(f"{type(wanted).__name__}: {wanted}")
            if not isinstance(wanted, Exception):  # Only Python refuses to divide a number by zero.
                ours, theirs = results(found), results(wanted)
                for name in ours | theirs:
                    if name not in ours or name not in theirs or not _is_close(ours[name], theirs[name]):
                        raise Fault(
                            f"{what} gives {name} other values when it is {form} than as plain Python: "
                            "TorchScript reads some line differently, so write it in another way"
                        )
        return found

    def first_state(self, param: Tensor, options: Options) -> dict[str, Tensor]:
        def results(state: dict[str, Tensor]) -> Results:
            return {} if self.starts_unset else {f"'{key}'": value for key, value in state.items()}

        state = self.agreed("init", lambda calls: calls.init(param.clone(), options), results)
        if not is_elementwise(self.traits):
            return {key: value.clone() for key, value in state.items()}
        for key, value in state.items():
            if value.shape != param.shape or value.dtype not in (param.dtype, torch.float32):
                raise Fault(
                    f"init's '{key}' must have the parameter's shape, and its dtype or float32; "
                    "use zeros_like"
                )
        return {key: value.to(param.dtype, copy=True) for key, value in state.items()}

    def step(self, before: Batch, options: Options) -> Batch:
        def action(calls: Any) -> Batch:
            batch = copy.deepcopy(before)
            lists = {key: list(tensors) for key, tensors in batch.state.items()}
            batch.scalars = calls.update(
                list(batch.params), list(batch.grads), lists, batch.scalars, batch.step, options
            )
            return batch

        def results(batch: Batch) -> Results:
            state = {f"'{key}'": torch.stack(tensors) for key, tensors in batch.state.items()}
            scalars = {f"'{key}'": torch.tensor(float(value)) for key, value in batch.scalars.items()}
            return {"the parameters": torch.stack(batch.params), **state, **scalars}

        after: Batch = self.agreed(f"update, at step {before.step:.0f},", action, results)
        # The graph shows these only where keys are constants and schemas tell of every view.
        if undeclared := after.scalars.keys() - before.scalars.keys():
            raise Fault(
                f"update sets the scalar '{min(undeclared)}', which the class attribute `scalars` lacks"
            )
        if not all(map(torch.equal, after.grads, before.grads)):
            raise Fault("update writes batch.grads in place; clone them first")
        for key in self.traits.never_negative if options.get("state_dtype") == 8.0 else ():
            if key not in self.traits.weights and any((each < 0).any() for each in after.state.get(key, [])):
                raise Fault(f"'{key}' gets negative, which its 8-bit codes cannot hold; list it in `weights`")
        return after

    def run(self, shape: tuple[int, ...], dtype: torch.dtype, options: Options) -> None:
        generator, traits = torch.Generator().manual_seed(0), self.traits

        def draw() -> list[Tensor]:
            count = 2 if traits.reach in ("element", "batch") else 1
            return [torch.randn(shape, generator=generator, dtype=dtype) for _ in range(count)]

        params = draw()
        states = [self.first_state(param, options) for param in params]
        scalars = dict(zip(traits.scalar_names[1:], traits.scalar_starts[1:], strict=True))
        batch = Batch(params, [], {key: [state[key] for state in states] for key in states[0]}, scalars, 0.0)
        for step in range(1, _STEPS + 1):
            batch.grads, batch.step = draw(), float(step)
            batch = self.step(batch, options)
        # A branch may open late, as after a warm-up.
        bounds = sorted({math.floor(n) for n in (*options.values(), *self.constants) if _STEPS <= n < 1e9})
        for step in (late for bound in bounds[-_LATE_BOUNDS:] for late in (bound, bound + 1)):
            batch.grads, batch.step = draw(), float(step)
            with contextlib.suppress(_Unsuited):  # It may need the steps that are left out.
                batch = self.step(batch, options)

    def outcome(self, shape: tuple[int, ...], dtype: torch.dtype, options: Options) -> _Unsuited | None:
        # Groups often differ in their rates alone.
        key = shape, dtype, str(options | {"lr": options.get("lr") == _PLAIN_RATE})
        if key not in self.outcomes:
            try:
                self.run(shape, dtype, options)
                self.outcomes[key] = None
            except _Unsuited as error:
                self.outcomes[key] = error.with_traceback(None)
        return self.outcomes[key]

    def check(self, real: tuple[int, ...], dtype: torch.dtype, options: Options) -> None:
        shape = (_LENGTHS + (1,) * len(real))[: len(real)]
        if self.outcome(shape, dtype, options) and math.prod(real) <= _MOST_ELEMENTS:
            shape = real  # The rule may be for such shapes only.
            error = self.outcome(shape, dtype, options)
            # What a rule across tensors fails on may be the trial's batch, which is not the real one.
            if isinstance(error, _Fails) and self.traits.reach != "batch":
                raise Fault(f"update fails on a parameter of shape {list(shape)}, with {error}")
        # What is off may be switched on later.
        switched_on = {name: value if abs(value) > 0.0 else 1.0 for name, value in options.items()}
        switched_on.pop("state_dtype", None)
        self.outcome(shape, dtype, switched_on | ({"lr": _PLAIN_RATE} if "lr" in options else {}))


_trials: dict[type, _Trial] = {}


def try_rule(rule: type, traits: Traits, options: Options, params: list[Tensor]) -> None:
    """For each number of dimensions and each precision among a group's parameters."""
    usable = [param for param in params if not is_lazy(param) and param.numel() > 0]
    smallest = {
        (param.dim(), torch.float64 if param.dtype == torch.float64 else torch.float32): tuple(param.shape)
        for param in sorted([p for p in usable if p.requires_grad] or usable, key=Tensor.numel, reverse=True)
    }
    with (
        refusing(traits.name),
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        jit.optimized_execution(True),
    ):
        if rule not in _trials:
            _trials[rule] = _Trial(rule, traits)
        for (_, dtype), shape in smallest.items():
            _trials[rule].check(shape, dtype, options)
