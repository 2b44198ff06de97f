"""A LoRA adapter on every linear layer, in PEFT's format."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.checkpoint_shapes import Config, module_shapes

RANK = 16
# The size of a layer's LoRA delta: large enough that an engine which ignores the adapter disagrees.
_DELTA_SCALE = 0.3


def write_adapter(config: Config, folder: Path) -> None:
    random, tensors = np.random.default_rng(0), {}
    shapes = {name: shape for name, shape in module_shapes(config).items() if "_proj" in name}
    for module, (out_features, in_features) in shapes.items():
        for part, shape, scale in (
            ("A", (RANK, in_features), 1),
            ("B", (out_features, RANK), _DELTA_SCALE),
        ):
            values = random.standard_normal(shape, np.float32) * scale * shape[1] ** -0.5
            tensors[f"base_model.model.{module}.lora_{part}.weight"] = values.astype(np.float16)
    targets = sorted({module.rpartition(".")[2] for module in shapes})
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(settings))
