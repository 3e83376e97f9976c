"""A whole iteration and the peak memory of examples/finetune.py, beside torch's fused AdamW."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from benchmarks.timing import print_table

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"
STEPS = 12
CASES = {
    "in full, torch fused": ["--optimizer=torch"],
    "in full, inertial": [],
    "in full, inertial with 8-bit state": ["--state-bits=8"],
    "LoRA, torch fused": ["--lora", "--optimizer=torch"],
    "LoRA, inertial": ["--lora"],
}


def run(data: Path | None) -> None:
    missing = [name for name in ("transformers", "accelerate", "peft") if not find_spec(name)]
    if data is None or missing:
        print(f"(fine-tuning distilgpt2 is left out: it needs {', '.join(missing) or '--data'})")
        return
    print_table(
        f"Fine-tuning distilgpt2 for {STEPS} steps",
        ["Case", "Mean loss", "ms an iteration", "Peak memory, MiB"],
        ([name, *measure(data / "tinyshakespeare.txt", flags)] for name, flags in CASES.items()),
    )


def measure(text: Path, flags: list[str]) -> list[str]:
    """In a process of its own, since a process's peak never falls."""
    command = [sys.executable, str(EXAMPLE), str(text), f"--steps={STEPS}", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stderr)
    return re.findall(r"[\d.]+", result.stdout.splitlines()[-1])
