"""Schedules the kernels that stay with TVM."""

from collections.abc import Iterable
from typing import Any
from unittest import mock

import tvm
from tvm import s_tir, tirx
from tvm.s_tir import dlight

from ._graph import plain, product
from ._names import source_of

_LANES = 16  # Sums that a CPU thread keeps side by side.
_WORTH_THREADS = 1 << 15  # Iterations that outlast waking the pool.


def schedule(target: tvm.target.Target) -> tvm.transform.Pass:
    return dlight.ApplyDefaultSchedule(_OnGpu() if target.kind.name == "cuda" else _OnCpu())


class _OnGpu(dlight.ScheduleRule):
    """TVM's own rules. One that trips over a kernel hands it to the next."""

    def apply(self, func: tirx.PrimFunc, target: tvm.target.Target, tunable: bool) -> Any:
        if _computes_nothing(func):  # The rules would divide by its size.
            return s_tir.Schedule(func.with_body(tirx.Evaluate(0)))
        gpu = dlight.gpu
        # With the suffix of sm_90a, dlight would leave the tensor cores unused.
        target = tvm.target.Target({**target.export(), "arch": target.attrs["arch"].rstrip("af")})
        # Importing the tensor cores' intrinsics would spend half a minute in inspect.getmodule:
        # each of 250 TVMScript functions has it search all loaded modules, to no use.
        with mock.patch("inspect.getmodule", lambda *args: None):
            for rule in (gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction()):
                try:
                    if found := rule.apply(func, target, tunable):
                        return found
                except (AssertionError, RuntimeError, TypeError, ValueError):
                    continue
        return gpu.Fallback().apply(func, target, tunable)


def _computes_nothing(func: tirx.PrimFunc) -> bool:
    schedule = s_tir.Schedule(func)
    blocks = [block.block_rv for block in dlight.normalize_prim_func(schedule) or ()]
    last = [schedule.get(block) for block in blocks if not schedule.get_consumers(block)]
    shapes = [source_of(region).shape for block in last for region in block.writes]
    return bool(shapes) and all(_is_empty(map(plain, shape)) for shape in shapes)


def _is_empty(sizes: Iterable[Any]) -> bool:
    return any(isinstance(size, int) and size == 0 for size in sizes)


class _OnCpu(dlight.ScheduleRule):
    """Inlines what it can and shares the outer loops among threads. No sum changes its order."""

    def apply(self, func: tirx.PrimFunc, target: tvm.target.Target, tunable: bool) -> Any:
        schedule = s_tir.Schedule(func)
        blocks = dlight.normalize_prim_func(schedule)
        if not blocks or any("O" in block.dom_kind() for block in blocks):
            return None
        # A stage that a sum reads would be computed again for every use.
        if not any(block.is_reduction() for block in blocks):
            blocks = dlight.try_inline(schedule, blocks)
        try:
            for block in blocks:
                self._block(schedule, block)
        except s_tir.ScheduleError:
            return None
        return schedule

    def _block(self, schedule: s_tir.Schedule, block: Any) -> None:
        loops = list(zip(schedule.get_loops(block.block_rv), block.iters, strict=False))
        spatial = [loop for loop, axis in loops if axis.kind == "S"]
        summed = [loop for loop, axis in loops if axis.kind == "R"]
        sizes = tuple(plain(axis.dom) for axis in block.iters)
        if not spatial or _is_empty(sizes):
            return
        width = plain(schedule.get(spatial[-1]).extent)
        inner = []
        if summed and isinstance(width, int) and width % _LANES == 0:
            spatial[-1], lanes = schedule.split(spatial[-1], [None, _LANES])
            inner = [lanes]
        elif not summed and len(spatial) > 1:
            inner = [spatial.pop()]  # LLVM vectorises it.
        schedule.reorder(*spatial, *summed, *inner)
        work = product(sizes)
        if not isinstance(work, int) or work >= _WORTH_THREADS:
            schedule.parallel(schedule.fuse(*spatial))
        if summed and inner:
            sums = [source_of(region) for region in schedule.get(block.block_rv).writes]
            if all(tensor.dtype != "bfloat16" for tensor in sums):  # TVM cannot store such vectors.
                schedule.vectorize(inner[0])
            schedule.decompose_reduction(block.block_rv, summed[0])
