"""The parameters of one quantised matrix, or of a stack of experts' matrices, while it loads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config_or_none

from vllm_plugin.layers.quantised.layouts import (
    Stored,
    as_stored,
    check_scales,
    check_symmetric,
    convert,
    scales_by_row,
    stored_tensors,
)
from vllm_plugin.layers.quantised.schemes import Scheme, check_dtype
from vllm_plugin.ops.matmul.formats.base import CHUNK, QuantisedWeight
from vllm_plugin.ops.matmul.formats.fp8 import quantise_to_fp8

_LOADED_ROLES = ("codes", "scales", "zeros", "row_scales")


class Matrix:
    """A quantised matrix's parameters, whose names begin with `prefix`.

    vLLM's loaders shard each by its attributes. `parts` are this rank's N of each matrix that is
    fused in, and `is_sharded` says that ranks divide them.
    """

    def __init__(
        self,
        prefix: str,
        scheme: Scheme,
        k: int,
        dtype: torch.dtype,
        parts: list[int],
        is_sharded: bool,
    ) -> None:
        check_dtype(scheme, dtype)
        self._prefix, self._scheme = prefix, scheme
        self._weight: QuantisedWeight | None = None
        # A part that starts inside a block needs room for scales of its own, now or in a reload.
        self._by_row = any(part % CHUNK for part in (parts if is_sharded else parts[:-1]))
        config = get_current_vllm_config_or_none()
        self._starts_on_dummies = config is not None and config.load_config.load_format == "dummy"
        self._stored = stored_tensors(scheme, k, dtype)
        self._names = {stored.role: prefix + name for name, stored in self._stored.items()}
        self._unpaired: dict[tuple[Any, ...], dict[str, torch.Size]] = {}

    def create(
        self, layer: nn.Module, rows: tuple[int, ...], load: Callable[..., Any], whole_n: int
    ) -> None:
        """Register the parameters, with the layer's loader `load`.

        `rows` is this rank's (N,) or (experts, N).
        """
        for name, stored in self._stored.items():
            param = nn.Parameter(self._allocate(stored, rows), requires_grad=False)
            vars(param).update(self._sharding(stored))
            vars(param)["weight_loader"] = self._loader(layer, stored, load, whole_n)
            layer.register_parameter(self._prefix + name, param)
        if "source" in self._names:  # A reload counts what arrives, to tell when a layer is whole.
            quantised = [getattr(layer, self._names[role]) for role in ("codes", "scales")]
            source = getattr(layer, self._names["source"])
            source.weight_loader_numel = sum(param.numel() for param in quantised)
            for param in quantised:
                param.weight_loader_numel = 0

    @staticmethod
    def _allocate(stored: Stored, rows: tuple[int, ...]) -> torch.Tensor:
        sides = rows[-1] // stored.packing, stored.columns
        shape = (*rows[:-1], *(sides[::-1] if stored.transposed else sides))
        if stored.role.endswith("scales") and stored.dtype.is_floating_point:
            return torch.full(shape, torch.nan, dtype=stored.dtype)
        return torch.zeros(shape, dtype=stored.dtype)

    def _sharding(self, stored: Stored) -> dict[str, Any]:
        outputs = int(stored.transposed)
        is_sharded = stored.role == "codes" or self._scheme.group > 0  # along K
        is_sharded &= stored.role != "row_scales"
        attributes: dict[str, Any] = {"output_dim": outputs, "is_transposed": stored.transposed}
        # Of stacked experts that are stored transposed, vLLM transposes only "block" scales.
        grouping = "block" if self._scheme.rows == CHUNK else "group"
        attributes["quant_method"] = grouping if is_sharded else "channel"
        if is_sharded:
            attributes["input_dim"] = 1 - outputs
        if stored.packing > 1:
            attributes |= {"packed_dim": outputs, "packed_factor": stored.packing}
        return attributes

    def _loader(
        self, layer: nn.Module, stored: Stored, load: Callable[..., Any], whole_n: int
    ) -> Callable[..., Any]:
        scheme, role = self._scheme, stored.role

        def load_stored(param: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            return load(param, as_stored(stored, loaded_weight), *args, **kwargs)

        def load_paired(param: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            self._pair(role, loaded_weight.shape, args, kwargs)
            loaded_weight = as_stored(stored, loaded_weight)
            if role == "scales":
                loaded_weight = scales_by_row(scheme, loaded_weight, whole_n)
            return load(param, loaded_weight, *args, **kwargs)

        def load_global(param: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if loaded_weight.numel() != 1:
                raise ValueError(f"a matrix has one global scale, not {list(loaded_weight.shape)}")
            if scheme.layout == "nvfp4" and not (loaded_weight.is_meta or loaded_weight.any()):
                raise ValueError("a global scale divides its matrix, so it cannot be 0")
            by_row = as_stored(stored, loaded_weight).reshape(1, 1).expand(whole_n, 1)
            return load(param, by_row, *args, **kwargs)

        def load_source(param: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            """Quantise before sharding, so the scales do not depend on the number of ranks."""
            if loaded_weight.element_size() == 1:
                raise ValueError(
                    f"--quantization takes unquantised weights, not {loaded_weight.dtype}"
                )
            codes, scales = quantise_to_fp8(
                loaded_weight.to(param.device), scheme.rows, scheme.group
            )
            load(getattr(layer, self._names["codes"]), codes, *args, **kwargs)
            name = self._names["scales"]
            if "weight_name" in kwargs:  # by which the experts' loader knows scales
                kwargs["weight_name"] = name
            elif self._prefix:
                args = name, *args[1:]
            return load(getattr(layer, name), scales, *args, **kwargs)

        def skip(param: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
            if scheme.layout == "gptq":
                check_symmetric(loaded_weight, scheme.bits)
            return True

        if role in ("codes", "scales") and scheme.layout in ("fp8", "int8"):
            return load_paired
        others = {"source": load_source, "row_scales": load_global, "unused": skip}
        return others.get(role, load_stored)

    def _pair(
        self, role: str, shape: torch.Size, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Check a part's scales against its codes, once both have come.

        Scales are repeated and cut as they load, so nothing later would notice a wrong shape.
        """
        named = (kwargs[name] for name in sorted(kwargs.keys() - {"weight_name", "return_success"}))
        part = *args[bool(self._prefix) :], *named  # An expert's begin with the tensor's name.
        shapes = self._unpaired.setdefault(part, {})
        shapes[role] = shape
        if len(shapes) == 2:
            check_scales(self._scheme, **self._unpaired.pop(part))

    def take(self, layer: nn.Module, layer_name: str) -> dict[str, torch.Tensor]:
        """Remove the checkpoint's tensors from the layer."""
        names = self._names
        by_role = {
            role: getattr(layer, names[role]).data for role in _LOADED_ROLES if role in names
        }
        for role, tensor in by_role.items():
            is_checked = role.endswith("scales") and not tensor.is_meta
            if is_checked and not tensor.float().isfinite().all():
                raise ValueError(
                    f"The checkpoint's settings say that {layer_name} is quantised, but it lacks "
                    f"some of that layer's {names[role]}, or they are not finite. Correct "
                    "`quantization_config` in config.json, or quantise the model again."
                )
        for name, stored in self._stored.items():
            if stored.role != "unused":  # In a reload, those may come after the layer is whole.
                delattr(layer, self._prefix + name)
        return by_role

    def install(self, layer: nn.Module, by_role: dict[str, torch.Tensor]) -> QuantisedWeight:
        """Convert the tensors to parameters of the layer, and return the weight to multiply by.

        That is always the first weight, whose addresses CUDA graphs hold. In a reload, vLLM copies
        the new parameters into the first ones, and puts those back.
        """
        if self._weight is None and self._starts_on_dummies and self._scheme.rows == CHUNK:
            # vLLM draws a scale for each row, which would take slower kernels than a checkpoint's.
            scales = by_role["scales"]
            scales.copy_(
                scales[..., ::CHUNK, :].repeat_interleave(CHUNK, -2)[..., : scales.shape[-2], :]
            )
        weight = convert(self._scheme, by_role, self._by_row)
        for field, tensor in (weight.tensors() | {"semaphores": weight.semaphores}).items():
            name = self._prefix + ("weight" if field == "codes" else field)
            layer.register_parameter(name, nn.Parameter(tensor, False))
        if self._weight is None:
            self._weight, self._by_row = weight, weight.scale_rows == 1
        return self._weight
