"""The global functions that the library registers, and their signatures."""

import dataclasses
import re

import tvm_ffi
from tvm_ffi.registry import list_global_func_names

import ropewalk  # noqa: F401 (loads the library)


@dataclasses.dataclass(frozen=True)
class Parameter:
    name: str
    kind: str
    written: bool
    optional: bool
    shapes: tuple  # of tuples of formulas


def names():
    return sorted(str(name) for name in list_global_func_names() if name.startswith("ropewalk."))


def signature(name):
    return tvm_ffi.get_global_func_metadata(name)["signature"]


def parameters(name):
    found = re.findall(r"(\w+): (mut )?(\w+)((?:\|?\[[^]]*\])*)(\?)?", signature(name))
    return [
        Parameter(
            name,
            kind,
            bool(mut),
            bool(optional),
            tuple(tuple(shape.split(",")) for shape in re.findall(r"\[([^]]*)\]", shapes)),
        )
        for name, mut, kind, shapes, optional in found
    ]
