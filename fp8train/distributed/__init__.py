"""FP8 modules across ranks: equal scales, FSDP2's all-gather, tensor and expert parallelism.

Importing this package plugs it into the modules, which do not import it.
"""

from fp8train.distributed import expert_parallel, fsdp, fsdp_internals, tensor_parallel
from fp8train.scaling.scaled_module import ScaledModule


class _TorchSharding:
    is_sharded = staticmethod(fsdp_internals.is_managed)
    shards = staticmethod(fsdp_internals.shards)
    sharded_parameters = staticmethod(fsdp_internals.sharded_parameters)
    linear = staticmethod(tensor_parallel.linear)
    local_groups = staticmethod(expert_parallel.local_groups)
    after_local_step = staticmethod(fsdp.after_local_step)
    release = staticmethod(fsdp.disable)


ScaledModule._sharding = _TorchSharding()
