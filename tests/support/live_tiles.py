"""An estimate of what a kernel keeps in an Ascend NPU's unified buffer, from its hardware-independent IR.

It is the most bytes of floating-point tiles that are alive at once, with each last axis padded to 32 bytes.
Offsets and masks are left out, since Ascend's compiler turns them into the bounds of block transfers.
"""

import math
import re

FLOAT_TILE = re.compile(r"tensor<((?:\d+x)+)b?f(\d+)\w*>")
# These stand for one number.
UNIFORM = ("arith.constant", "tt.splat")


def _bytes(value):
    found = FLOAT_TILE.fullmatch(str(value.get_type()))
    if not found:
        return 0
    *others, last = map(int, found[1][:-1].split("x"))
    return math.prod(others) * max(last * int(found[2]) // 8, 32)


def peak_bytes(module):
    spans, sizes, region_starts = {}, {}, {}
    position = 0

    def visit(op):
        """An op comes after the ops in its regions."""
        nonlocal position
        position += 1
        regions = [op.get_region(i).id() for i in range(op.get_num_regions())]
        began = min((region_starts.get(region, position) for region in regions), default=position)
        block = op.get_block()
        if block is not None and block.get_parent().id() not in region_starts:
            region_starts[block.get_parent().id()] = began
            for argument in map(block.get_argument, range(block.get_num_arguments())):
                spans[argument.id()], sizes[argument.id()] = [began, began], _bytes(argument)
        for operand in map(op.get_operand, range(op.get_num_operands())):
            # A loop's first values become its block's arguments.
            span = spans.setdefault(operand.id(), [began, began])
            span[1] = max(span[1], began - 1 if regions else position)
        if op.get_name() == "scf.for":
            for span in spans.values():
                # The next round needs it again.
                if span[0] < began <= span[1]:
                    span[1] = position
        for result in map(op.get_result, range(op.get_num_results())):
            spans[result.id()] = [position, position]
            sizes[result.id()] = 0 if op.get_name() in UNIFORM else _bytes(result)

    module.walk(visit)
    tiles = [(*spans[value], size) for value, size in sizes.items() if size]
    return max(
        (sum(size for first, last, size in tiles if first <= at <= last) for at, *_ in tiles), default=0
    )
