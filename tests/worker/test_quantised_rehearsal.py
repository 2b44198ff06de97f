"""As test_rehearsal.py, for a decoder whose weights are converted first."""

import json

import pytest
from transformers import AutoConfig

from tests.e2e.catalogue import LATENT
from tests.e2e.quantised import settings_of
from tests.e2e.seeded import TINY
from tests.support import run_python, with_path
from tests.worker.test_rehearsal import TARGET

SCRIPT = """
import sys
from tests.worker import rehearsed

def converted(build=rehearsed.TritonDecoderForCausalLM, **arguments):
    model = build(**arguments)
    for name, layer in model.named_modules():
        if name.endswith(("_proj", "_mqa")):
            layer.quant_method.process_weights_after_loading(layer)
    return model

rehearsed.TritonDecoderForCausalLM = converted
rehearsed.main(sys.argv[1])
"""


def rehearse(tmp_path, install_package, name, model_type, architecture, **sizes):
    sizes = TINY | {"hidden_size": 256, "intermediate_size": 512} | sizes
    config = AutoConfig.for_model(model_type, **sizes, architectures=[architecture])
    config.quantization_config = settings_of(name)
    config.save_pretrained(tmp_path / "model")
    variables = {
        "PYTHONPATH": with_path(install_package("vllm_plugin.targets", "compiling", TARGET)),
        "VLLM_TRITON_TARGET": "compiling",
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = run_python("-c", SCRIPT, tmp_path / "model", **variables)
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "head"),
    [
        *(("fp8 in blocks", head) for head in (64, 128, 256)),
        ("compressed fp8 by channel", 128),
        ("compressed int4 with zero points", 64),
    ],
)
def test_what_is_compiled_early_is_what_the_decoder_launches(tmp_path, install_package, name, head):
    report = rehearse(tmp_path, install_package, name, "qwen3", "Qwen3ForCausalLM", head_dim=head)
    assert {"quantised_small_m_kernel", "quantised_persistent_kernel"} <= set(report["used"])
    assert report["missed"] == []
    # Scales by channel keep a kernel for it.
    assert report["rounding without a norm"] == (name == "compressed fp8 by channel")


@pytest.mark.slow
def test_each_way_of_rounding_latent_attention_is_compiled_early(tmp_path, install_package):
    """Warm-up steps take only one of them."""
    sizes = {**LATENT, "v_head_dim": 128, "q_lora_rank": None, "first_k_dense_replace": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = "deepseek_v3", "DeepseekV3ForCausalLM"
    report = rehearse(tmp_path, install_package, "fp8 in blocks", *model, **sizes)
    assert "_latent_values_kernel" in report["used"]
    assert report["missed"] == []
