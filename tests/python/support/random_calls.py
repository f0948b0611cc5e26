"""Makes a plausible call from a global function's signature, and then spoils it."""

import dataclasses
import json
import math

import numpy as np
import tvm_ffi

from arrays import E5M2, FLOAT_TYPES, FP8, rounded
from raw_tensors import DTYPES, Memory, RawTensor

# Those of the cache that the tests pass for a `cache` argument.
CACHE_SIZES = {"T": 3, "Hq": 4, "Hkv": 2, "D": 16}
CACHE_DTYPE = "float16"

PAGE_TABLES = ("page_indptr", "page_indices", "last_page_len", "block_table", "kv_lens")

ODD_INTS = [-(2**63), -(2**31), -2, -1, 0, 1, 3, 7, 2**31 - 1, 2**31, 2**32 + 1, 2**63 - 1]
ODD_FLOATS = [math.nan, math.inf, -math.inf, 0.0, -1.0, 1e-320, 1e-40, 1e30, 1e300, 0.5]
SCALINGS = [
    {"rope_type": "linear", "factor": 2.0},
    {"rope_type": "mrope", "mrope_section": [2, 1, 1]},
    {"mrope_section": [2, 1, 1], "mrope_interleaved": True, "rope_interleave": True},
    {"rope_type": "proportional", "partial_rotary_factor": 0.5, "model_type": "llama"},
    {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 2, "rotary_dim": 4},
    {"rope_type": "dynamic", "factor": 2.0, "max_position_embeddings": 2},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8,
    },
    {
        "rope_type": "longrope",
        "short_factor": [1.0] * 4,
        "long_factor": [2.0] * 4,
        "max_position_embeddings": 8,
        "original_max_position_embeddings": 2,
    },
]


@dataclasses.dataclass
class TensorPlan:
    """A tensor before it has memory."""

    values: np.ndarray  # repeated or cut to fill the shape
    dtype: str
    shape: list
    device: str
    layout: str = "dense"
    misalignment: int = 0
    claimed_size: int | None = None  # of axis 0, which then has stride 0
    alias_of: int | None = None

    def __repr__(self):
        fields = {**vars(self), "values": self.values.ravel()[:8].tolist()}
        return f"Tensor({fields})"


def plausible(rng, parameters, device, known):
    """Arguments that are often, not always, valid. `known` has values for some parameter names."""
    kv_heads, batch = rng.choice([1, 2]), rng.randint(1, 3)
    sizes = {"T": rng.randint(1, 5), "Hkv": kv_heads, "Hq": kv_heads * rng.choice([1, 3])}
    sizes["D"] = rng.choice([8, 24, 64])
    real = rng.choice(FLOAT_TYPES)
    names = {parameter.name for parameter in parameters}
    if "cache" in names:
        sizes, real = dict(CACHE_SIZES), CACHE_DTYPE
    sizes |= {"B": batch, "N": 5 * batch, "M": sizes["T"], "P": 16, "S": 4, "L": 2, "H": 3}
    sizes |= {"Dv": rng.choice([sizes["D"], 8]), "head_size": sizes["D"]}
    sizes |= {"rotary_dim": 8, "max_position": 6, "slots": 7, "A": 3}
    sizes |= {"Hk": rng.choice([1, sizes["Hkv"]]), "Hv": sizes["Hkv"]}
    if rng.random() < 0.5:
        known = known | {"k_scales": None, "v_scales": None}
    if names & {"norm", "gate", "logits", "heads_first"}:
        sizes, known = _layer_call(rng, names, sizes, known)
    if names & {"block_table", "spans"}:
        sizes, known = _attention_call(rng, sizes, known)
    dtypes = {
        "real": real,
        "stored": rng.choice([real, real, FP8, E5M2]),
        "table": rng.choice([real, "float32"]),
        "weights": rng.choice([real, "bfloat16"]),
        "mask": rng.choice([real, "float32", "bool"]),
        "float32": "float32",
    }

    def value_of(parameter):
        if parameter.name in known:
            return known[parameter.name]
        if parameter.optional and parameter.name not in PAGE_TABLES and rng.random() < 0.3:
            return None
        if parameter.kind == "Tensor":
            return TensorPlan(np.zeros(1), real, [], device)
        if not parameter.shapes:
            return _scalar(rng, parameter, sizes)
        shape = [eval(formula, {}, sizes) for formula in rng.choice(parameter.shapes)]
        if parameter.name.endswith("_scales"):
            return TensorPlan(np.array([0.5, 3.0]), "float32", shape, device)
        if parameter.kind != "index":
            return TensorPlan(np.sin(np.arange(61.0)), dtypes[parameter.kind], shape, device)
        values = _indices(parameter.name, sizes)
        return TensorPlan(values, rng.choice(["int32", "int64"]), shape, device)

    return [value_of(parameter) for parameter in parameters]


