"""The GPUs that kernels are compiled for."""

import re
from dataclasses import dataclass

from pipeline.plugins.errors import BertfuseError


@dataclass(frozen=True)
class Chip:
    shared_kib: int  # the most shared memory that one block may use
    processors: int  # multiprocessors
    multiply_adds: int  # of 16 bits, by one multiprocessor's tensor cores in a clock cycle


# The GPUs of an architecture differ in their multiprocessors. Without one at hand, tiles are chosen for the one named.
_CHIPS = {
    80: Chip(163, 108, 1024),  # A100
    86: Chip(99, 72, 512),  # A10
    87: Chip(163, 16, 1024),  # Jetson AGX Orin
    89: Chip(99, 58, 512),  # L4
    90: Chip(227, 132, 2048),  # H100 SXM
    100: Chip(227, 148, 4096),  # B200
    103: Chip(227, 148, 4096),  # B300
    120: Chip(99, 188, 512),  # RTX PRO 6000
    121: Chip(99, 48, 512),  # GB10
}


@dataclass(frozen=True)
class Architecture:
    capability: int
    # The GPU whose kernels and tiles are used. With an older one than `capability`, a new GPU tests that one's own PTX.
    features: int
    counted_processors: int | None = None  # of the GPU at hand, if the engine is for that one

    @staticmethod
    def named(arch: str) -> "Architecture":
        found = re.fullmatch(r"sm_(\d{2,3})a?", arch)
        if found and int(found[1]) < min(_CHIPS):
            raise BertfuseError(f"{arch} is too old: the kernels need sm_80 (Ampere) or newer")
        if not found or int(found[1]) not in _CHIPS:
            known = ", ".join(f"sm_{capability}" for capability in _CHIPS)
            raise BertfuseError(f"unknown GPU architecture '{arch}': choose one of {known}")
        return Architecture(int(found[1]), int(found[1]))

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    @property
    def shared_bytes(self) -> int:
        return _CHIPS[self.features].shared_kib * 1024

    @property
    def processors(self) -> int:
        return self.counted_processors or _CHIPS[self.capability].processors

    @property
    def multiply_adds(self) -> int:
        return _CHIPS[self.features].multiply_adds

    @property
    def has_tma(self) -> bool:
        return self.features >= 90

    @property
    def has_fp8(self) -> bool:
        return self.features >= 89

    @property
    def is_hopper(self) -> bool:
        return self.features == 90

    @property
    def has_dependent_launch(self) -> bool:
        return self.features >= 90

    @property
    def multiplies_in_shared_memory(self) -> bool:
        """Whether the tensor cores read their operands from there. Otherwise they go through registers."""
        return self.features in (90, 100, 103)
