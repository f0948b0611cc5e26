"""Open the device that was asked for, or say why that is impossible. There is no fallback."""

import tvm

from ropewalk import _library
from ropewalk._models.errors import UserError
from ropewalk._models.target import best_cpu_arch, checked_arch


def open_device(name: str) -> tvm.runtime.Device:
    if name == "cpu":
        return tvm.cpu()
    if problem := _library.info()["cuda"]["problem"]:
        raise UserError(f"CUDA is unavailable: {problem}")
    try:
        _library.load_tvm_cuda_runtime()
    except (OSError, RuntimeError) as error:
        raise UserError(f"CUDA is unavailable: {error}") from error
    if not tvm.cuda().exist:
        raise UserError("CUDA is unavailable: TVM's runtime finds no GPU")
    return tvm.cuda()


def native_arch(name: str) -> str:
    if name == "cpu":
        return best_cpu_arch()
    return checked_arch(name, "sm_" + open_device(name).compute_version.replace(".", ""))
