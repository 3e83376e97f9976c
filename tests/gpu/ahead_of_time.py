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
from inertial.engine.triton_compile import compile_for
from inertial.engine.triton_source import print_prepare, print_sweep, roles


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
    optimizer = getattr(optim, name)([weight], **options)
    program = program_of(optimizer._algorithm, optimizer.param_groups[0], weight, {})
    found = {}
    for kernel, role in roles(program):
        found[role.name.lower()] = describe(print_sweep(kernel, role), capability)
        if kernel.prepare:
            found[f"{role.name.lower()} prepare"] = describe(
                print_prepare(kernel, role), capability
            )
    return found


if __name__ == "__main__":
    json.dump([compile_all(*request) for request in json.load(sys.stdin)], sys.stdout)
