"""An optimizer of your own: Lion, with the native kernel and artifacts that come with any rule."""

import torch

import scriptoptim as so


@so.rule(lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0)
class Lion(so.Rule):
    """Chen et al., 2023: steps by the sign of a blend of momentum and gradient."""

    def init(self, param: torch.Tensor, options: dict[str, float]) -> dict[str, torch.Tensor]:
        return {"exp_avg": torch.zeros_like(param)}

    def update(self, batch: so.Batch, options: dict[str, float]) -> None:
        lr, m = options["lr"], batch.state["exp_avg"]
        blend = torch._foreach_lerp(m, batch.grads, 1.0 - options["beta1"])
        torch._foreach_mul_(batch.params, 1.0 - lr * options["weight_decay"])
        torch._foreach_add_(batch.params, torch._foreach_sign(blend), alpha=-lr)
        torch._foreach_lerp_(m, batch.grads, 1.0 - options["beta2"])


if __name__ == "__main__":
    torch.manual_seed(0)
    inputs = torch.randn(256, 4)
    targets = inputs.sum(dim=1, keepdim=True)
    model, loss = torch.nn.Linear(4, 1), torch.nn.MSELoss()
    opt = Lion(model.parameters(), lr=0.002)
    for _ in range(1200):
        opt.zero_grad()
        loss(model(inputs), targets).backward()
        opt.step()
    print(f"loss {loss(model(inputs), targets).item():.4f} on the {opt.kernel} kernel")
    # Go on with no Python: scriptoptim-run train lion.pt --data data.pt --out trained.pt
    so.save(opt, "lion.pt", model=model, loss=loss)
    torch.save((inputs, targets), "data.pt")
