"""Finds tensors that share memory, on which threads would race."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable

from inertial.engine.params import Span, Task


class WrittenMemory:
    """The stretches of memory that a step may write. The address spaces of devices do not overlap.

    Attributes:
        starts: In rising order, like `stops`. Spans that overlap make one stretch.
    """

    def __init__(self) -> None:
        self.starts, self.stops = array("q"), array("q")

    def add(self, spans: Iterable[Span]) -> bool:
        """Whether any of them overlaps another span."""
        starts, stops, overlaps = self.starts, self.stops, False
        for start, stop in sorted(spans):
            at = bisect_right(stops, start)
            while at < len(starts) and starts[at] < stop:
                start, stop, overlaps = min(start, starts.pop(at)), max(stop, stops.pop(at)), True
            starts.insert(at, start)
            stops.insert(at, stop)
        return overlaps

    def remove(self, spans: Iterable[Span]) -> None:
        """For spans that overlap no others."""
        for start, _ in spans:
            at = bisect_left(self.starts, start)
            del self.starts[at], self.stops[at]

    def meets(self, start: int, stop: int) -> bool:
        at = bisect_right(self.stops, start)
        return at < len(self.starts) and self.starts[at] < stop


def sharers(tasks: list[Task]) -> set[Task]:
    """The tasks that write what any task reads or writes, and those others."""
    spans = [(*span, name != "grad", task) for task in tasks for name, span in task.spans.items()]
    found: set[Task] = set()
    open_spans: list[tuple[int, bool, Task]] = []
    for start, stop, is_written, task in sorted(spans, key=lambda span: span[:2]):
        open_spans = [span for span in open_spans if span[0] > start]
        for _, other_is_written, other in open_spans:
            if is_written or other_is_written:
                found |= {task, other}
        open_spans.append((stop, is_written, task))
    return found
