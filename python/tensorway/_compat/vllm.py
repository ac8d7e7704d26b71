"""What Tensorway relies on in vLLM beyond the base class of its weight transfer engines.

vLLM reloads a model in one of two ways. A *direct* reload writes the live parameters, and can be
planned. A *layerwise* one moves the parameters to the meta device, and builds each layer anew once
all of its weights have come. vLLM 0.24 has only the latter, which its worker begins and ends.
"""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import vllm
from vllm.distributed import parallel_state
from vllm.distributed.weight_transfer import base
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import layerwise

from tensorway._compat import require_names

_RELOAD = "vllm.model_executor.model_loader.reload"
_HAS_PLANS = hasattr(reload, "plan_loads")

WORKER_RELOADS = not hasattr(base.WeightTransferEngine, "start_weight_update")
"""Whether the worker, and not the engine, begins and ends a reload."""

require_names(
    "tensorway.vllm",
    f"vLLM {vllm.__version__}",
    "vLLM 0.24 and 0.36",
    [
        f"{_RELOAD}:initialize_layerwise_reload",
        f"{_RELOAD}:finalize_layerwise_reload",
        f"{_RELOAD}.layerwise:get_layerwise_info",
        f"{_RELOAD}.layerwise:_layerwise_process/loaded_weights",
        f"{_RELOAD}.layerwise:initialize_online_processing/load_numel",
        *[
            f"{_RELOAD}:start_reload",
            f"{_RELOAD}:finish_reload",
            f"{_RELOAD}:check_plannable",
            f"{_RELOAD}:LoadPlan.get_dest",
            f"{_RELOAD}.direct:loadable_tensors",
            f"{_RELOAD}.direct:mark_loaded",
            f"{_RELOAD}.direct:reloads_directly",
            f"{_RELOAD}.direct:_owned",
        ]
        * _HAS_PLANS,
    ],
)

Box = tuple[tuple[int, int], ...]
Writes = list[tuple[Box, torch.Tensor, str]]
"""Boxes of a checkpoint's tensor, each with the view that it fills and that parameter's name."""


def _is_direct(model: torch.nn.Module) -> bool:
    return _HAS_PLANS and bool(reload.direct.reloads_directly(model))


def _layouts(tensors: list[torch.Tensor]) -> list[tuple[object, ...]]:
    return [(each.data_ptr(), each.shape, each.stride(), each.dtype) for each in tensors]


def start_reload(model: torch.nn.Module) -> bool:
    """Readies the model for a checkpoint's tensors. Returns whether it could still run as it is."""
    if _is_direct(model):
        tensors = [tensor for _, tensor in reload.direct.loadable_tensors(model)]
        before = _layouts(tensors)
        reload.start_reload(model)
        zeroed = any(getattr(each, "fill_on_reload", False) for each in tensors)
        return not zeroed and _layouts(tensors) == before
    if not WORKER_RELOADS:
        (reload.start_reload if _HAS_PLANS else reload.initialize_layerwise_reload)(model)
    # vLLM keeps what a failed update gave to a layer. It would count that with the new weights, and
    # build the layer before all of them had come.
    for layer in model.modules():
        info = layerwise.get_layerwise_info(layer)
        info.loaded_weights.clear()
        info.load_numel = 0
    return False


def finish_reload(model: torch.nn.Module, model_config: Any, device: torch.device) -> None:
    """Puts what has been loaded in the form that the kernels take."""
    if _HAS_PLANS:
        reload.finish_reload(model, model_config, device)
    elif not WORKER_RELOADS:
        reload.finalize_layerwise_reload(model, model_config)


def why_unplannable(model: torch.nn.Module) -> str | None:
    if not _HAS_PLANS:
        return f"vLLM {vllm.__version__} has no load plans"
    try:
        reload.check_plannable(model)
    except RuntimeError as error:
        return str(error)
    return None


def trace_loads(
    model: torch.nn.Module, tensors: Mapping[str, tuple[torch.dtype, tuple[int, ...]]]
) -> dict[str, Writes | None]:
    """Where each tensor lands on this worker, or ``None`` if only `load_weights` can load it.

    Raises:
        RuntimeError: The model's loaders cannot be traced.
    """
    plan = reload.plan_loads(model, [base.ParamMeta(name, *form) for name, form in tensors.items()])

    def writes(name: str) -> Writes | None:
        if (views := plan.get_dest(name)) is None:
            return None
        names = (f"{w.module}.{w.tensor}".lstrip(".") for w in plan.entries[name].writes)
        return [(box, view, target) for (box, view), target in zip(views, names, strict=True)]

    return {name: writes(name) for name in tensors}


def mark_loaded(model: torch.nn.Module, parameters: Iterable[str]) -> None:
    """Tells vLLM's own check of an update about parameters that `load_weights` has not seen."""
    for name in parameters:
        reload.direct.mark_loaded(model, name)


def is_zeroed(model: torch.nn.Module, name: str) -> bool:
    """Whether the start of a reload erases this parameter, as it does those with padding."""
    return _is_direct(model) and hasattr(operator.attrgetter(name)(model), "fill_on_reload")


def mark_kept(model: torch.nn.Module, parameters: Iterable[str]) -> None:
    """Lets an update leave these out, if their layers would not convert them a second time."""
    for name in parameters if _is_direct(model) else ():
        method = getattr(model.get_submodule(name.rpartition(".")[0]), "quant_method", None)
        if method is None or type(method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod):
            reload.direct.mark_loaded(model, name)


def checkpoint_parameters(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor, int]]:
    """Each parameter that a checkpoint must fill, and how many of its bytes, during a reload."""
    direct = _is_direct(model)
    for prefix, module in model.named_modules(remove_duplicate=False):
        method = getattr(module, "quant_method", None)
        if isinstance(method, BaseKVCacheMethod):
            continue  # The scales of the KV cache have defaults.
        quantizes = getattr(method, "uses_meta_device", False)
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            is_computed = key == "input_scale_ub" or (quantizes and "scale" in key)
            # What a model does not own is derived from its weights, or is another model's.
            if is_computed or (direct and not reload.direct._owned(model, parameter)):
                continue
            # A padded parameter says how many of its elements a checkpoint has, or only that it
            # is padded.
            count = 1 if getattr(parameter, "fill_on_reload", False) else parameter.numel()
            count = min(getattr(parameter, "weight_loader_numel", count), parameter.numel())
            if count:
                yield f"{prefix}.{key}".lstrip("."), parameter, count * parameter.itemsize


def worker_groups() -> list[Any]:
    """Process groups on the CPU which, one after another, join all workers of one replica."""
    groups = parallel_state.get_tp_group, parallel_state.get_pcp_group, parallel_state.get_pp_group
    return [group().cpu_group for group in groups if group().world_size > 1]


def worker_rank() -> int:
    return int(parallel_state.get_world_group().rank)