def _layer_call(rng, names, sizes, known):
    """The sizes and settings of the layers and dense attention, which depend on each other."""
    known = known | {"norm": rng.choice(["rms", "layer"]), "activation": rng.choice([None, "gelu"])}
    size, weights = rng.choice([1, 6, 35]), rng.randint(1, 3)
    gated = weights == 2 and rng.random() < 0.5
    sizes = sizes | {"M": sizes["B"] * sizes["T"], "K": sizes["D"], "V": size}
    sizes |= {"N0": size, "N1": size, "N2": size, "N": size * (1 if gated else weights)}
    sizes["F"] = sizes["N"] * rng.choice([1, 2])
    known |= {f"{name}{i}": None for name in ("weight", "bias") for i in range(weights, 3)}
    known |= {"gated": gated, "top_p": rng.choice([0.5, 1.0])}
    if "heads_first" in names:
        known["heads_first"] = rng.random() < 0.5
        order = "12" if known["heads_first"] else "21"
        for name, pair in {"Q": (sizes["Hq"], sizes["T"]), "K": (sizes["Hkv"], size)}.items():
            sizes |= {name + axis: count for axis, count in zip(order, pair, strict=True)}
        for axis, count in enumerate([sizes["B"], sizes["Hq"], sizes["T"], size]):
            sizes[f"M{axis}"] = rng.choice([1, count])
    return sizes, known


def _attention_call(rng, sizes, known):
    """One of the two forms of a page table, and masks that fit the batch."""
    sizes = sizes | {"W": 5, "R": 2}
    if "heads_first" in known:
        return sizes, known
    for axis, count in enumerate([sizes["B"], sizes["Hq"], sizes["T"], 20]):
        sizes[f"M{axis}"] = rng.choice([1, count])
    return sizes, known | dict.fromkeys(
        rng.choice([PAGE_TABLES[:3], (*PAGE_TABLES[3:], "kv_starts")])
    )


def _scalar(rng, parameter, sizes):
    if parameter.kind == "bool":
        return rng.random() < 0.5
    if parameter.kind == "float":
        return 1e4 if "theta" in parameter.name else 1.0
    if parameter.kind == "str":
        return json.dumps(rng.choice(SCALINGS))
    if parameter.kind == "int":
        return sizes.get(parameter.name, rng.choice([0, 1]))
    return None


def _indices(name, sizes):
    batch, tokens = sizes["B"], sizes["T"]
    if name in ("kv_indptr", "page_indptr"):
        return 5 * np.arange(batch + 1)
    if name.endswith("indptr"):
        return np.arange(batch + 1) * tokens // batch
    if name in ("page_indices", "block_table"):
        return np.arange(sizes["N"])[::-1]
    if name in ("last_page_len", "length_info"):
        return np.repeat([3, 2, 1], batch)
    if name in ("kv_lens", "q_lens"):
        return np.array([1 if "K1" in sizes else 17])
    if name == "kv_starts":
        return np.array([0, 1])
    if name == "tree":
        return np.array([[node, tokens] for node in range(tokens)])
    return np.arange(6)


def spoil(rng, arguments):
    """A copy of the arguments with one of them, or their number, changed."""
    arguments = list(arguments)
    if not arguments or rng.random() < 0.04:
        if arguments and rng.random() < 0.5:
            del arguments[rng.randrange(len(arguments))]
        else:
            arguments.append(_any_value(rng))
        return arguments
    at = rng.randrange(len(arguments))
    value = arguments[at]
    if rng.random() < 0.12:
        value = _any_value(rng)
    elif isinstance(value, TensorPlan):
        value = _spoil_tensor(rng, value, len(arguments))
    elif isinstance(value, tvm_ffi.Shape):
        value = tvm_ffi.Shape(_spoil_list(rng, list(value), ODD_INTS))
    elif isinstance(value, str):
        value = _spoil_json(rng, value)
    else:
        value = rng.choice(ODD_FLOATS if isinstance(value, float) else ODD_INTS)
    arguments[at] = value
    return arguments


