"""Argument checks for the public ops. Each failure is a ValueError that names the argument."""

import torch

from vllm_plugin.ops.shapes import BLOCK_SIZE_MULTIPLE, FLOAT_DTYPES, FP8, MIN_NORMAL

INDEX_DTYPES = (torch.int32, torch.int64)


def check_tensor(
    name: str,
    tensor: torch.Tensor,
    shape: tuple[int | None, ...] | None,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
) -> None:
    """Check a tensor's shape, dtype and device, and that its last dimension is contiguous.

    None in `shape` matches any size. `shape=None` matches any shape but a scalar's.
    """
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(tensor).__name__}")
    actual = tensor.shape
    if not actual or (shape is not None and not _matches(actual, shape)):
        wanted = ", ".join("any" if size is None else str(size) for size in shape or (None,))
        raise ValueError(f"{name} must have shape [{wanted}], not {list(actual)}")
    if tensor.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise ValueError(f"{name} must have dtype {wanted}, not {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, not {tensor.device}")
    if tensor.stride(-1) != 1 and actual[-1] > 1 and tensor.numel():
        raise ValueError(f"{name} must have a last stride of 1, not {tensor.stride(-1)}")


def _matches(actual: torch.Size, shape: tuple[int | None, ...]) -> bool:
    if len(actual) != len(shape):
        return False
    return all(want is None or want == size for want, size in zip(shape, actual, strict=True))


def checked_eps(eps: float) -> float:
    """Validate a norm's eps, and raise it above 0 so that a row of zeros stays zeros."""
    if not eps >= 0:
        raise ValueError(f"eps must be 0 or more, not {eps}")
    return max(float(eps), MIN_NORMAL)


def check_logits(logits: torch.Tensor) -> None:
    check_tensor("logits", logits, (None, None), FLOAT_DTYPES, logits.device)
    if not logits.shape[1]:
        raise ValueError("logits must have at least one column")


def check_caches(
    k_cache: torch.Tensor, v_cache: torch.Tensor, like: torch.Tensor, kv_heads: int | None = None
) -> None:
    """Check the shapes, dtypes and block size of a paged KV cache.

    `like` is a [tokens, heads, d] tensor with the caches' device and key size, and with their dtype
    unless they are FP8.
    """
    dtypes = (like.dtype, FP8)
    check_tensor("k_cache", k_cache, (None, None, kv_heads, like.shape[2]), dtypes, like.device)
    check_tensor("v_cache", v_cache, (*k_cache.shape[:3], None), (k_cache.dtype,), like.device)
    if k_cache.shape[1] % BLOCK_SIZE_MULTIPLE or not k_cache.shape[1]:
        raise ValueError(
            f"k_cache has blocks of {k_cache.shape[1]} tokens; "
            f"they must be a multiple of {BLOCK_SIZE_MULTIPLE}"
        )
