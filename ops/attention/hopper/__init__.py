"""Warp-specialised attention for Hopper in Gluon, for the compute-bound cases.

The portable kernel defines its results. The kernel is persistent: one program stays on each SM and
takes work tiles, each for one KV head, until none is left. Its first warp group (four warps) is the
producer, which only loads; two consumer warp groups compute.
"""
