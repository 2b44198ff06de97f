"""The first rank's model on meta tensors, in a process that serves nothing."""

import tempfile
from typing import Any

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import get_tp_group, init_distributed_environment, initialize_model_parallel
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_plugin.ops.precompile import record_launches
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.worker.adoption import adopt, register_recurrent_layers
from vllm_plugin.worker.scratch import attention_layers

META = torch.device("meta")


def _pose_as_first_of(ranks: int) -> None:
    """Make groups of one rank, and let the tensor-parallel one claim to have `ranks`."""
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(VllmConfig()):
        init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, "gloo")
        initialize_model_parallel(backend="gloo")
    group = get_tp_group()
    group.world_size = ranks
    group.all_reduce = lambda tensor: tensor
    group.all_gather = lambda tensor, dim=-1: torch.cat([tensor] * ranks, dim)


def build_on_meta(config: VllmConfig, runtime: Runtime) -> Any:
    """Build all of the model's layers as vLLM would, without memory and without a checkpoint."""
    parallel = config.parallel_config
    _pose_as_first_of(parallel.tensor_parallel_size)
    parallel.data_parallel_size, parallel.enable_expert_parallel = 1, False
    config.device_config.device = META
    register_recurrent_layers(config.model_config)
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        with META:
            model = initialize_model(config).to(META)  # Some layers name their own device.
        for layer in attention_layers(model):
            layer.quant_method = None  # It would read the values of the KV cache's scales.
        with record_launches(runtime):  # vLLM dequantises one of MLA's weights by a matmul.
            process_weights_after_loading(model, config.model_config, META)
        adopt(model)
    return model.eval()
