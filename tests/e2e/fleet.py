"""What the tests of sleep mode, weight transfer, offloading and connectors share."""

import pytest
from safetensors.torch import load_file

from tests.e2e import replayed
from tests.e2e.forked import runner
from tests.support import ON_GPU
from vllm_plugin.compat.releases import is_older_than

needs_vllm_0_36 = pytest.mark.skipif(is_older_than("0.36.0"), reason="refused before vLLM 0.36")
FROM_THIS_PROCESS = {"weight_transfer_config": {"backend": "inproc"}}


def capture_graphs(llm):
    """On the interpreter too, fast steps from now on replay launches on the present addresses."""
    if not ON_GPU:
        replayed.capture(runner(llm), [4])


def send_weights(llm, checkpoint, without="?", chunks=3):
    """As a trainer does, in chunks that each hold a part of most layers."""
    tensors = load_file(checkpoint / "model.safetensors").items()
    tensors = [(name, tensor.to(runner(llm).device)) for name, tensor in tensors]
    tensors = [(name, tensor) for name, tensor in tensors if without not in name]
    llm.start_weight_update()
    for chunk in range(chunks):
        llm.update_weights({"update_info": {"weights": tensors[chunk::chunks]}})
    llm.finish_weight_update()