def _any_value(rng):
    tensor = TensorPlan(np.ones(1), "float32", [2], "cpu")
    others = [None, True, 1, 2.5, "text", b"bytes", [1, 2], {"a": 1}, tvm_ffi.Shape((1,)), len]
    return rng.choice([tensor, tvm_ffi.dtype("float16"), tvm_ffi.device("cpu"), *others])


def _spoil_list(rng, values, replacements):
    if not values or rng.random() < 0.1:
        return [*values, 1]
    at = rng.randrange(len(values))
    values[at : at + 1] = [rng.choice(replacements)] if rng.random() < 0.9 else []
    return values


def _spoil_json(rng, text):
    try:
        fields = dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        fields = {}
    if not fields or rng.random() < 0.2:
        return rng.choice([text[: len(text) // 2], "", "[]", "7", "\0", "é" * 9, "[" * 100_000])
    key = rng.choice(sorted(fields))
    if rng.random() < 0.15:
        del fields[key]
    else:
        fields[key] = rng.choice([*ODD_INTS, *ODD_FLOATS, None, "text", [], [None], {}, True])
    return json.dumps(fields)


def _spoil_tensor(rng, plan, count):
    values, shape = plan.values.ravel().tolist(), list(plan.shape)
    if shape:
        axis = rng.randrange(len(shape))
        shape[axis] = max(0, shape[axis] + rng.choice([-1, 1, 8, -shape[axis]]))
    odd_values = ODD_INTS if plan.values.dtype.kind == "i" else ODD_FLOATS
    changes = [
        {"dtype": rng.choice(sorted(DTYPES))},
        {"shape": shape},
        {"shape": rng.choice([[], plan.shape[1:], [1, *plan.shape], [*plan.shape, 1, 1, 1, 2]])},
        {"layout": rng.choice(["padded", "reversed", "transposed", "broadcast", "spread"])},
        {"misalignment": rng.choice([1, 2, 4, 8, 16])},
        {"claimed_size": rng.choice([2**30 + 1, 2**31, 2**32 + 2, 2**40])},
        {"device": "vulkan" if plan.device == "cpu" else "cpu"},
        {"alias_of": rng.randrange(count)},
        *[{"values": np.array(_spoil_list(rng, values, odd_values) or [0])}] * 3,
    ]
    return dataclasses.replace(plan, **rng.choice(changes))


def realize(rng, arguments):
    """Gives each TensorPlan memory, which holds all of the tensor that it really has."""
    values = [_allocate(plan) if isinstance(plan, TensorPlan) else plan for plan in arguments]
    for plan, tensor in zip(arguments, values, strict=True):
        if isinstance(plan, TensorPlan) and plan.alias_of in range(len(values)):
            _move_into(rng, tensor, values[plan.alias_of])
    for plan, tensor in zip(arguments, values, strict=True):
        if isinstance(plan, TensorPlan) and plan.claimed_size and plan.shape:
            tensor.shape[0], tensor.strides[0] = plan.claimed_size, 0
    return values


def _strides(shape, layout):
    order = range(len(shape))
    if layout == "transposed":
        order = [*reversed(order[:-1]), *order[-1:]]
    strides, step = [0] * len(shape), 2 if layout == "spread" else 1
    for axis in reversed(order):
        strides[axis] = step
        step = step * max(shape[axis], 1) + (8 if layout == "padded" else 0)
    if shape and layout in ("reversed", "broadcast"):
        strides[0] *= -1 if layout == "reversed" else 0
    return strides


def _allocate(plan):
    tensor = RawTensor(plan.dtype, list(plan.shape), _strides(plan.shape, plan.layout), plan.device)
    places = tensor.element_bytes()
    tensor.byte_offset = plan.misalignment - int(places.min(initial=0))
    content = np.zeros(tensor.byte_offset + places.max(initial=0) + 1, np.uint8)
    with np.errstate(all="ignore"):
        elements = rounded(np.resize(plan.values, len(places)), plan.dtype)
    content[places + tensor.byte_offset] = elements.view(np.uint8).reshape(places.shape)
    tensor.memory = Memory(content, "cuda" if plan.device == "cuda" else "cpu")
    return tensor


def _move_into(rng, tensor, host):
    if not isinstance(host, RawTensor) or host.device != tensor.device:
        return
    room = host.memory.size - tensor.memory.size
    if room >= 0:
        tensor.memory = host.memory
        tensor.byte_offset += rng.choice([0, rng.randint(0, room // 8) * 8])
