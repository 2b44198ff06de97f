"""Matmuls: x of [M, K] times the transpose of a weight of [N, K], plain or quantised.

Under a gated activation the weight has 2N rows: N of the gate, then N of the up projection.
"""
