"""vLLM's CPU platform, with the kernels of `ops`."""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from torch_kernels import ops


class Platform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        # On x86 vLLM insists on Triton for CPUs. On the others it calls only `torch.ops._C`.
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls):
        for name, function in vars(ops).items():
            if callable(function) and not name.startswith("_"):
                setattr(torch.ops._C, name, function)

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Has every layer use its own code in plain torch, eagerly, and keeps the cache small."""
        vllm_config.model_config.enforce_eager = True
        vllm_config.cache_config.kv_cache_memory_bytes = 128 << 20
        vllm_config.cache_config.gpu_memory_utilization = 0.01
        super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.mode = 0
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
