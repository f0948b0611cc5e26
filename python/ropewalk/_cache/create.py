"""Creates a paged KV cache."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import tvm_ffi

from .. import _library
from . import settings

_NAME = "ropewalk.create_paged_kv_cache"
_DTYPES = ("float16", "bfloat16", "float32")
_SIZES = (
    "max_batch_size",
    "max_total_seq_len",
    "prefill_chunk_size",
    "page_size",
    "support_sliding_window",
)


def create_paged_kv_cache(
    *,
    num_layers: int,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    dtype: str = "float16",
    device: str | tvm_ffi.Device,
    max_batch_size: int,
    max_total_seq_len: int,
    prefill_chunk_size: int,
    page_size: int = 16,
    support_sliding_window: bool = False,
    rope_mode: Literal["none", "normal", "inline"] = "none",
    rope_theta: float = 10000.0,
    rope_scale: float = 1.0,
    rotary_dim: int | None = None,
    rope_scaling: Mapping[str, Any] | None = None,
    rope_scaling_length: int | None = None,
    attn_kind: str | Sequence[str] = "mha",
    layer_sliding_window_size: int = 1024,
    sliding_rope_theta: float | None = None,
    sliding_rope_scale: float | None = None,
    soft_cap: float | None = None,
    v_head_dim: int | None = None,
    mla_original_qk_head_dim: int | None = None,
    mla_original_v_head_dim: int | None = None,
    layers: Sequence[Mapping[str, Any]] | None = None,
    window: int | None = None,
    chunk: int | None = None,
    sm_scale: float | None = None,
    attn_score_scaling_factor: float | None = None,
    kv_dtype: str | None = None,
    k_scale: float | Sequence[float] | None = None,
    v_scale: float | Sequence[float] | None = None,
    free_sliding_pages: bool = False,
    manager: Literal["ropewalk", "tvm"] | None = None,
) -> tvm_ffi.Object:
    """Returns a cache for TVM's ``vm.builtin.*`` calls or for `KVCache`. It needs no compiler.

    Args:
        device: "cpu", "cuda", "cuda:1" or a TVM device.
        max_batch_size: The most sequences in one step.
        max_total_seq_len: The tokens that the pool holds, over all sequences.
        prefill_chunk_size: The most tokens in one step.
        support_sliding_window: Allows windows on single sequences. RoPE then runs inline.
        rope_mode: "normal" stores rotated keys; "inline" rotates them as they are read.
        rope_scale: Multiplies the position.
        rotary_dim: The leading features of a head that rotate; by default all.
        rope_scaling: The dict from a Hugging Face config, or the whole config.
            ``"rope_interleave": True`` in it pairs neighbouring features.
        rope_scaling_length: The sequence length whose frequencies "dynamic" and "longrope" use for
            every token; by default `max_total_seq_len`.
        attn_kind: "mha", "mha_sliding" or "mla", or a list with one for each layer.
        layer_sliding_window_size: The window of "mha_sliding" layers. It counts the token itself.
        sliding_rope_theta: Gives layers with a window or chunk their own RoPE, without scaling.
        sliding_rope_scale: Likewise; multiplies their positions.
        soft_cap: Turns each score into ``soft_cap * tanh(score / soft_cap)``.
        v_head_dim: For MLA, the latent size. `head_dim` adds the RoPE part to it.
        mla_original_qk_head_dim: For MLA, the size of the uncompressed q and k in self-attention.
        mla_original_v_head_dim: Likewise for v.
        layers: A dict for each layer, whose keys override `num_qo_heads`, `num_kv_heads`,
            `head_dim`, `rope_mode`, `rope_theta`, `rotary_dim`, `rope_scaling`, `soft_cap`,
            `sm_scale`, `attn_score_scaling_factor`, `k_scale`, `v_scale`, `window` and `chunk`.
        window: A token sees this many keys, itself included.
        chunk: A token sees only its own block of this many positions.
        sm_scale: Replaces the softmax scale of every call.
        attn_score_scaling_factor: Multiplies the softmax scale of every call.
        kv_dtype: "float8_e4m3fn" or "float8_e5m2" halves the pages.
        k_scale: FP8 pages hold the keys divided by this number, or by one for each KV head.
        v_scale: Likewise for the values.
        free_sliding_pages: Frees the pages that a layer's window or chunk has left behind.
        manager: "tvm" has TVM's own cache manage the pages, with our kernels in its slots.
    """
    keywords = dict(locals())
    import tvm

    del keywords["dtype"], keywords["device"]
    sizes = _shape(**{name: keywords.pop(name) for name in _SIZES})
    text = settings.encode(**keywords)
    stages = _shape(first_layer=0, num_layers=num_layers)
    if settings.dtype_name(dtype) not in _DTYPES:
        raise ValueError(f"{_NAME}: dtype is {dtype!r}, expected one of {', '.join(_DTYPES)}")
    example = tvm.runtime.empty((), settings.dtype_name(dtype), _tvm_device(device))
    return _library.function("create_paged_kv_cache")(sizes, stages, text, example, None)


def _shape(**values: int) -> tvm_ffi.Shape:
    for name, value in values.items():
        if not hasattr(value, "__index__"):
            raise TypeError(f"{_NAME}: {name} is {value!r}, expected an integer")
        if abs(value) >= 2**63:
            raise ValueError(f"{_NAME}: {name} is {value}, expected a 64-bit integer")
    return tvm_ffi.Shape(tuple(int(operator.index(value)) for value in values.values()))


def _tvm_device(device: Any) -> tvm_ffi.Device:
    import tvm

    kind, _, number = str(device).partition(":")
    if kind not in ("cpu", "cuda") or not (number or "0").isdecimal():
        raise ValueError(f'{_NAME}: device is {device!r}, expected "cpu", "cuda" or "cuda:N"')
    index = int(number or 0)
    if kind == "cpu":
        return tvm.cpu()
    cuda = _library.info()["cuda"]
    if index >= len(cuda["devices"]):
        reason = cuda["problem"] or f"there are {len(cuda['devices'])} CUDA device(s)"
        raise ValueError(f"{_NAME}: device is {device!r}, which is unavailable: {reason}")
    _library.load_tvm_cuda_runtime()
    return tvm.cuda(index)
