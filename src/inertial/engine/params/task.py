"""What a step does to one parameter."""

from collections.abc import Collection, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from inertial.engine.params.geometry import Geometry, Span
from inertial.engine.params.shards import local
from inertial.engine.programs import Program
from inertial.engine.tracing import GroupOptions, Stage

State = dict[str, Any]
States = MutableMapping[Tensor, State]
Grads = list[Tensor | None]  # this rank's part of each parameter's gradient, by slot


@dataclass(eq=False, slots=True)
class Task:
    """A parameter, checked and ready. It holds no state, so state that is dropped is freed.

    Attributes:
        slot: The parameter's place among all of the optimizer's.
        trains: False if it has had no gradient yet, so that only its average moves.
        spans: The memory of its weight, gradient and state when it was made, by name.
        shares_memory: Another tensor of the step overlaps one of its own.
    """

    slot: int
    geometry: Geometry
    options: GroupOptions
    program: Program
    trains: bool
    spans: dict[str, Span] = field(default_factory=dict)
    shares_memory: bool = False

    @property
    def stages(self) -> tuple[Stage, ...]:
        stages, idle = self.program.stages if self.trains else (), self.program.idle
        return (*stages, idle) if idle else stages

    @property
    def pointers(self) -> Collection[str]:
        """The names of the memory that its kernels touch."""
        program = self.program
        return program.pointers if self.trains or not program.idle else program.idle.kernel.pointers

    def tensors(self, state: State, names: Collection[str]) -> dict[str, Tensor]:
        """This rank's part of the weight, and of the state that has one of these names."""
        kept = {key: local(x) for key, x in state.items() if key in names}
        kept["weight"] = self.geometry.local
        return kept
