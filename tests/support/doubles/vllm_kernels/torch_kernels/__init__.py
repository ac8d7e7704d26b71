"""A stand-in for vLLM's compiled CPU kernels, which its makers' wheel does not hold.

`tools/with-vllm` puts this folder's parent on the path, where vLLM finds the entry point. The
scheduler, workers, models, loaders and server are then vLLM's own.
"""


def choose_platform():
    return "torch_kernels.platform.Platform"
