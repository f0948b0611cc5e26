"""TVM's compiler under the switch.

`ropewalk.relax` takes long to import, and itself imports modules that are changed here. So the
replacements import it only when they are called.
"""

import contextvars
import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from .._functions.rope import cos_sin_cache
from . import settings
from .imports import Change, replaced

# Of the model that an engine is compiling.
MODEL_CONFIG = contextvars.ContextVar[Mapping[str, Any] | None]("config", default=None)

_logger = logging.getLogger("ropewalk.relax")
_METHODS = (
    "attention_with_fused_qkv",
    "self_attention",
    "cross_attention",
    "attention_with_shared_kv",
)
_CREATORS = {"ropewalk.create_paged_kv_cache", "mlc.create_paged_kv_cache_generic"}


def _replace_caches(module: Any) -> Iterator[Change]:
    classes = module.TIRPagedKVCache, module.FlashInferPagedKVCache

    def construct(self: Any, *args: Any, **keywords: Any) -> None:
        from ..relax import PagedKVCache

        given = inspect.signature(PagedKVCache.__init__).bind(self, *args, **keywords).arguments
        del given["self"]
        cache = given | {
            "num_layers": given["num_hidden_layers"],
            "head_dim": given["qk_head_dim"],
            "rope_mode": module.RopeMode(given["rope_mode"]).name.lower(),
        }
        changes = settings.in_place_of_tvms(cache, MODEL_CONFIG.get())
        self._expr = PagedKVCache(**given | changes)._expr
        _logger.info("ropewalk supplies this %s, and adds %s", type(self).__name__, changes)
        if type(self) in classes:  # a subclass keeps its own methods
            self.__class__ = PagedKVCache

    for cls in classes:
        yield replaced(cls, "__init__", construct)
    # A model's functions usually get the cache as TVM's base class. TVM 0.26 lacks one method.
    for name in vars(module.PagedKVCache).keys() & _METHODS:
        yield replaced(module.PagedKVCache, name, _our_method(getattr(module.PagedKVCache, name)))


def _our_method(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(*args: Any, **keywords: Any) -> Any:
        from ..relax import PagedKVCache

        return getattr(PagedKVCache, stock.__name__)(*args, **keywords)

    return method


def _replace_yarn(module: Any) -> Iterator[Change]:
    """For models that rotate outside the cache, such as DeepSeek.

    TVM overlooks the key "type", and its YaRN turns the two halves of a pair by different angles.
    """
    stock = module.switch_rope_freq_func

    def choose(rope_scaling: Mapping[str, Any] | None) -> Callable[..., Any]:
        scaling = rope_scaling or {}
        if (scaling.get("rope_type") or scaling.get("type")) == "yarn":
            return functools.partial(_yarn, scaling)
        return stock(scaling)

    yield replaced(module, "switch_rope_freq_func", choose)


def _yarn(
    scaling: Mapping[str, Any], position: Any, feature: Any, dim: int, theta: float, dtype: str
) -> tuple[Any, Any, dict[Any, Any]]:
    from tvm import tirx

    cos, sin = np.split(cos_sin_cache(int(dim), 2, float(theta), scaling)[1].astype(float), 2)
    frequencies, gain = np.arctan2(sin, cos).tolist(), float(np.hypot(sin[0], cos[0]))
    frequency = tirx.const(frequencies[0], "float32")
    for pair, value in enumerate(frequencies[1:], 1):
        frequency = tirx.Select(
            feature % (dim // 2) == pair, tirx.const(value, "float32"), frequency
        )
    angle = tirx.Var("angle", "float32")
    parts = [(part(angle) * gain).astype(dtype) for part in (tirx.cos, tirx.sin)]
    return parts[0], parts[1], {angle: position * frequency}


def _rewrite_in_build(module: Any) -> Iterator[Change]:
    stock = module.build

    @functools.wraps(stock)
    def build(*args: Any, **keywords: Any) -> Any:
        call = inspect.signature(stock).bind(*args, **keywords)
        call.apply_defaults()
        given = call.arguments
        if settings.current().get("rewrite", True) and given["relax_pipeline"] is not None:
            given["mod"] = _rewritten(given["mod"], given["target"], given["relax_pipeline"])
        return stock(*call.args, **call.kwargs)

    yield replaced(module, "build", build)


def _rewritten(mod: Any, target: Any, pipeline: Any) -> Any:
    """Only a model with a KV cache, and with weights that our layers can read as they lie."""
    import tvm
    from tvm import relax

    from ..relax import rewrite
    from ..relax._graph import REALS
    from ..relax._names import Constant

    called, weights = set(), []

    def visit(expr: Any) -> None:
        if isinstance(expr, relax.ExternFunc):
            called.add(str(expr.global_symbol))
        elif isinstance(expr, Constant):
            weights.append(expr.ty)

    for _, function in mod.functions_items():
        if isinstance(function, relax.Function):
            relax.analysis.post_order_visit(function, visit)
            if "num_input" in function.attrs:
                for parameter in list(function.params)[int(function.attrs["num_input"]) :]:
                    weights.extend(getattr(parameter.ty, "fields", [parameter.ty]))
    target = tvm.target.Target(target) if target else tvm.target.Target.current(allow_none=True)
    if not called & _CREATORS or not target or target.kind.name not in ("llvm", "cuda"):
        return mod
    is_ours = isinstance(pipeline, tvm.transform.Pass) and pipeline.info.name == "ropewalk.pipeline"
    if is_ours or "ropewalk.linear" in called:
        return mod
    matrices = {str(ty.dtype) for ty in weights if isinstance(ty, relax.TensorType) and ty.ndim > 1}
    if packed := matrices - {*REALS, "bool"}:
        _logger.info("the layers stay with TVM, since there are weights of %s", min(packed))
        return mod
    with target:
        return rewrite()(mod)


CHANGES = {
    "tvm.relax": _rewrite_in_build,
    "tvm.relax.frontend.nn.llm.kv_cache": _replace_caches,
    "tvm.relax.frontend.nn.llm.position_embedding": _replace_yarn,
}
