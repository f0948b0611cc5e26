"""Head layouts of the benchmark's rows."""

from __future__ import annotations

from dataclasses import dataclass

PAGE_SIZE = 16


@dataclass(frozen=True)
class Heads:
    qo: int
    kv: int
    size: int
    dtype: str = "float16"

    @property
    def label(self) -> str:
        """Such as `28/4x128` or `32/8x128 bf16`."""
        return f"{self.qo}/{self.kv}x{self.size}" + (" bf16" if self.dtype == "bfloat16" else "")


LLAMA = Heads(32, 8, 128)
GPT2 = Heads(12, 12, 64)
OTHERS = (Heads(32, 8, 128, "bfloat16"), Heads(28, 4, 128), Heads(64, 8, 128), Heads(16, 8, 256))
ALL_HEADS = (LLAMA, GPT2, *OTHERS)
