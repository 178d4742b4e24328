"""The GPUs that kernels are compiled for."""

import re
from dataclasses import dataclass

from pipeline.plugins.errors import BertfuseError

# The most shared memory that one block may use, in KiB.
_SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}


@dataclass(frozen=True)
class Architecture:
    capability: int
    # The GPU whose kernels and tiles are used. An older one than `capability` lets a new GPU test them.
    features: int

    @staticmethod
    def named(arch: str) -> "Architecture":
        found = re.fullmatch(r"sm_(\d{2,3})a?", arch)
        if found and int(found[1]) < min(_SHARED_KIB):
            raise BertfuseError(f"{arch} is too old: the kernels need sm_80 (Ampere) or newer")
        if not found or int(found[1]) not in _SHARED_KIB:
            known = ", ".join(f"sm_{capability}" for capability in _SHARED_KIB)
            raise BertfuseError(f"unknown GPU architecture '{arch}': choose one of {known}")
        return Architecture(int(found[1]), int(found[1]))

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    @property
    def shared_bytes(self) -> int:
        return _SHARED_KIB[self.features] * 1024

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
