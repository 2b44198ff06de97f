"""Matmuls for Hopper, in Gluon. The portable kernel defines the results on quantised weights.

Both kernels serve linear layers and experts. They may start on the weight while the previous kernel
runs, so the two kernels before a matmul must not write its weight. Throughout, L is the `Layer` and
T the tile that a kernel is compiled for.
"""
