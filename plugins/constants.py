"""Numbers that kernels, launches and ops all count on."""

# The layout of packed tokens: see kernels/common/packing.py.
LAYOUT_HEADER = 8  # fields at the start of each sequence's record
GROUP_TOKENS = 128  # the most in a group of sequences

# Slots for a row's partial statistics: see kernels/common/statistics.py.
FEWEST_SLOTS = 8  # so few lie side by side in memory, and fit in registers beside an accumulator
MOST_SLOTS = 32

GATE_BLOCK = 8  # columns that are activated, and then as many that multiply them: see ops/gates.py

# The GEMMs for sm_90: see sm90/main_loop.py.
WGMMA_ROWS = 64  # of a warpgroup's product instruction
ROW_BYTES = 128  # of a matrix in shared memory, which is swizzled at that width
RING_BARRIER_BYTES = 256  # just before the ring

# Bytes between rows of DeBERTa's products, 128 values of FP16 and a gap for the banks: see sm90/disentangled.py.
TERMS_PITCH = 272
