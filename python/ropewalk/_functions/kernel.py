"""Calls a global function on the caller's own tensors."""

import re
from typing import Any

import numpy as np
import tvm_ffi

from .. import _library
from .tensors import TorchTensor, borrow_argument, torch

# What tvm-ffi takes as it is. It also finds PyTorch's current stream.
_READY_TYPES = frozenset({TorchTensor, type(None), bool, int, float, str})
# The public wrapper, torch.autograd.graph.increment_version, adds a tenth to an in-place call.
_count_write = torch._C._increment_version if torch else None


class Kernel:
    """The global function ``ropewalk.<name>``, which checks everything that DLPack tells it."""

    def __init__(self, name: str, new_outputs: bool = False) -> None:
        """``new_outputs`` were just allocated: they need no check, and autograd has seen none."""
        self._name = name
        self._new_outputs = new_outputs
        self._function: Any = None

    def _look_up(self) -> None:
        """Left to the first call, since this module is imported before the library is loaded."""
        name = f"ropewalk.{self._name}"
        signature = tvm_ffi.get_global_func_metadata(name)["signature"]
        parameters = re.findall(r"(\w+): (mut )?", signature)
        self._subjects = [f"{name}: {parameter}" for parameter, _ in parameters]
        written = [index for index, (_, mut) in enumerate(parameters) if mut]
        self._written = [] if self._new_outputs else written
        self._function = _library.function(self._name)

    def run(self, *arguments: Any) -> None:
        if self._function is None:
            self._look_up()
        ready = _READY_TYPES.issuperset(map(type, arguments))
        try:
            self._function(*(arguments if ready else self._converted(arguments)))
        except RuntimeError:
            self._refuse_what_torch_cannot_export(arguments)
            raise
        # Lets autograd notice that a tensor it has saved was changed.
        for index in self._written:
            if (
                index < len(arguments)
                and isinstance(arguments[index], TorchTensor)
                and _count_write
            ):
                _count_write((arguments[index],))

    def _converted(self, arguments: tuple[Any, ...]) -> list[Any]:
        converted = list(arguments)
        for index, value in enumerate(arguments):
            if type(value) in _READY_TYPES:
                continue
            if hasattr(value, "__dlpack__"):
                converted[index] = borrow_argument(
                    self._subjects[index], value, index in self._written
                )
            elif isinstance(value, np.generic):
                converted[index] = value.item()
        return converted

    def _refuse_what_torch_cannot_export(self, arguments: tuple[Any, ...]) -> None:
        for index, value in enumerate(arguments):
            if isinstance(value, TorchTensor) and (value.is_meta or value.layout != torch.strided):
                raise ValueError(
                    f"{self._subjects[index]} is on device {value.device} with layout "
                    f"{value.layout}, expected a dense tensor on cpu or cuda"
                ) from None
