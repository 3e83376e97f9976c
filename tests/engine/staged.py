"""Rules that look across weights, and the same arithmetic written out in plain torch."""

import torch

from inertial import optim
from inertial.rules import Buffer, GroupValue, global_sum, rule, sqrt, tensor_sum, whole
from inertial.rules.lion import lion


def turned(stack, options):
    """Mixes every element of each tensor, and depends on the order of its dimensions."""
    rows = stack.reshape(len(stack), stack.shape[1], -1)
    return (options.mix * torch.flip(rows, [1]).cumsum(2)).view(stack.shape) / rows.shape[2]


@rule(
    mean=Buffer(),
    home=Buffer(starts_at_weight=True, narrow=False),
    steps=GroupValue(int),
    seen=GroupValue(),
)
def staged(weight, grad, state, options):
    mean = 0.5 * state.mean + grad
    unit = mean / sqrt(tensor_sum(mean * mean) + 1)
    spread, drift = global_sum(unit * unit), global_sum(abs(weight - state.home))
    scale = 1 / (1 + global_sum(abs(grad) / (1 + spread)))
    direction = whole(turned, unit * scale, options)
    direction = direction / (1e-3 + sqrt(tensor_sum(direction * direction)))
    new = {"mean": mean, "steps": options.steps + 1, "seen": options.seen + spread + drift}
    return weight - options.lr / (1 + options.steps + drift) * direction, new


class Staged(optim.FusedOptimizer):
    rule = staged
    group_options = ("betas", "weight_decay")

    def __init__(self, params, **extras):
        defaults = {"lr": 0.5, "mix": 2.0, "steps": 0, "seen": 0.0, "plain": False}
        super().__init__(params, defaults, **extras)

    @classmethod
    def rule_of(cls, group):
        return lion if group["plain"] else staged


class Written(torch.optim.Optimizer):
    def __init__(self, params, max_grad_norm=None):
        super().__init__(params, {"lr": 0.5, "mix": 2.0, "steps": 0, "seen": 0.0})
        self.limit = max_grad_norm

    @torch.no_grad()
    def step(self):
        present = [(g, x) for g in self.param_groups for x in g["params"] if x.grad is not None]
        if self.limit:
            torch.nn.utils.clip_grad_norm_([x for _, x in present], self.limit)
        units = {}
        for _, x in present:
            state = self.state[x] = self.state[x] or {"mean": 0, "home": x.clone()}
            state["mean"] = 0.5 * state["mean"] + x.grad
            units[x] = state["mean"] / (state["mean"].square().sum() + 1).sqrt()
        spread = sum(unit.square().sum().item() for unit in units.values())
        drift = sum((x - self.state[x]["home"]).abs().sum().item() for x in units)
        scale = 1 / (1 + sum(x.grad.abs().sum().item() for x in units) / (1 + spread))
        for group, x in present:
            direction = turned((units[x] * scale)[None], type("Options", (), group))[0]
            x -= group["lr"] / (1 + group["steps"] + drift) * direction / (1e-3 + direction.norm())
        for group in self.param_groups:
            group["steps"] += 1
            group["seen"] += spread + drift
