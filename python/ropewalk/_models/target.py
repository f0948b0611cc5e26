"""What a model is compiled for, and whether this machine can run that."""

import platform
import re
from dataclasses import dataclass
from pathlib import Path

from ropewalk._models.errors import UserError

DTYPES = ("float32", "float16", "bfloat16")

# What each x86-64 level adds to the one before, in the words of /proc/cpuinfo.
_X86_LEVELS = {
    "x86-64": "",
    "x86-64-v2": "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3",
    "x86-64-v3": "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}


@dataclass(frozen=True)
class Target:
    device: str  # "cpu" or "cuda"
    arch: str  # "x86-64-v3", "aarch64", "sm_90", ...
    dtype: str  # of the activations and the KV cache
    weight_dtype: str  # of the stored matrices


def default_dtype(device: str) -> str:
    return "float32" if device == "cpu" else "float16"


def best_cpu_arch() -> str:
    if platform.machine() != "x86_64":
        return platform.machine()
    return [level for level in _X86_LEVELS if not missing_cpu_features(level)][-1]


def portable_cpu_arch() -> str:
    """The default for a model that may move: this machine's level, but no AVX-512."""
    best = best_cpu_arch()
    return "x86-64-v3" if best == "x86-64-v4" else best


def missing_cpu_features(arch: str) -> list[str]:
    if arch not in _X86_LEVELS:
        return []
    levels = list(_X86_LEVELS)
    needed = " ".join(_X86_LEVELS[level] for level in levels[: levels.index(arch) + 1]).split()
    present = _cpu_flags()
    return [feature for feature in needed if feature not in present]


def _cpu_flags() -> set[str]:
    try:
        found = re.search(r"^flags\s*:(.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        return set()
    return set(found[1].split()) if found else set()


def checked_arch(device: str, arch: str) -> str:
    if device == "cpu":
        known = list(_X86_LEVELS) if platform.machine() == "x86_64" else [platform.machine()]
        if arch not in known:
            hint = "; for a GPU add --device cuda" if arch.startswith("sm_") else ""
            raise UserError(f"--arch {arch} is not one of {', '.join(known)}{hint}")
        return arch
    # TVM's scheduler cannot parse the suffix of sm_90a and would leave the tensor cores unused.
    found = re.fullmatch(r"sm_(\d{2,3})[af]?", arch)
    if not found or int(found[1]) < 80:
        raise UserError(f"--arch {arch} must name a GPU of sm_80 or later, such as sm_90")
    return f"sm_{found[1]}"
