"""Liu and Nocedal, 1989, as a state machine: the host evaluates the loss whenever `advance` asks."""

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.rules.lbfgs_memory import Memory
from scriptoptim.scripted.rules.wolfe import Point, WolfeSearch
from scriptoptim.scripted.tensors import as_real, number, widened


def _largest(vector: Tensor, scale: float = 1.0) -> float:
    """max |scale vector|, in one pass and with no temporary."""
    if vector.numel() == 0:
        return 0.0
    least, most = torch.aminmax(vector)
    return abs(float(torch.maximum(-least, most) * scale))


def _restore(params: list[Tensor], values: list[Tensor]) -> None:
    for param, value in zip(params, values):
        param.copy_(value)


class Iterations:
    """The iterations of one step. Each method returns whether the loss is wanted at the new parameters."""

    def __init__(self, memory: Memory, params: list[Tensor], options: dict[str, float]) -> None:
        self.memory = memory
        self.params = params
        self.options = options
        self.count = 0
        self.evaluations = 0
        self.line = torch.jit.annotate(WolfeSearch | None, None)  # Script ignores annotations on `self`.
        self.line_start: list[Tensor] = []

    def tell(self, loss: float, grad: Tensor) -> bool:
        self.evaluations += 1
        self.memory.evaluations += 1
        line = self.line
        if line is not None:
            again = line.tell(Point(line.length, loss, grad, self.slope(grad)))
            _restore(self.params, self.line_start)
            self.move(line.length if again else line.best().length)
            if again:
                return True
            loss, grad = line.best().loss, line.best().grad
        return not self.finished(loss, grad) and self.iterate(loss, grad)

    def finished(self, loss: float, grad: Tensor) -> bool:
        if self.count >= self.options["max_iter"] or _largest(grad) <= self.options["tolerance_grad"]:
            return True
        memory, tolerance = self.memory, self.options["tolerance_change"]
        return self.count > 0 and (
            self.evaluations >= self.options["max_eval"]
            or _largest(memory.direction, memory.length) <= tolerance
            or abs(loss - memory.loss) < tolerance
        )

    def iterate(self, loss: float, grad: Tensor) -> bool:
        memory, options = self.memory, self.options
        length = number(options["lr"])
        if memory.iterations > 0:
            memory.learn(grad, int(options["history_size"]))
        else:
            # Nothing is known of the curvature yet, so the first move is at most `lr` long in all.
            norm = grad.abs().sum()
            if bool(norm > 1.0):
                length = norm.reciprocal().view(1) * length
        self.count += 1
        memory.iterations += 1
        memory.direction, memory.grad, memory.loss = memory.descent(grad), grad, loss
        memory.length = float(length)
        slope = self.slope(grad)
        if bool(slope > -options["tolerance_change"]):
            return False
        searches = options["strong_wolfe"] != 0.0
        if searches:
            budget = int(options["max_eval"]) - self.evaluations
            self.line = WolfeSearch(
                Point(number(0.0), loss, grad, slope), length, _largest(memory.direction), budget
            )
            self.line_start = [param.clone() for param in self.params]
        self.move(length)
        # The loss after a step's last fixed move would go unused.
        return searches or self.count < options["max_iter"]

    def slope(self, grad: Tensor) -> Tensor:
        return grad.dot(self.memory.direction).view(1)

    def move(self, length: Tensor) -> None:
        self.memory.length = float(length)
        pieces = self.memory.direction.split([param.numel() for param in self.params])
        for param, piece in zip(self.params, pieces):
            param.add_(piece.view(param.size()), alpha=self.memory.length)


class NoUpdate:
    """Stands in the engine's place for a rule, which a search leaves empty."""

    sparse = True
    _complex = True

    def __init__(self) -> None:
        pass

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        return state

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        raise RuntimeError("LBFGS cannot step from gradients alone")


class LBFGS:
    """Holds a step only while it is under way: between steps all is in `state`."""

    def __init__(self) -> None:
        self.iterations = torch.jit.annotate(Iterations | None, None)
        self.undoable = False
        self.start: list[Tensor] = []

    def begin(self, undoable: bool) -> None:
        self.undoable = undoable
        self.forget()

    def undo(self) -> None:
        iterations = self.iterations
        if iterations is not None:
            _restore(iterations.params, self.start)
        self.forget()

    def forget(self) -> None:
        self.iterations = None
        self.start = self.start[:0]

    def advance(
        self,
        params: list[Tensor],
        loss: float,
        grads: list[Tensor],
        state: dict[str, Tensor],
        options: dict[str, float],
    ) -> bool:
        grad = torch.cat([widened(as_real(grad)).reshape(-1) for grad in grads])
        if options.get("maximize", 0.0) != 0.0:  # An optimizer from an older pickle lacks the option.
            loss, grad = -loss, grad.neg_()
        iterations = self.iterations
        if iterations is None:
            iterations = Iterations(Memory(state, grad), [as_real(param) for param in params], options.copy())
            if self.undoable:
                self.start = [param.clone() for param in iterations.params]
        again: bool = iterations.tell(loss, grad)
        if again:
            self.iterations = iterations
        else:
            iterations.memory.write(state)
            self.forget()
        return again
