"""Finds in SASS a write to registers that a running wgmma still reads as its left operand.

Triton leaves such a wgmma running into a loop's next step. In some kernels, Mamba2's scan for one,
that step then overwrites the operand, and whole rows come out as NaN.
"""

import re
import subprocess
import tempfile
from pathlib import Path

import triton

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ +)?(.*?) *;")
_ONLY_READ = ("ST", "RED", "R2UR")


def _registers(operand, count):
    first = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return set(range(int(first[1]), int(first[1]) + count)) if first else set()


def _races_in(instructions):
    running, issuing = [], set()
    for instruction in instructions:
        op, _, rest = instruction.partition(" ")
        operands = [operand.strip() for operand in rest.split(",")]
        if "GMMA" in op:
            issuing |= _registers(operands[1], 4)
            if "gsb0" in rest:  # It ends a group.
                running, issuing = [*running, issuing], set()
        elif op.startswith("WARPGROUP.DEPBAR"):
            running = running[max(len(running) - int(operands[1], 16), 0) :]
        elif not op.startswith(_ONLY_READ):
            count = 4 if re.search(r"\.(128|4)\b", op) else 2 if re.search(r"\.64|WIDE", op) else 1
            if _registers(operands[0], count) & issuing.union(*running):
                yield instruction


def races(listing):
    """The offending instructions, in two steps of each loop."""
    code = [(int(address, 16), text) for address, text in _INSTRUCTION.findall(listing)]
    found = []
    for end, text in code:
        if (jump := re.match(r"BRA.*0x([0-9a-f]+)", text)) and (start := int(jump[1], 16)) < end:
            found += _races_in(2 * [text for address, text in code if start <= address <= end])
    return found


def races_of(kernel):
    if "wgmma.mma_async" not in kernel.asm.get("ptx", ""):
        return []
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tool = Path(triton.knobs.nvidia.cuobjdump.path)  # It runs nvdisasm, which is beside it.
        options = {"text": True, "stderr": subprocess.DEVNULL, "env": {"PATH": str(tool.parent)}}
        listing = subprocess.check_output([tool, "-sass", file.name], **options)
    assert "GMMA" in listing
    return races(listing)
