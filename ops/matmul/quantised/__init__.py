"""The portable matmul for quantised weights, which dequantises them inside its main loop."""
