"""Every name of torch's that we use and that torch does not promise to keep.

Each is fetched when it is first needed, so a missing one costs only the feature that needs it.
"""

from functools import cache
from pkgutil import resolve_name
from typing import Any

import torch

# Our name for each, and where torch has it.
NAMES = {
    "foreach_copy": "torch:_foreach_copy_",
    "foreach_mul": "torch:_foreach_mul",
    "foreach_norm": "torch:_foreach_norm",
    "fused_devices": "torch.utils._foreach_utils:_get_fused_kernels_supported_devices",
    "is_zero_tensor": "torch:Tensor._is_zerotensor",
    "dlpack_table": "torch:Tensor.__dlpack_c_exchange_api__",
    "extension_file": "torch:_C.__file__",
    "shard": "torch.distributed.tensor:DTensor._local_tensor",
    "shard_spec": "torch.distributed.tensor:DTensor._spec",
    "ShardSpec": "torch.distributed.tensor._dtensor_spec:DTensorSpec",
    "ShardMeta": "torch.distributed.tensor._dtensor_spec:TensorMeta",
    "shard_offsets": "torch.distributed.tensor._utils:compute_local_shape_and_global_offset",
    "storage_users": "torch:_C._storage_Use_Count",
    "is_fsdp1_flattened": "torch.distributed.fsdp._common_utils:_is_fsdp_flattened",
    "version": "torch:Tensor._version",
    "profiler_enabled": "torch:_C._autograd._profiler_enabled",
    "fsdp2_modules": "torch.distributed._composable_state:_module_state_mapping",
    "zero_sync_params": "torch.distributed.optim:ZeroRedundancyOptimizer._sync_params",
    "DispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "tree_map": "torch.utils._pytree:tree_map",
    "grad_hooks": "torch:Tensor._post_accumulate_grad_hooks",
    "Loss": "torch.nn.modules.loss:_Loss",
}


@cache
def find(name: str) -> Any:
    """What `NAMES` lists under `name`, or None if this torch lacks it."""
    try:
        return resolve_name(NAMES[name])
    except (ImportError, AttributeError):
        return None


def need(name: str, feature: str) -> Any:
    """As `find`, for a feature that cannot do without it."""
    if (found := find(name)) is None:
        raise RuntimeError(
            f"{feature} needs {NAMES[name].replace(':', '.')}, which torch {torch.__version__} "
            "lacks. Upgrade inertial, or use another version of torch"
        )
    return found
