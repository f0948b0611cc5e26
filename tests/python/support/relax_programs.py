"""Small Relax functions, and what they mean: each operator in float64 NumPy."""

import math
import re

import ml_dtypes
import numpy as np
import tvm
from tvm import relax, tirx

import ropewalk.relax

SIZES = {"n": 5, "b": 2, "vocab": 24}  # What the symbols are when a program runs.


def build(body, shapes, dtype):
    """A shape may end in a dtype of its own."""
    symbols = {name: tirx.Var(name, "int64") for name in SIZES}
    parameters = []
    for shape in shapes:
        *sizes, own = (
            shape
            if shape and shape[-1] not in SIZES and isinstance(shape[-1], str)
            else (*shape, dtype)
        )
        parameters.append(relax.Var("x", relax.TensorType([symbols.get(s, s) for s in sizes], own)))
    builder = relax.BlockBuilder()
    with builder.function("main", parameters):
        with builder.dataflow():
            result = body(*parameters)
            result = builder.emit_output(
                relax.Tuple(result if isinstance(result, list) else [result])
            )
        builder.emit_func_output(result)
    return builder.get()


def seeded_inputs(module):
    rng = np.random.default_rng(0)
    inputs = []
    for parameter in module["main"].params:
        shape, dtype = _sizes(parameter.ty.shape), str(parameter.ty.dtype)
        values = rng.normal(0.1, 0.5, shape)
        inputs.append(
            values > 0 if dtype == "bool" else values.astype(getattr(ml_dtypes, dtype, dtype))
        )
    return inputs


def target_of(device):
    return (
        tvm.target.Target.from_device(tvm.cuda()) if device == "cuda" else tvm.target.Target("llvm")
    )


def machine_for(module, device="cpu"):
    executable = tvm.compile(module, target_of(device), relax_pipeline=ropewalk.relax.pipeline())
    return relax.VirtualMachine(executable, tvm.device(device))


def run(module, inputs, device="cpu"):
    tensors = [tvm.runtime.tensor(values, tvm.device(device)) for values in inputs]
    return [result.numpy() for result in machine_for(module, device)["main"](*tensors)]


def operations(module, target="llvm"):
    """What `rewrite` leaves, but for what takes no kernel."""
    with tvm.target.Target(target):
        module = ropewalk.relax.rewrite()(module)
    relax.analysis.well_formed(module)
    found = re.findall(r'= R\.(?:call_dps_packed\("([\w.]+)|([a-z][\w.]*)\()', module.script())
    free = {"reshape", "null_value", "const", "memory.view"}
    return " ".join(call or op for call, op in found if op not in free).replace("ropewalk.", "@")


def evaluate(module, inputs):
    function = module["main"]
    values = {var: _wide(array) for var, array in zip(function.params, inputs, strict=True)}

    def value(expr):
        if isinstance(expr, relax.Call):
            arguments = [value(argument) for argument in expr.args]
            return _operator(expr.op.name.removeprefix("relax."), expr, arguments)
        if isinstance(expr, relax.Tuple):
            return [value(field) for field in expr.fields]
        if isinstance(expr, relax.TupleGetItem):
            return value(expr.tuple_value)[expr.index]
        if isinstance(expr, tvm.ir.GenericConst):
            return _wide(expr.value.numpy())
        if isinstance(expr, relax.ShapeExpr):
            return _sizes(expr)
        return _size(expr) if tvm.ir.is_prim_expr(expr) else values[expr]

    for binding in function.body.blocks[0].bindings:
        values[binding.var] = value(binding.value)
    return values[function.body.body]


def _wide(array):
    return array.astype(np.float64) if "float" in array.dtype.name else array


def _sizes(shape):
    return [_size(size) for size in shape.values]


def _size(size):
    return eval(str(size).splitlines()[-1].replace("T.int64", ""), dict(SIZES))


_erf = np.vectorize(math.erf)
_PLAIN = {
    "erf": _erf,
    "rsqrt": lambda x: x**-0.5,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "nn.relu": lambda x: np.maximum(x, 0),
    "nn.silu": lambda x: x / (1 + np.exp(-x)),
    "nn.gelu": lambda x: x * (1 + _erf(x / 2**0.5)) / 2,
    "nn.gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}


def _softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _operator(name, call, arguments):
    attrs, x = call.attrs, arguments[0]
    if name == "astype":
        # Rounding to a function's own dtype is noise, but below it is part of its meaning.
        narrows = str(call.args[0].ty.dtype) == "float32" and str(attrs.dtype) == "float16"
        return _wide(x.astype(np.float16)) if narrows else x
    if name in ("mean", "sum", "variance"):
        function = np.var if name == "variance" else getattr(np, name)
        return function(x, tuple(map(int, attrs.axis)), keepdims=bool(attrs.keepdims))
    if name == "argmax":
        return np.argmax(x, attrs.axis, keepdims=bool(attrs.keepdims))
    if name == "permute_dims":
        return x.transpose(attrs.axes and list(map(int, attrs.axes)))
    if name == "take":
        return x.take(arguments[1], attrs.axis)
    if name == "concat":
        return np.concatenate(x, attrs.axis)
    if name == "split":
        cuts = attrs.indices_or_sections
        return np.split(
            x, int(cuts) if isinstance(cuts, tirx.IntImm) else [*map(int, cuts)], attrs.axis
        )
    if name == "strided_slice":
        (axis,), (begin,), (end,) = arguments[1:4]
        return x.take(range(x.shape[axis])[begin:end], axis)
    if name in ("nn.rms_norm", "nn.layer_norm"):
        axes = tuple(map(int, attrs.axes))
        x = x - x.mean(axes, keepdims=True) * (name == "nn.layer_norm")
        normed = x / np.sqrt((x * x).mean(axes, keepdims=True) + attrs.epsilon)
        return normed * arguments[1] + sum(arguments[2:])
    if name == "nn.softmax":
        return _softmax(x, attrs.axis)
    if name.startswith("nn.attention"):
        q, k, v = (a.repeat(x.shape[2] // a.shape[2], 2).swapaxes(1, 2) for a in arguments[:3])
        scale = q.shape[-1] ** -0.5 if attrs.scale is None else attrs.scale.value
        scores = q @ k.swapaxes(2, 3) * scale + sum(arguments[3:])
        if attrs.causal_mask:
            shift = (k.shape[2] - q.shape[2]) * (attrs.causal_mask == "BottomRight")
            seen = np.tri(*scores.shape[2:], shift, bool)
            if attrs.window_size is not None:
                seen &= ~np.tri(*scores.shape[2:], shift - int(attrs.window_size), bool)
            scores = np.where(seen, scores, -np.inf)
        return (_softmax(scores) @ v).swapaxes(1, 2)
    if name in ("nn.conv1d", "nn.conv2d"):
        import torch.nn.functional as F
        from torch import tensor

        padding, rank = list(map(int, attrs.padding)), x.ndim - 2
        x = np.pad(x, [(0, 0), (0, 0), *zip(padding[:rank], padding[rank:], strict=True)])
        steps = [*map(int, attrs.strides)], 0, [*map(int, attrs.dilation)], attrs.groups
        return getattr(F, name[3:])(tensor(x), tensor(arguments[1]), None, *steps).numpy()
    return (_PLAIN.get(name) or getattr(np, name))(*arguments)
