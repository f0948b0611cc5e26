"""What has moved between TVM 0.26 and 0.27."""

from typing import Any

import numpy as np
import tvm
from tvm import relax, s_tir, tirx

if hasattr(tvm.ir, "GenericConst"):
    Constant, RelaxString, TirString = tvm.ir.GenericConst, tvm.ir.StringImm, tvm.ir.StringImm
    Analyzer, BlockRealize, Load = tvm.sym.Analyzer, s_tir.SBlockRealize, tvm.ir.TensorLoad
    _DATA, _SOURCE = "value", "source"
else:
    Constant, RelaxString, TirString = relax.Constant, relax.StringImm, tirx.StringImm
    Analyzer, BlockRealize, Load = tvm.arith.Analyzer, tirx.SBlockRealize, tirx.BufferLoad
    _DATA, _SOURCE = "data", "buffer"


def values_of(constant: Any) -> np.ndarray:
    return getattr(constant, _DATA).numpy()


def source_of(load: Any) -> Any:
    return getattr(load, _SOURCE)
