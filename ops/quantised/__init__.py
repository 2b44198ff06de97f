"""The constructors of quantised weights. Their kernels are in `matmul/` and `moe/`."""
