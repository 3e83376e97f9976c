"""Bytes for each weight under AdamW, by the process's peak resident memory. Linux only."""

import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.timing import print_table
from inertial import optim

WIDTH, LAYERS = 1536, 48
NARROWEST = {"weight_bits": 16, "state_bits": 8}
MODES: dict[str, tuple[torch.dtype, dict[str, Any], bool]] = {
    "fp32": (torch.float32, {}, False),
    "bf16": (torch.bfloat16, {}, False),
    "bf16, `weight_bits=24, state_bits=8`": (
        torch.bfloat16,
        NARROWEST | {"weight_bits": 24},
        False,
    ),
    "bf16, `weight_bits=16, state_bits=8`": (torch.bfloat16, NARROWEST, False),
    "the same, with `backward_step`": (torch.bfloat16, NARROWEST, True),
}


def resident(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def peak() -> int:
    """The most that has been resident since the last call."""
    most = resident("VmHWM")
    Path("/proc/self/clear_refs").write_text("5")
    return most


def life_cycle(label: str, layers: int, path: Path) -> list[float]:
    dtype, options, in_backward = MODES[label]
    peak()
    before, files = resident("VmRSS"), resident("RssFile")
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, dtype=dtype) for _ in range(layers)))
    optimizer = optim.AdamW(model.parameters(), **options)
    for _ in range(2):
        loss = model(torch.ones(1, WIDTH, dtype=dtype)).sum()
        if in_backward:
            optimizer.backward_step(loss)
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    peaks = [peak()]
    torch.save(optimizer.state_dict(), path)
    peaks.append(peak())
    optimizer = optim.AdamW(model.parameters(), **options)
    peak()
    optimizer.load_state_dict(torch.load(path))
    peaks.append(peak())
    optimizer = optim.AdamW(model.parameters(), **options)
    mapped = torch.load(path, mmap=True)
    optimizer.load_state_dict(mapped)
    peaks.append(resident("RssAnon") + files)  # the system can drop a file's pages at any time
    report = optim.memory_report(model, backward_step=in_backward, **options)
    return [report.bytes_per_weight, *((most - before) / report.count for most in peaks)]


def measure(label: str) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        life_cycle(label, 1, Path(folder, "small.pt"))  # imports and compiles
        return [label, *(f"{x:.2f}" for x in life_cycle(label, LAYERS, Path(folder, "state.pt")))]


def run(data: Path | None) -> None:
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**16)  # or the allocator keeps what is freed
    header = ["Mode", "`memory_report`", "Peak in training", "While saving", "While loading"]
    header.append("With `mmap=True`")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        print_table("Bytes for each weight", header, pool.map(measure, MODES))
