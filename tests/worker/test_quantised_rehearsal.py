"""As test_rehearsal.py, for a decoder whose weights are converted first."""

import json

import pytest
from transformers import AutoConfig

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
        if name.endswith("_proj"):
            layer.quant_method.process_weights_after_loading(layer)
    return model

rehearsed.TritonDecoderForCausalLM = converted
rehearsed.main(sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("fp8 in blocks", 128),
        ("compressed fp8 by channel", 128),
        ("compressed int4 with zero points", 64),
    ],
)
def test_what_is_compiled_early_is_what_the_decoder_launches(tmp_path, install_package, name, head):
    sizes = {**TINY, "hidden_size": 256, "intermediate_size": 512, "head_dim": head}
    config = AutoConfig.for_model("qwen3", **sizes, architectures=["Qwen3ForCausalLM"])
    config.quantization_config = settings_of(name)
    config.save_pretrained(tmp_path / "model")
    variables = {
        "PYTHONPATH": with_path(install_package("vllm_plugin.targets", "compiling", TARGET)),
        "VLLM_TRITON_TARGET": "compiling",
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = run_python("-c", SCRIPT, tmp_path / "model", **variables)
    report = json.loads(done.stdout.splitlines()[-1])
    assert {"quantised_few_rows_kernel", "quantised_many_rows_kernel"} <= set(report["used"])
    assert report["missed"] == []
    # Scales by channel keep a kernel for it.
    assert report["rounding without a norm"] == (name == "compressed fp8 by channel")
