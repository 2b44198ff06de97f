"""The first rank's model on meta tensors, in a process that serves nothing."""

import tempfile
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import (
    get_dp_group,
    get_ep_group,
    get_tp_group,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

from vllm_plugin.compat.model_corrections import correct_model
from vllm_plugin.compat.patches import (
    KIMI_LINEAR_PATCHES,
    LORA_PATCHES,
    WORKER_PATCHES,
    apply_patches,
)
from vllm_plugin.compat.rotary import recompute_short_tables
from vllm_plugin.ops.precompile import record_launches
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.refusals.recurrent import KIMI_LINEAR
from vllm_plugin.refusals.sharding import refuse_wrong_sharding
from vllm_plugin.worker.adoption import adopt, register_recurrent_layers
from vllm_plugin.worker.positions import cover_positions
from vllm_plugin.worker.scratch import attention_layers

META = torch.device("meta")
_MOST_CONSTANTS = 1024


class _ConstantsOnCpu(TorchFunctionMode):
    """Keep the values of small constants, which some layers read as they are built, as ALiBi's."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.arange) and kwargs.get("device") is None:
            made = func(*args, **kwargs | {"device": "cpu"})
            return made if made.numel() <= _MOST_CONSTANTS else made.to(META)
        if any(torch.is_tensor(each) and each.is_meta for each in _pytree.tree_leaves(args)):
            args = _pytree.tree_map_only(torch.Tensor, lambda each: each.to(META), args)
        return func(*args, **kwargs)


def _pose_as_first_rank(parallel: ParallelConfig) -> None:
    """Make groups of one rank, and let those that shard a layer claim their real sizes."""
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(VllmConfig()):
        init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, "gloo")
        initialize_model_parallel(backend="gloo")
    group, ranks = get_tp_group(), parallel.tensor_parallel_size
    group.world_size = ranks
    group.all_reduce = lambda tensor: tensor
    group.all_gather = lambda tensor, dim=-1: torch.cat([tensor] * ranks, dim)
    get_dp_group().world_size = parallel.data_parallel_size
    get_ep_group().world_size = ranks * parallel.data_parallel_size


def build_on_meta(config: VllmConfig, runtime: Runtime) -> Any:
    """Build all of the model's layers as vLLM would, without memory and without a checkpoint."""
    _pose_as_first_rank(config.parallel_config)
    config.device_config.device = META
    apply_patches(WORKER_PATCHES)
    if config.model_config.architecture == KIMI_LINEAR:
        apply_patches(KIMI_LINEAR_PATCHES)
    if config.lora_config is not None:
        apply_patches(LORA_PATCHES)
    register_recurrent_layers(config.model_config)
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        with META, _ConstantsOnCpu():
            model = initialize_model(config)
        refuse_wrong_sharding(model, config.model_config)
        model.to(META)  # Some layers name their own device.
        with META, record_launches(runtime):  # It tries an encoder's attention.
            correct_model(model, config.model_config)
        for layer in attention_layers(model):
            layer.quant_method = None  # It would read the values of the KV cache's scales.
        with record_launches(runtime):  # vLLM dequantises one of MLA's weights by a matmul.
            process_weights_after_loading(model, config.model_config, META)
        if config.lora_config is not None:
            model = LoRAModelRunnerMixin().load_lora_model(model, config, META)
        adopt(model)
    return model.eval()


def cover_positions_on_meta(model: nn.Module, positions: int) -> None:
    """Check that every position has a row. Lengthening a rotary table needs its values."""
    recompute_short_tables(model, positions)
    cover_positions(model, positions, is_drafter=False)
    model.to(META)
