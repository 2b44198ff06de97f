"""Gumbel noise that depends on nothing but the seed, the position and the token.

The bits are MurmurHash3 (x86, 32-bit) of those three. vLLM's own sampler hashes the same key, so a
seed gives the tokens that it gives there.
"""

import triton
import triton.language as tl


@triton.jit
def _murmur_mix(state, word):
    """Mix one 32-bit word into a MurmurHash3 state."""
    word = word.to(tl.uint32) * 0xCC9E2D51
    state ^= ((word << 15) | (word >> 17)) * 0x1B873593
    return ((state << 13) | (state >> 19)) * 5 + 0xE6546B64


@triton.jit
def noise_key(seed, position):
    """Hash the seed and the position, to the state from which `gumbel_noise` continues."""
    seed = seed.to(tl.int64)
    return _murmur_mix(
        _murmur_mix(_murmur_mix(tl.full([], 0, tl.uint32), seed), seed >> 32), position
    )


@triton.jit
def gumbel_noise(key, token):
    """Return standard Gumbel noise for each token id, given a `noise_key`."""
    bits = _murmur_mix(key, token) ^ 16  # the key's length in bytes
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    u = ((bits ^ (bits >> 16)).to(tl.float32) + 0.5) * 2.3283064365386963e-10  # 2**-32
    # The noise is -log(-log(1 - u)). Small u wins, and there 1 - u would lose its digits.
    series = u * (1.0 + u * (0.5 + u * (0.33333334 + u * 0.25)))
    return -tl.log(tl.where(u < 0.03125, series, -tl.log(tl.maximum(1.0 - u, 5.9604645e-08))))
