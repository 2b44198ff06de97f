"""Products with FP8, INT4 and MXFP4 weights, which are decoded inside the loop."""
