"""Turns the PTX of a Gluon kernel for one warpgroup into that of a cluster of blocks with several.

Each warpgroup gets thread numbers, a barrier and shared memory of its own, as if it were a block. Gluon's own warp
specialisation copies the code for each warpgroup instead. A layer's kernels then overflow the instruction cache, and
a block's first tile waits microseconds for its code.
"""

import re

ALIGNMENT = 1024  # of each warpgroup's shared memory, and of the end of all

# kernels/hopper_ptx.py reads %warpgroup and %tail_end. The shuffle shows the assembler that all lanes agree.
_PROLOGUE = """
    .reg .b32 %own_tid, %own_smem, %warpgroup, %tail_end;
    mov.u32 %own_tid, %tid.x;
    shr.u32 %warpgroup, %own_tid, 7;
    shfl.sync.idx.b32 %warpgroup, %warpgroup, 0, 31, -1;
    and.b32 %own_tid, %own_tid, 127;
    mov.u32 %own_smem, global_smem;
    mov.u32 %tail_end, %dynamic_smem_size;
    add.u32 %tail_end, %tail_end, %own_smem;
    mad.lo.u32 %own_smem, %warpgroup, {shared_bytes}, %own_smem;
"""


def aligned(shared_bytes: int) -> int:
    return shared_bytes + -shared_bytes % ALIGNMENT


def spread(ptx: str, warpgroups: int, cluster: int, shared_bytes: int) -> str:
    """`shared_bytes` is what the compiler laid out."""
    head, body = ptx.split(".reqntid 128")
    directives, body = body.split("{", 1)
    body = body.replace("%tid.x", "%own_tid").replace("global_smem", "%own_smem")
    body = re.sub(r"\bbar\.sync\s+0;", "bar.sync %warpgroup, 128;", body)
    assert not re.search(r"\bbar(rier)?\.[\w.]+\s+0\b", body), "Triton has a new way to synchronise a block"
    directives += '.pragma "nounroll";\n'  # the assembler would unroll loops that only wait
    directives += f".reqnctapercluster {cluster}\n" * (cluster > 1)
    prologue = _PROLOGUE.format(shared_bytes=aligned(shared_bytes))
    return f"{head}.reqntid {128 * warpgroups}{directives}{{{prologue}{body}"
