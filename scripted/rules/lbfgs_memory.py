"""What L-BFGS carries from one step to the next."""

from torch import Tensor

from scriptoptim.scripted.tensors import number


def _vector(state: dict[str, Tensor], key: str, like: Tensor) -> Tensor:
    vector = _entry(state, key)
    if vector.size() != like.size():
        raise ValueError(
            f"LBFGS's state '{key}' has shape {list(vector.size())}, "
            + f"but the parameters have {like.numel()} real elements"
        )
    return vector.to(like)


def _entry(state: dict[str, Tensor], key: str) -> Tensor:
    if key not in state:
        raise ValueError(f"LBFGS's state has no '{key}'")
    return state[key].detach()


class Memory:
    """A working copy of the state, under torch's keys, so that an unfinished step leaves no trace there.

    No tensor is ever written in place, so the copy can share them all.
    """

    def __init__(self, state: dict[str, Tensor], grad: Tensor) -> None:
        self.evaluations = int(state["func_evals"]) if "func_evals" in state else 0
        self.iterations = int(state["n_iter"]) if "n_iter" in state else 0
        # The last move: its direction and length, and the gradient and loss where it began.
        self.direction = grad
        self.length = 0.0
        self.grad = grad
        self.loss = 0.0
        # The pairs (s, y) of the paper, oldest first, 1 / (y s) for each, and the first inverse Hessian.
        self.moves: list[Tensor] = []
        self.changes: list[Tensor] = []
        self.rho: list[Tensor] = []
        self.scale = grad.new_ones([])
        if self.iterations > 0:
            self.direction = _vector(state, "d", grad)
            self.length = float(_entry(state, "t"))
            self.grad = _vector(state, "prev_flat_grad", grad)
            self.loss = float(_entry(state, "prev_loss"))
            self.scale = _entry(state, "H_diag").to(grad)
            while f"old_dirs.{len(self.rho)}" in state:
                index = len(self.rho)
                self.changes.append(_vector(state, f"old_dirs.{index}", grad))
                self.moves.append(_vector(state, f"old_stps.{index}", grad))
                self.rho.append(_entry(state, f"ro.{index}").to(grad))

    def write(self, state: dict[str, Tensor]) -> None:
        for key in state.keys():
            if key.partition(".")[0] in ["old_dirs", "old_stps", "ro"]:
                state.pop(key)
        state["func_evals"] = number(float(self.evaluations))
        state["n_iter"] = number(float(self.iterations))
        if self.iterations > 0:
            state["d"] = self.direction
            state["t"] = number(self.length)
            state["prev_flat_grad"] = self.grad
            state["prev_loss"] = number(self.loss)
            state["H_diag"] = self.scale
            for index, rho in enumerate(self.rho):
                state[f"old_dirs.{index}"] = self.changes[index]
                state[f"old_stps.{index}"] = self.moves[index]
                state[f"ro.{index}"] = rho

    def learn(self, grad: Tensor, capacity: int) -> None:
        """Remembers the last move, which led to `grad`, unless it showed no positive curvature."""
        change, move = grad - self.grad, self.direction * self.length
        curvature = change.dot(move)
        if bool(curvature > 1e-10):
            self.changes.append(change)
            self.moves.append(move)
            self.rho.append(curvature.reciprocal())
            self.scale = curvature / change.dot(change)
        while len(self.rho) > max(capacity, 0):
            self.changes.pop(0)
            self.moves.pop(0)
            self.rho.pop(0)

    def descent(self, grad: Tensor) -> Tensor:
        """-H grad, by the two-loop recursion."""
        direction = grad.neg()
        weights: list[Tensor] = []
        for index in range(len(self.rho) - 1, -1, -1):
            weights.append(self.moves[index].dot(direction) * self.rho[index])
            direction.sub_(self.changes[index], alpha=float(weights[-1]))
        direction.mul_(self.scale)
        for index in range(len(self.rho)):
            weight = weights.pop() - self.changes[index].dot(direction) * self.rho[index]
            direction.add_(self.moves[index], alpha=float(weight))
        return direction
