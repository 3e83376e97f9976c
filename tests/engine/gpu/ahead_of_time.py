"""Compiles kernels for cards that need not be present, and prints what came out as JSON.

It is a program of its own because Triton cannot compile once it has been imported to interpret.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from inertial import optim
from inertial.engine import program_of
from inertial.engine.backends.triton.compiler import compile_for
from inertial.engine.backends.triton.source import print_fold, print_prepare, print_sweep
from tests.engine.staged import Staged


def describe(source, capability):
    compiled = compile_for(source, GPUTarget("cuda", capability, 32))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "ptx": compiled.asm["ptx"],
        **{name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)},
    }


def compile_all(name, dtype, options, capability):
    weight = torch.zeros(4, 256, dtype=getattr(torch, dtype), requires_grad=True)
    optimizer = (Staged if name == "Staged" else getattr(optim, name))([weight], **options)
    program = program_of(optimizer._algorithm, optimizer.param_groups[0], weight, {})
    found = {}
    for at, stage in enumerate(filter(None, (*program.stages, program.idle))):
        role = "idle" if stage.idle else "update" if stage is program.stages[-1] else f"stage {at}"
        found[role] = describe(print_sweep(stage), capability)
        if stage.kernel.prepare:
            found[f"{role} prepare"] = describe(print_prepare(stage), capability)
        if stage.sum_count:
            found[f"{role} fold"] = describe(print_fold(program.clips and at == 0), capability)
    return found


if __name__ == "__main__":
    json.dump([compile_all(*request) for request in json.load(sys.stdin)], sys.stdout)
