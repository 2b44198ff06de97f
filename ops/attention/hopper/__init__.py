"""Attention for Hopper in Gluon, where arithmetic is the limit. The portable kernel defines it.

One program stays on each multiprocessor and takes units, each an item of the plan for one KV head,
until none is left. Its first four warps only load; two more groups of four compute.
"""
