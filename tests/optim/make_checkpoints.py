"""Save a checkpoint of each format: `python -m tests.optim.make_checkpoints`.

Run it once for each new format version. It refuses to overwrite a released one.
"""

import copy
from pathlib import Path

import torch

from inertial.engine import VERSION
from tests.distributed import ranks, test_released
from tests.optim.cases import ADAMW, CASES, FP32, MODES, give_grads, make_params, train
from tests.optim.test_checkpoints import FIXTURES


def record(case, mode):
    params = make_params(None, mode.dtype, [(1, 130), (3,), (2, 8, 2, 2)])
    params[2].data = params[2].data.contiguous(memory_format=torch.channels_last)
    optimizer = train(case.ours(params, ema_decay=0.9, **mode.options), 3)
    give_grads(params, 3)
    saved = {
        "optimizer": case.name,
        "widths": mode.options,
        "weights": [param.detach() for param in params],
        "grads": [param.grad for param in params],
        "state_dict": optimizer.state_dict(),
        "decoded": [optimizer.full_state(param) for param in params],
    }
    saved = copy.deepcopy(saved)
    optimizer.step()
    return saved | {"next_weights": [param.detach() for param in params]}


if __name__ == "__main__":
    groups = {str(mode): [record(ADAMW, mode)] for mode in MODES}
    groups["every-optimizer"] = [record(case, FP32) for case in CASES]
    FIXTURES.mkdir(exist_ok=True)
    for name, records in groups.items():
        with (FIXTURES / f"v{VERSION}-{name}.pt").open("xb") as file:
            torch.save(records, file)
    folder = test_released.RUNS.relative_to(Path.cwd()) / f"v{VERSION}"  # the files record it
    folder.mkdir(parents=True)
    ranks.run(2, test_released.save_run, folder)
