"""What a ZeroRedundancyOptimizer does differently when it holds one of our optimizers."""

from functools import cache, wraps
from typing import Any

from torch.distributed.optim import ZeroRedundancyOptimizer

from inertial.optim import checkpoint
from inertial.optim.hosts import checkpoint_is_calling
from inertial.optim.template import BUFFER_AVERAGES


class ZeroHost(ZeroRedundancyOptimizer):
    """ZeRO alone would load state unchecked, and keep a second copy cast to the weights' dtype."""

    optim: Any
    initialized: bool
    _sync_param_groups: Any

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not self.initialized:
            return super().add_param_group(param_group)
        self._sync_param_groups(self.param_groups, self.optim.param_groups)
        param_group.setdefault("max_grad_norm", self.optim.max_grad_norm)  # today's, not the first
        super().add_param_group(param_group)
        self._sync_param_groups(self.optim.param_groups, self.param_groups)  # for the defaults

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Each rank checks every rank's share, so all refuse together without a collective."""
        optimizer = self.optim
        self._sync_param_groups(self.param_groups, optimizer.param_groups)
        anyones_buffers = checkpoint.check(optimizer, self.param_groups, state_dict)

        saved_groups = state_dict["param_groups"]
        index = {
            param: at
            for ours, theirs in zip(self.param_groups, saved_groups, strict=True)
            for param, at in zip(ours["params"], theirs["params"], strict=True)
        }
        groups = [
            theirs | {"params": [index[param] for param in ours["params"]]}
            for ours, theirs in zip(optimizer.param_groups, saved_groups, strict=True)
        ]
        saved = state_dict["state"]
        state = {at: saved[at] for group in groups for at in group["params"] if saved.get(at)}
        # Buffers' averages ride with one parameter of each saver, which this rank may now lack.
        carried = (x[BUFFER_AVERAGES] for x in state.values() if BUFFER_AVERAGES in x)
        buffers = optimizer._average.fitted(next(carried, anyones_buffers))
        optimizer.load_state_dict({"state": state, "param_groups": groups})
        optimizer._average.buffers = buffers

        groups = [
            ours | {"params": theirs["params"]}
            for ours, theirs in zip(optimizer.param_groups, saved_groups, strict=True)
        ]
        super().load_state_dict({"state": {}, "param_groups": groups})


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
    bases = (ZeroHost,) if kind is ZeroRedundancyOptimizer else (kind, ZeroHost)
    return type(kind.__name__, bases, {"step": step, "__reduce__": reduce, "__module__": __name__})


def _blank(kind: Any) -> Any:
    return object.__new__(adapted(kind))
