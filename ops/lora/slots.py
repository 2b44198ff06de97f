"""How a kernel walks through the adapters of a tile of tokens, which are never sorted."""

import triton
import triton.language as tl

NO_SLOT = tl.constexpr(1 << 30)


@triton.jit
def load_slots(slots_ptr, token, exists, num_slots):
    """Load the tokens' slots, with NO_SLOT where a token has no adapter."""
    slot = tl.load(slots_ptr + token, exists, other=-1)
    return tl.where((slot >= 0) & (slot < num_slots), slot, NO_SLOT).to(tl.int32)


@triton.jit
def next_slot(slots, previous):
    """Find the lowest of `slots` above `previous`, or NO_SLOT."""
    return tl.min(tl.where(slots > previous, slots, NO_SLOT))


@triton.jit
def matrix_index(slot, expert, experts):
    """Index a stack of [slots, experts] matrices. With one expert, all share it."""
    return slot.to(tl.int64) * experts + expert % experts
