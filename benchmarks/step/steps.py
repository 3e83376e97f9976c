"""One float32 optimizer step, beside the fastest peers and the limit that memory sets."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

from benchmarks import peers
from benchmarks.shapes import SHAPES, UNSEEN, Shape, parameters
from benchmarks.step.bare import bare_loop
from benchmarks.timing import alternate, print_table

NAMES = ("SGD", "AdamW", "NAdam", "Lion")
LARGER_THAN_THE_CACHE = 10**7  # weights

FIRST_STEP = """
import time, torch
weight = torch.zeros(1000, requires_grad=True)
weight.grad = torch.ones(1000)
torch.optim.SGD([weight])  # torch's own first optimizer imports for a second or two
start = time.perf_counter()
from inertial import optim
optim.AdamW([weight], max_grad_norm=1.0).step()
print(time.perf_counter() - start)
"""


def step_rows(
    models: dict[str, list[Shape]], speedups: dict[str, list[float]]
) -> Iterator[list[object]]:
    for model, shapes in models.items():
        params = parameters(shapes)
        count = sum(param.numel() for param in params)
        for name in NAMES:
            makers = {"ours": peers.ours(name), **peers.standard(name), **peers.deepspeed(name)}
            makers |= peers.compiled(name) if models is UNSEEN else {}
            sides = {label: make(params) for label, make in makers.items()}
            if count > LARGER_THAN_THE_CACHE:
                sides["bare"] = bare_loop(count, [(1, 2 if name in ("SGD", "Lion") else 3)])
            times = alternate(sides, seconds=1.5, min_rounds=7)
            ours, bare = times.pop("ours"), times.pop("bare", None)
            if times:
                fastest = min(times, key=times.__getitem__)
                speedups[name].append(times[fastest] / ours)
                row = [
                    f"{model}, {count / 1e6:.3g}M",
                    name,
                    1e3 * ours,
                    fastest,
                    1e3 * times[fastest],
                ]
                yield [*row, f"{times[fastest] / ours:.2f}x", f"{bare / ours:.0%}" if bare else ""]


def scaling_rows() -> Iterator[list[object]]:
    for count, size in ((100, 256), (1000, 256), (10_000, 256), (1, 10**6), (1, 10**7), (1, 10**8)):
        params = parameters([(size,)] * count)
        sides = {"ours": peers.ours("AdamW"), **peers.standard("AdamW")}
        ours, peer = alternate({key: make(params) for key, make in sides.items()}).values()
        yield [f"{count:,} × {size:,}", 1e3 * ours, 1e3 * peer, f"{peer / ours:.2f}x"]


def run(data: Path | None) -> None:
    header = ["Shapes", "Optimizer", "Ours, ms", "Fastest peer", "Peer, ms", "Speed-up"]
    # torch.compile takes minutes over the hundreds of tensors of the second set.
    for title, models in ("Unseen shapes", UNSEEN), ("Shapes tuned on, no torch.compile", SHAPES):
        speedups: dict[str, list[float]] = {name: [] for name in NAMES}
        print_table(title, [*header, "Of a bare loop's speed"], step_rows(models, speedups))
        for names in (NAMES, NAMES[:2]):
            mean = geometric_mean([x for name in names for x in speedups[name]])
            print(f"\nGeometric mean over {', '.join(names)}: {mean:.2f}x")
    print_table(
        "AdamW as models grow", ["Tensors × weights", header[2], *header[4:]], scaling_rows()
    )
    cold = subprocess.run([sys.executable, "-c", FIRST_STEP], capture_output=True, check=True)
    print(f"\nImporting inertial.optim, compiling and the first step: {float(cold.stdout):.1f} s")
