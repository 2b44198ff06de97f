"""Serves any text architecture, tiny and seeded, and tells which tiers it gets."""

import json
import re

from tests.e2e import forked  # isort: skip

import safetensors.torch
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm.model_executor.models import registry

from tests.e2e.seeded import TINY, assert_equal_in_fp32, build_model, random_prompts
from tests.e2e.tiny_configs import WINDOW, tiny_config
from vllm_plugin.errors import UnsupportedError
from vllm_plugin.log import logger

_CLASSES = {name.lower(): name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()}
_IN_VLLM = set(registry.ModelRegistry.get_supported_archs()) - set(registry._MULTIMODAL_MODELS)
_VLLMS_SPELLING = {name.lower(): name for name in sorted(_IN_VLLM)}  # "PhiMoE" for "Phimoe"
ARCHITECTURES = sorted(
    name if name in _IN_VLLM else _VLLMS_SPELLING[key]
    for key, name in _CLASSES.items()
    if key in _VLLMS_SPELLING
)
_WIDER_WINDOW = (
    "vLLM's sliding window is one token wider, which its source calls the training convention",
    {"sliding_window": WINDOW + 1},
)
# Neither right nor refused: the reason, and the change of config with which Transformers agrees.
EXCEPTIONS = {"Cohere2ForCausalLM": _WIDER_WINDOW, "Cohere2MoeForCausalLM": _WIDER_WINDOW}

(PROMPT,) = random_prompts([WINDOW + 7], TINY["vocab_size"])  # two prefill chunks
_log = []  # the child's


def _save_dory_as_published(model):
    """Dory is published with attention and MLP as two layers. Transformers saves them as one."""

    def published(found):
        block = {"lambda_1": "attn_alpha", "lambda_2": "mlp_alpha"}.get(found[2], "mixer")
        return f"layers.{2 * int(found[1]) + (found[2] in ('mlp', 'lambda_2'))}.{block}"

    weights = {
        re.sub(r"layers\.(\d+)\.(\w+)", published, name): weight
        for name, weight in safetensors.torch.load_file(model / "model.safetensors").items()
    }
    embeddings = weights["backbone.embeddings.weight"]
    embeddings /= embeddings.norm(dim=1, keepdim=True)  # as nGPT trains them, and vLLM assumes
    safetensors.torch.save_file(weights, model / "model.safetensors")


def build(architecture, folder, **changes):
    model_type = getattr(transformers, _CLASSES[architecture.lower()]).config_class.model_type
    model = build_model(folder, model_type, **tiny_config(model_type) | changes)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"architectures": [architecture]}))
    if model_type == "dory":
        _save_dory_as_published(model)
    return model


def prepare_child():
    logger.info_once = lambda message, *arguments: _log.append(message % arguments)
    # vLLM would start a new Python for each model class that it has not inspected before.
    registry._run_in_subprocess = lambda inspect: inspect()


def _logged_reason(start):
    (line,) = {line for line in _log if line.startswith(start)}
    reason = re.sub(r" by [\d.]+%", "", line.partition("because of ")[2])
    return re.sub(r"^(\w+Error)\(.*\)", r"a \1", reason)  # without torch's wording


def _tiers(llm):
    """Each tier is True, or the reason why the model does not get it."""
    return {
        "fused": forked.is_fused(llm) or _logged_reason("The layers run on"),
        "fast_step": forked.runner(llm).fast_step is not None or _logged_reason("Steps take"),
    }


def assert_equal_as_prefix_lm(model, completions):
    """Transformers attends in both directions only over tokens that are marked as the prompt."""
    ((tokens, served),) = completions
    tokens = torch.tensor([tokens])
    in_prompt = (torch.arange(tokens.shape[1]) < len(PROMPT)).long()[None]
    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    with torch.inference_mode():
        everything = reference(tokens, token_type_ids=in_prompt).logits[0, :-1].log_softmax(-1)
    expected = everything.gather(1, tokens[0, 1:, None])[:, 0]
    torch.testing.assert_close(served, expected, rtol=0, atol=2e-4)


def serve(architecture, model):
    """Returns the model's tiers, or why it is refused. A crash or an unlisted difference raises."""
    try:
        with forked.engine(model, before=prepare_child) as call:
            completions, tiers = call(forked.complete, [PROMPT]), call(_tiers)
    except UnsupportedError as error:
        # A checkpoint that does not match its model is no refusal.
        if not (cause := re.search(r"does not support:?[\s-]+(.+?)\. ", str(error))):
            raise
        return {"refused": re.sub(f", which {architecture} (has|uses)", "", cause[1])}
    compare = assert_equal_as_prefix_lm if "HrmText" in architecture else assert_equal_in_fp32
    try:
        compare(model, completions)
    except AssertionError:
        if architecture not in EXCEPTIONS:
            raise
        reason, change = EXCEPTIONS[architecture]
        assert_equal_in_fp32(model, completions, change)
        return tiers | {"differs": reason}
    return tiers
