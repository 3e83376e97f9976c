"""What a ZeroRedundancyOptimizer does differently when it holds one of our optimizers."""

from functools import cache, wraps
from typing import Any

from torch.distributed.optim import ZeroRedundancyOptimizer

from inertial.engine import Group
from inertial.optim.hosts.callers import checkpoint_is_calling


class AdaptedZero(ZeroRedundancyOptimizer):
    """ZeRO alone would load state unchecked, and keep a second copy cast to the weights' dtype."""

    optim: Any
    initialized: bool

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not self.initialized:
            return super().add_param_group(param_group)
        _copy_options(self.param_groups, self.optim.param_groups)
        param_group.setdefault("max_grad_norm", self.optim.max_grad_norm)  # today's, not the first
        super().add_param_group(param_group)
        _copy_options(self.optim.param_groups, self.param_groups)  # for the defaults

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        _copy_options(self.param_groups, self.optim.param_groups)
        self.optim._load_share(self.param_groups, state_dict)
        pairs = zip(self.optim.param_groups, state_dict["param_groups"], strict=True)
        groups = [ours | {"params": theirs["params"]} for ours, theirs in pairs]
        super().load_state_dict({"state": {}, "param_groups": groups})


def _copy_options(sources: list[Group], targets: list[Group]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.update({name: x for name, x in source.items() if name != "params"})


@cache
def adapted(kind: Any) -> type:
    """ZeRO's class with our methods, which a subclass's own reach through `super()`."""

    @wraps(kind.step)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        # ZeRO's own state is always empty, so a checkpoint's dummy step comes in mid-run too.
        return None if checkpoint_is_calling() else kind.step(self, *args, **kwargs)

    def reduce(self: Any) -> Any:
        return _blank, (kind,), self.__getstate__()  # pickle could not find this class by name

    step.hooked = True  # type: ignore[attr-defined]  # or torch would run the hooks twice
    bases = (AdaptedZero,) if kind is ZeroRedundancyOptimizer else (kind, AdaptedZero)
    return type(kind.__name__, bases, {"step": step, "__reduce__": reduce, "__module__": __name__})


def _blank(kind: Any) -> Any:
    return object.__new__(adapted(kind))
