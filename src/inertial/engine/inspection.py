"""Questions about what a step would do, and about state. None of them changes anything."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from inertial.engine import precision
from inertial.engine.formats import Part
from inertial.engine.intake import make_task, naming
from inertial.engine.options import Group, GroupOptions
from inertial.engine.plan import Plan, States
from inertial.engine.program import AVERAGE, Program, build
from inertial.engine.site import Site, extent, is_ordinary, local, local_grad
from inertial.engine.state import Conformer, State, has_started, stored_format
from inertial.engine.task import Algorithm, Choice, Task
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
    return _task_of(algorithm, group, param, found, trains).state


def program_of(algorithm: Algorithm, group: Group, param: Tensor, found: State) -> Program:
    """What a step would do to the parameter, had it a gradient."""
    return _task_of(algorithm, group, param, found, trains=True).program


def _task_of(algorithm: Algorithm, group: Group, param: Tensor, found: State, trains: bool) -> Task:
    options = GroupOptions(group, algorithm.option_names)
    with naming(group, param):
        grad = local(param).detach() if trains else None
        return make_task(algorithm, 0, param, grad, options, found)


def choose_backends(
    algorithm: Algorithm, groups: list[Group], states: States
) -> dict[Tensor, Choice]:
    members = [(group, group["params"]) for group in groups]
    params = [param for _, listed in members for param in listed]
    grads = [local_grad(param, param.grad) for param in params]
    plan = Plan(algorithm, members, states, grads, {}, all_train=True)
    return {task.site.param: task.choice for task in plan.tasks}


def loaded_state(
    algorithm: Algorithm,
    group: Group,
    param: Tensor,
    found: State,
    is_ours: Callable[[Tensor], bool],
) -> State:
    """A checkpoint's state for one parameter, checked, and copied unless it `is_ours` already."""
    site, rule = Site.of(param), algorithm.rule_of(group)
    options = GroupOptions(group, algorithm.option_names)
    program = build(rule, options.signature, precision.choose(site, group))
    needs = program.scalars.keys() if has_started(found, rule) else set()
    device = param.device if group.get("capturable") else torch.device("cpu")
    return Conformer(site, loading=True, is_ours=is_ours).conform(
        found, rule, program, needs, device
    )


def decoded_state(rule: Rule, param: Tensor, found: State) -> dict[str, Tensor]:
    """A copy of a parameter's state under torch's keys, in float32 or wider."""
    if not found:
        return {}
    site = Site.of(param)
    conformer, part = Conformer(site, loading=True), Part(site.compute_dtype)
    state = {}
    for name, spec in {"step": None, **rule.state, AVERAGE: Buffer()}.items():
        if not isinstance(spec, Buffer):
            if name in found:
                state[name] = found[name].clone()
        elif stored := stored_format(found, name, spec):
            state[name] = site.spread(conformer.decode(found, stored), part)
    if param.dtype.itemsize == 2:
        state["master_weight"] = site.spread(conformer.master_weight(found), part)
    return state


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    return Site.of(tensor).order


def sharing_memory(params: list[Tensor]) -> set[int]:
    plain = [x for x in params if not is_lazy(x) and is_ordinary(x)]
    shared: set[int] = set()
    reach, furthest = 0, 0
    for start, size, key in sorted((x.data_ptr(), extent(x), id(x)) for x in plain):
        if start < reach:
            shared |= {key, furthest}
        if start + size > reach:
            reach, furthest = start + size, key
    return shared
