"""Turns the PTX of a Gluon kernel for one warpgroup into that of a cluster of blocks with several.

Each warpgroup gets thread numbers, a barrier and shared memory of its own, as if it were a block. Gluon's own warp
specialisation copies the code for each warpgroup instead. A layer's kernels then overflow the instruction cache, and
a block's first tile waits microseconds for its code.
"""

import re

from pipeline.plugins.codegen.parameters import require_of_triton

ALIGNMENT = 1024  # of each warpgroup's shared memory, and of the end of all

# kernels/sm90/ptx.py reads %warpgroup and %tail_end. The shuffle shows the assembler that all lanes agree.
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
# All that may synchronise threads afterwards: a warpgroup's own barrier, and those that kernels/sm90/ptx.py writes.
_KNOWN_BARRIER = re.compile(r"bar\.sync %warpgroup, 128|bar\.sync 15|bar\.warp\.sync\s.*|barrier\.cluster\..*")
# Other ways for a thread to learn its place in the block, or the size of the block or of its shared memory.
_BLOCK_REGISTER = re.compile(r"%(tid|ntid|warpid|nwarpid|dynamic_smem_size|total_smem_size)\b")


def aligned(shared_bytes: int) -> int:
    return shared_bytes + -shared_bytes % ALIGNMENT


def _replaced(pattern: str, replacement: str, body: str, expected: str) -> str:
    body, count = re.subn(pattern, replacement, body)
    require_of_triton(count, expected)
    return body


def spread(ptx: str, warpgroups: int, cluster: int, shared_bytes: int) -> str:
    """`shared_bytes` is what the compiler laid out. PTX that the edits do not fully cover is refused."""
    halves = re.split(r"\.reqntid 128(?=\s*\n)", ptx)
    require_of_triton(len(halves) == 2, "declare one block of 128 threads")
    head, (directives, body) = halves[0], halves[1].split("{", 1)
    require_of_triton(not re.search(r"\.func\b[^;]*?\{", ptx), "inline every function")
    variables = re.findall(r"(?<![\w.])\.shared\s[^;]*?(\w+)(?:\[\d*\])?;", ptx)
    require_of_triton(variables == ["global_smem"], "keep all shared memory in global_smem")

    body = _replaced(r"%tid\.x\b", "%own_tid", body, "number threads by %tid.x")
    require_of_triton(not _BLOCK_REGISTER.search(body), "number threads by %tid.x alone")
    body = _replaced(r"\bglobal_smem\b", "%own_smem", body, "address shared memory through global_smem")
    body = _replaced(r"\bbar\.sync\s+0;", "bar.sync %warpgroup, 128;", body, "synchronise a block by bar.sync 0")
    barriers = re.findall(r"(?<![\w.])(?:bar|barrier)\.[^;]*", body)
    require_of_triton(all(map(_KNOWN_BARRIER.fullmatch, barriers)), "synchronise a block by bar.sync 0 alone")

    directives += '.pragma "nounroll";\n'  # the assembler would unroll loops that only wait
    directives += f".reqnctapercluster {cluster}\n" * (cluster > 1)
    prologue = _PROLOGUE.format(shared_bytes=aligned(shared_bytes))
    return f"{head}.reqntid {128 * warpgroups}{directives}{{{prologue}{body}"
