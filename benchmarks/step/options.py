"""Clipping and narrow formats, beside torch's way to the same result and the 8-bit libraries."""

from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import peers
from benchmarks.shapes import SHAPES, UNSEEN, parameters
from benchmarks.timing import alternate, print_table


def compare(shapes: str, dtype: torch.dtype, ours: peers.Maker, peer: peers.Maker) -> list[object]:
    params = parameters((SHAPES | UNSEEN)[shapes], dtype)
    mine, theirs = alternate(
        {"ours": ours(params), "peer": peer(params)}, 1.0, min_rounds=3
    ).values()
    return [1e3 * mine, 1e3 * theirs, f"{theirs / mine:.2f}x"]


def clipping_rows() -> Iterator[list[object]]:
    torchs = peers.clipped(peers.standard("AdamW")["torch fused"])
    cases = {
        "fp32": (torch.float32, None, torchs),
        "fp32, 8-bit state": (torch.float32, 8, torchs),
        "bf16, 8-bit state": (torch.bfloat16, 8, peers.with_master_copies(torchs)),
    }
    for label, (dtype, bits, peer) in cases.items():
        ours = peers.ours("AdamW", max_grad_norm=1.0, state_bits=bits)
        for shapes in (*UNSEEN, "GPT-2"):
            yield [label, shapes, *compare(shapes, dtype, ours, peer)]


def eight_bit_rows() -> Iterator[list[object]]:
    for module in ("bitsandbytes.optim", "torchao.optim"):
        for name, peer in peers.third_party(module, "AdamW8bit", **peers.SETTINGS["AdamW"]).items():
            for shapes in ("Small ViT", "Small BERT"):
                yield [
                    name,
                    shapes,
                    *compare(shapes, torch.float32, peers.ours("AdamW", state_bits=8), peer),
                ]


def run(data: Path | None) -> None:
    times = ["Shapes", "Ours, ms", "Peer, ms", "Speed-up"]
    print_table("Clip + AdamW", ["Mode", *times], clipping_rows())
    print_table("8-bit AdamW", ["Peer", *times], eight_bit_rows())
