"""How much time and memory the replays of one cell may take."""

from __future__ import annotations

from dataclasses import dataclass

SECONDS_FLAG = "--replay-seconds"
MEMORY_FLAG = "--replay-memory"
MEGABYTE = 2**20


@dataclass(frozen=True)
class Budget:
    """`seconds` is for all replays together. `memory_bytes` limits their copies; None means half of what is free."""

    seconds: float = 30.0
    memory_bytes: int | None = None

    def copy_bytes(self) -> int:
        if self.memory_bytes is not None:
            return self.memory_bytes
        import psutil

        return psutil.virtual_memory().available // 2
