"""Questions about what a step would do, and about state. None of them changes anything."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from inertial.engine.backends import Choice
from inertial.engine.formats import FLOAT32, Part
from inertial.engine.params import Geometry, State, States, choose_precision, local, local_grad
from inertial.engine.programs import AVERAGE, Program, build
from inertial.engine.state import Conformer, has_started, stored_format
from inertial.engine.step.plan import keep_sharers_in_order
from inertial.engine.step.tasks import Proposal, is_averaged, propose
from inertial.engine.tracing import Algorithm, Group, GroupOptions
from inertial.rules import Buffer, Rule


def group_of(groups: list[Group], param: Tensor) -> Group:
    for group in groups:
        if id(param) in map(id, group["params"]):
            return group
    raise ValueError("that tensor is not one of this optimizer's parameters")


def starting_state(
    algorithm: Algorithm, group: Group, param: Tensor, found: State, trains: bool = True
) -> State:
    """The state that a step would start from, had the parameter a gradient; or none, unless it
    `trains`. What `found` lacks is made, and what it holds in another format is converted."""
    return _propose(algorithm, group, param, found, trains).state


def program_of(algorithm: Algorithm, group: Group, param: Tensor, found: State) -> Program:
    """What a step would do to the parameter, had it a gradient."""
    return _propose(algorithm, group, param, found, trains=True).task.program


def _propose(
    algorithm: Algorithm, group: Group, param: Tensor, found: State, trains: bool
) -> Proposal:
    grad = local(param).detach() if trains else None
    return propose(0, param, grad, GroupOptions(group, algorithm), found)


def looks_across_weights(algorithm: Algorithm, group: Group) -> bool:
    """Whether the group's rule has a `tensor_sum`, a `global_sum` or a `whole`."""
    options = GroupOptions(group, algorithm)
    program = build(options.rule, options.signature, FLOAT32)
    return len(program.stages) > 1 + program.clips


def choose_backends(
    algorithm: Algorithm, groups: list[Group], states: States
) -> dict[Tensor, Choice]:
    """The backend for each parameter, as if all that are trainable had a gradient."""
    proposals: dict[int, Proposal] = {}
    for group in groups:
        options = GroupOptions(group, algorithm)
        for param in (x for x in group["params"] if id(x) not in proposals):
            grad = local_grad(param, param.grad)
            expects_one = grad is None and param.requires_grad and not is_lazy(param)
            if grad is not None or expects_one or is_averaged(param, group):
                like = local(param).detach() if expects_one else grad
                proposals[id(param)] = propose(0, param, like, options, states.get(param, {}))
                if expects_one:
                    proposals[id(param)].task.spans.pop("grad", None)
    chosen = keep_sharers_in_order(list(proposals.values()))
    return {task.geometry.param: choice for task, choice, _ in chosen}


# Given a parameter, its saved state, and a test for the tensors that need no copy.
StateLoader = Callable[[Tensor, State, Callable[[Tensor], bool]], State]


def state_loader(algorithm: Algorithm, group: Group) -> StateLoader:
    """A function that checks and copies a checkpoint's state for a parameter of this group."""
    options = GroupOptions(group, algorithm)

    def load(param: Tensor, found: State, is_ours: Callable[[Tensor], bool]) -> State:
        geometry, rule = Geometry.of(param), options.rule
        program = build(rule, options.signature, choose_precision(geometry, group))
        needs = program.scalars.keys() if has_started(found, rule) else set()
        device = param.device if group.get("capturable") else torch.device("cpu")
        return Conformer(geometry, loading=True, is_ours=is_ours).conform(
            found, rule, program, needs, device
        )

    return load


def decoded_state(rule: Rule, param: Tensor, found: State) -> dict[str, Tensor]:
    """A copy of a parameter's state under torch's keys, in float32 or wider."""
    if not found:
        return {}
    geometry = Geometry.of(param)
    conformer, part = Conformer(geometry, loading=True), Part(geometry.compute_dtype)
    state = {}
    for name, spec in {"step": None, **rule.state, AVERAGE: Buffer()}.items():
        if not isinstance(spec, Buffer):
            if name in found:
                state[name] = found[name].clone()
        elif stored := stored_format(found, name, spec):
            state[name] = geometry.spread(conformer.decode(found, stored), part)
    if param.dtype.itemsize == 2:
        state["master_weight"] = master_weight(param, found)
    return state


def master_weight(param: Tensor, found: State) -> Tensor:
    """The weight in float32 or wider, with any bits that its state keeps. It may be no copy."""
    if param.dtype.itemsize > 2:
        return param.detach()
    geometry = Geometry.of(param)
    values = Conformer(geometry, loading=True).master_weight(found)
    return geometry.spread(values, Part(geometry.compute_dtype))


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions from outermost to innermost."""
    return Geometry.of(tensor).order
