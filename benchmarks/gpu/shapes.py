"""Head layouts of the benchmark's rows."""

from __future__ import annotations

from dataclasses import dataclass

PAGE_SIZE = 16
MLA_PAGE_SIZE = 64  # the only size that FlashMLA takes


@dataclass(frozen=True)
class Heads:
    qo: int
    kv: int
    size: int
    dtype: str = "bfloat16"

    @property
    def label(self) -> str:
        """Such as `28/4x128` or `32/8x128 fp16`."""
        return f"{self.qo}/{self.kv}x{self.size}" + (" fp16" if self.dtype == "float16" else "")


LLAMA = Heads(32, 8, 128)
GPT2 = Heads(12, 12, 64)
PHI2, PHI3 = Heads(32, 32, 80), Heads(32, 32, 96)
OTHERS = (Heads(32, 8, 128, "float16"), Heads(28, 4, 128), Heads(64, 8, 128), Heads(16, 8, 256))
STOCK_HEADS = (LLAMA, GPT2, *OTHERS)  # those that TVM's kernels are compiled for


def fa4_symbol(heads: Heads, causal: bool, pack_gqa: bool) -> str:
    """A FlashAttention-4 kernel serves any number of heads in groups of one size."""
    return f"fa4_{heads.dtype}_{heads.qo // heads.kv}x{heads.size}_{causal:d}{pack_gqa:d}"


FA4_KERNELS = {
    fa4_symbol(*kernel): kernel
    for kernel in (
        (LLAMA, True, True),
        (LLAMA, True, False),
        (GPT2, True, False),
        (GPT2, False, False),
        (PHI2, True, False),
        (PHI3, True, False),
    )
}
