"""What a checkpoint's files say of a layer, where its settings are silent or use other names."""

import functools
import itertools
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.models.utils import WeightsMapper
from vllm.transformers_utils.config import get_safetensors_params_metadata

_PLAIN_DTYPES = ("F16", "BF16", "F32")  # safetensors' names


def _split_tensors(model: str, revision: str | None) -> tuple[set[str], set[str]]:
    """Name the checkpoint's floating-point tensors and its others, from its files' headers."""
    headers = get_safetensors_params_metadata(model, revision=revision)
    plain = {name for name, entry in headers.items() if entry.get("dtype") in _PLAIN_DTYPES}
    return plain, headers.keys() - plain


@functools.lru_cache(maxsize=1)
def _matrices(model: str, revision: str | None) -> dict[str, str]:
    """Map the name of each plain tensor, `qweight` and `weight_scale` to itself."""
    plain, others = _split_tensors(model, revision)
    quantised = {name for name in others if name.endswith((".qweight", ".weight_scale"))}
    return {name: name for name in plain | quantised}


def plain_modules(model: str, revision: str | None) -> list[str]:
    """List the checkpoint's modules that have nothing quantised anywhere below them."""
    plain, others = _split_tensors(model, revision)
    above = {m for name in others for m in itertools.accumulate(name.split("."), "{}.{}".format)}
    return sorted({name.rsplit(".", 1)[0] for name in plain} - above)


class StoredTensors:
    """The checkpoint's tensors, by its own names and by the model's. Files are read when asked."""

    def __init__(self) -> None:
        self.renamings: list[WeightsMapper] = []  # those still to apply
        self._names: dict[str, str] = {}

    def _find(self, name: str) -> str | None:
        if (model := get_current_vllm_config().model_config) is None:
            return None
        self._names = self._names or _matrices(model.model, model.revision)
        while self.renamings:
            self._names = self._names | self.renamings.pop(0).apply_dict(self._names)
        return self._names.get(name)

    def has_plain(self, *names: str) -> bool:
        return any(map(self._find, names))

    def has_scales(self, prefix: str) -> bool:
        return self._find(f"{prefix}.weight_scale") is not None

    def name_of_packed(self, prefix: str) -> str:
        """Return the checkpoint's name for a layer that has a `qweight`."""
        return (self._find(f"{prefix}.qweight") or prefix).removesuffix(".qweight")


def stays_plain(layer: Any, prefix: str, tensors: StoredTensors, *, is_online: bool) -> bool:
    """Tell by the files, for a router or experts.

    Transformers holds neither in a linear layer, so quantisers may pass over them without a word.
    """
    if isinstance(layer, GateLinear):
        return is_online or tensors.has_plain(f"{prefix}.weight")
    if is_online or not isinstance(layer, RoutedExperts):
        return False
    down, granites = layer.ckpt_down_proj_name, prefix.removesuffix("experts") + "input_linear"
    return tensors.has_plain(f"{prefix}.0.{down}.weight", f"{prefix}.{down}", f"{granites}.weight")
