"""Finds a race that Triton 3.6 builds into pipelined loops for Hopper, without a GPU.

A matmul reads its operands from shared memory, and may still run while the next tiles are fetched. So a tile
needs one buffer more than are fetched ahead. Triton leaves that one out if the tile is also read into
registers, and the fetch then overwrites what the matmul is reading.
"""

import re

BUFFERS = re.compile(r"(%\w+) = ttg\.local_alloc : \(\) -> !ttg\.memdesc<(\d+)x")
VIEW = re.compile(r"(%\w+) = ttg\.memdesc_\w+ (%\w+)")
FETCH = re.compile(r"ttg\.async_copy_global_to_local %[\w#]+, (%\w+)")
MATMUL = re.compile(r"ttng\.warp_group_dot (%[\w#]+), (%[\w#]+)")
WAIT = re.compile(r"ttng\.warp_group_dot_wait .*pendings = (\d+)")


def overwritten_operands(ttgir):
    """The names of the buffers into which a fetch may write while a matmul reads the same slot."""
    slots, fetched, buffer_of, running, found = {}, {}, {}, [], []
    for line in ttgir.splitlines():
        if match := BUFFERS.search(line):
            name = match[1]
            slots[name], fetched[name], buffer_of[name] = int(match[2]), 0, name
        elif match := VIEW.search(line):
            buffer_of[match[1]] = buffer_of.get(match[2])
        elif match := MATMUL.search(line):
            running.append(set(map(buffer_of.get, match.groups())))
        elif match := WAIT.search(line):
            del running[: max(len(running) - int(match[1]), 0)]
        elif (match := FETCH.search(line)) and (name := buffer_of.get(match[1])):
            # The fetches before the loop come first.
            if fetched[name] >= slots[name] and any(name in operands for operands in running):
                found.append(name)
            fetched[name] += 1
    return found
