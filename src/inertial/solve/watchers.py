"""Those who follow a run: the callback, the history and the progress bar."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from inertial.solve.options import Options
from inertial.solve.problem import Point, Problem
from inertial.solve.status import Status, Stop
from inertial.solve.vectors import Vector

Result: Any = OptimizeResult  # its type stubs take no fields


class Watchers:
    def __init__(
        self, problem: Problem, options: Options, callback: Callable[..., Any] | None
    ) -> None:
        self._unknowns, self._as_user = problem.unknowns, problem.objective.as_user
        self._callback = callback
        self._wants_result = callback is not None and _takes_result(callback)
        self._history: list[tuple[Vector, float]] | None = [] if options.history else None
        self._bar = None
        if options.progress:
            from tqdm.auto import tqdm

            self._bar = tqdm(desc="minimize", unit=" steps", disable=None)  # silent in a pipe
        self.need_values = options.history or self._wants_result
        self.are_present = options.history or options.progress or callback is not None

    def record(self, point: Point) -> None:
        if self._history is not None:
            self._history.append((point.x, point.total))

    def step(self, nit: int, x: Vector, point: Point) -> None:
        """`point` is `x` evaluated if `need_values` is set, and may otherwise only be near it."""
        self.record(point)
        if self._bar is not None:
            self._bar.set_postfix_str(f"fun={point.total:.8g}", refresh=False)
            self._bar.update()
        if self._callback is None:
            return
        shaped = self._unknowns.argument(self._unknowns.vectors.copy(x))
        try:
            if self._wants_result:
                result = Result(x=shaped, fun=point.total, nit=nit)
                self._as_user(self._callback, intermediate_result=result)
            else:
                self._as_user(self._callback, shaped)
        except StopIteration:
            raise Stop(Status.CALLBACK) from None

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def history(self) -> Any:
        points, values = zip(*self._history or (), strict=True)
        return Result(x=self._unknowns.stacked(points), fun=np.array(values))


def _takes_result(callback: Callable[..., Any]) -> bool:
    """SciPy's convention: the name of the callback's only parameter says what it is given."""
    try:
        return set(signature(callback).parameters) == {"intermediate_result"}
    except ValueError:  # some built-ins, such as deque.append, have no signature
        return False
