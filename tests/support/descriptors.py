"""Finds a fault of ptxas 12.8 and 12.9 in a kernel's machine code for Hopper, without a GPU.

A product finds its operands in shared memory through descriptors, whose upper half is a constant. In a kernel
with tiles of several widths, ptxas may build one from a register that holds something else. The product then
reads other memory. So this follows the constants through the code, top to bottom.
"""

import collections
import functools
import operator
import random
import re
import subprocess
import tempfile

from triton import knobs

# For rows of 128, 64 and 32 bytes.
UPPER_HALVES = (0x40000040, 0x80000020, 0xC0000010)
MOVES = ("MOV", "UMOV", "R2UR")
SUMS = ("IADD3", "IADD3.X", "UIADD3", "UIADD3.X", "UIADD3.64", "VIADD")
# By their truth tables.
BITWISE = {"0x3c": operator.xor, "0xfc": operator.or_}


def _instructions(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", file.name
        text = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    for address, name, rest in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\S+) ?(.*?)\s*;", text):
        operands = rest.replace(".reuse", "").split(", ")
        yield address, name, [each for each in operands if not re.fullmatch(r"!?U?P\w", each)]


def _after(place, count):
    """Of a register, or of a place on the stack."""
    if place.startswith("["):
        return int(place.strip("[]").partition("+")[2] or "0", 16) + 4 * count
    return re.sub(r"(?<=R)\d+$", lambda number: str(int(number[0]) + count), place)


def _written(known, name, sources, word):
    """What an instruction writes to one word of its result. A random number stands for what is unknown."""

    def value(source):
        if re.fullmatch(r"-?0x[0-9a-f]+", source):
            return int(source, 16) >> 32 * word
        if source.startswith("-"):
            # As the upper word of a number whose lower one is not zero.
            return ~value(source[1:])
        return 0 if source in ("RZ", "URZ", "SRZ") else known[_after(source, word)]

    if name in (*MOVES, "CS2R") or name.startswith(("STL", "LDL")):
        return value(sources[0])
    if name.startswith("IMAD") and sources[0] == "RZ":
        return value(sources[2])
    combine = BITWISE.get(sources[3]) if name.endswith("LOP3.LUT") else operator.add if name in SUMS else None
    return functools.reduce(combine, map(value, sources[:3])) if combine else known.default_factory()


def lost_descriptors(cubin):
    """The addresses of the products that have one."""
    known, lost = collections.defaultdict(functools.partial(random.Random(0).getrandbits, 32)), []
    for address, name, operands in _instructions(cubin):
        if "GMMA" in name:
            for position, operand in enumerate(operands):
                if found := re.match(r"gdesc\[(UR\d+)\]", operand):
                    # The first operand has none where it comes from registers.
                    halves = [known[_after(found[1], word)] for word in ((1, 3) if position == 1 else (3,))]
                    lost += [address] * any(half not in UPPER_HALVES for half in halves)
        elif name.startswith("STL") or (operands and re.fullmatch(r"U?R\d+", operands[0])):
            words = 4 if ".128" in name else 2 if re.search(r"\.64|WIDE|CS2R", name) else 1
            written = [_written(known, name, operands[1:], word) & 0xFFFFFFFF for word in range(words)]
            known |= {_after(operands[0], word): constant for word, constant in enumerate(written)}
    return lost
