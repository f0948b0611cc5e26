"""The pass that sends a model's layers to ropewalk's global functions."""

import logging
from collections import Counter
from typing import Any

import tvm
from tvm import relax

from ._arithmetic import norm_kernel
from ._attention import attention_kernel
from ._convolution import as_matmul
from ._experts import expert_kernels
from ._gather import hoisted_gather
from ._graph import (
    IN_PLACE,
    REALS,
    Kernel,
    Node,
    as_rows,
    product,
    read_block,
    reshaped,
    same,
    stored,
)
from ._head_norms import joined_heads
from ._linear import gate_kernel, linear_kernel, with_constant_weights
from ._names import Constant, RelaxString

_logger = logging.getLogger(__package__)

# The log names these where they stay, since TVM is far slower at them.
_HEAVY = ("matmul", "einsum", "nn.attention", "nn.attention_bias", "nn.conv1d", "nn.conv2d")


def rewrite() -> tvm.transform.Pass:
    """A pass that replaces what ropewalk has kernels for with calls of its global functions.

    It takes linear layers, norms, gated activations, attention and argmax, and must run before
    ``LegalizeOps``. What it took is logged at level INFO to the logger ``ropewalk.relax``.
    """
    return tvm.transform.module_pass(_rewrite_module, opt_level=0, name="ropewalk.rewrite")


def _rewrite_module(module: tvm.IRModule, context: tvm.transform.PassContext) -> tvm.IRModule:
    target = tvm.target.Target.current(allow_none=True)
    # With no target, the result must run on either device.
    kind = "cuda" if target is None else target.kind.name
    if kind not in ("llvm", "cuda"):
        raise ValueError(f"ropewalk.relax: the target is {kind}, expected llvm or cuda")
    module = relax.transform.ConvertToDataflow(min_size=1)(module)
    for rewriter in (_Preparation, _Layers, _ConstantWeights):
        builder = relax.BlockBuilder(module)
        for name, function in module.functions_items():
            if isinstance(function, relax.Function) and "Codegen" not in function.attrs:
                rewritten = rewriter(builder, kind != "cuda").function(name.name_hint, function)
                builder.update_func(name, rewritten)
        module = relax.transform.Normalize()(builder.get())
    return module


class _Rewriter:
    """Goes from a block's results to its inputs, so that the largest match comes first."""

    def __init__(self, builder: relax.BlockBuilder, on_cpu: bool) -> None:
        self.builder, self.on_cpu = builder, on_cpu
        self.notes: Counter[str] = Counter()
        self._bound: list[relax.Binding] = []

    def replacement(self, node: Node) -> Any:
        raise NotImplementedError

    def bind(self, value: Any) -> relax.Var:
        """Names a value that a replacement uses more than once."""
        value = self.builder.normalize(value)
        self._bound.append(relax.VarBinding(relax.DataflowVar("part", value.ty), value))
        return self._bound[-1].var

    def function(self, name: str, function: relax.Function) -> relax.Function:
        self.parameters = set(function.params)
        body = self._sequence(function.body)
        for note, count in sorted(self.notes.items()):
            _logger.info("%s: %d x %s", name, count, note)
        parts = function.ret_ty, function.is_pure, function.attrs
        return relax.Function(function.params, body, *parts)

    def _sequence(self, sequence: relax.SeqExpr) -> relax.SeqExpr:
        blocks = [
            self._dataflow(block)
            if isinstance(block, relax.DataflowBlock)
            else relax.BindingBlock([self._branches(binding) for binding in block.bindings])
            for block in sequence.blocks
        ]
        return relax.SeqExpr(blocks, sequence.body)

    def _branches(self, binding: relax.Binding) -> relax.Binding:
        value = binding.value
        if not (isinstance(binding, relax.VarBinding) and isinstance(value, relax.If)):
            return binding
        branches = self._sequence(value.true_branch), self._sequence(value.false_branch)
        return relax.VarBinding(binding.var, relax.If(value.cond, *branches))

    def _dataflow(self, block: relax.DataflowBlock) -> relax.DataflowBlock:
        needed: set[Any] = set()
        bindings = []
        self.nodes = read_block(block)
        self.writes_in_place = any(node.op in IN_PLACE for node in self.nodes)
        for node, binding in reversed(list(zip(self.nodes, block.bindings, strict=True))):
            if node.escapes or node.expr in needed:
                if node.op == "view":
                    binding = relax.VarBinding(node.expr, reshaped(node.args[0], node.shape))
                elif node.dtype and (value := self.replacement(node)) is not None:
                    binding = relax.VarBinding(node.expr, value)
                for each in (binding, *self._bound[::-1]):
                    needed.update(relax.analysis.free_vars(each.value))
                    bindings.append(each)
                self._bound.clear()
                if isinstance(shape := getattr(node.expr.ty, "shape", None), tvm.ir.Var):
                    needed.add(shape)
        return relax.DataflowBlock(bindings[::-1])


class _Preparation(_Rewriter):
    def replacement(self, node: Node) -> Any:
        if (hoisted := hoisted_gather(node, self.builder, self.bind)) is not None:
            self.notes["a gather of tokens moved before the layers that led to it"] += 1
            return hoisted
        if (joined := joined_heads(node, self.builder, self.bind)) is not None:
            self.notes["q, k and v kept side by side"] += 1
            return joined
        return as_matmul(node, self.on_cpu)


class _Layers(_Rewriter):
    def replacement(self, node: Node) -> Any:
        if kernel := _argmax_kernel(node) or self._kernel(node):
            call = self._call(kernel, node)
            if kernel.axes:
                call = relax.op.permute_dims(call, kernel.axes)
            elif same(kernel.shape, node.shape):
                return call
            return relax.op.reshape(call, list(node.shape))
        if kernels := expert_kernels(node, self.on_cpu, self.bind):
            calls = [self._call(kernel, node) for kernel in kernels]
            return relax.op.reshape(relax.op.concat(calls), list(node.shape))
        if node.op in _HEAVY:
            operands = " and ".join(f"{arg.dtype}{list(arg.shape)}" for arg in node.args[:2])
            self.notes[f"left to TVM: {node.op} of {operands}"] += 1
        return None

    def _kernel(self, node: Node) -> Kernel | None:
        # A float32 result may come from narrower operands.
        for dtype in REALS if node.dtype == "float32" else {node.dtype} & {*REALS}:
            if kernel := (
                attention_kernel(node, dtype)
                or linear_kernel(node, dtype, self.on_cpu)
                or norm_kernel(node, dtype)
                or gate_kernel(node, dtype)
            ):
                return kernel
        return None

    def _call(self, kernel: Kernel, node: Node) -> Any:
        fused = f" ({', '.join(kernel.fused)})" if kernel.fused else ""
        self.notes[f"ropewalk.{kernel.name}{fused}"] += 1
        arguments = [self._argument(argument) for argument in kernel.arguments]
        *rows, features = kernel.shape
        out = relax.TensorType([*rows, features + kernel.padding], node.dtype, node.expr.ty.vdevice)
        call = relax.call_dps_packed(f"ropewalk.{kernel.name}", arguments, out)
        if kernel.padding:
            return relax.op.strided_slice(call, [len(rows)], [0], [features])
        return call

    def _argument(self, value: Any) -> Any:
        if isinstance(value, str):
            return RelaxString(value)
        if isinstance(value, int | float):
            return relax.prim_value(int(value) if isinstance(value, bool) else value)
        return relax.op.null_value() if value is None else value


class _ConstantWeights(_Rewriter):
    """A block's first linear layer promises nothing, so its PDL wait fences off earlier writers."""

    def replacement(self, node: Node) -> Any:
        if _is_linear(node) and node is not next(filter(_is_linear, self.nodes)):
            return with_constant_weights(node, self._is_constant)
        return None

    def _is_constant(self, node: Node) -> bool:
        while node.op in ("view", "memory.view", "item"):
            node = node.args[0]
        if self.writes_in_place:
            return False
        return node.expr in self.parameters or isinstance(node.expr, Constant)


def _is_linear(node: Node) -> bool:
    return (
        node.op == "call_dps_packed"
        and getattr(node.args[0].expr, "global_symbol", "") == "ropewalk.linear"
    )


def _argmax_kernel(root: Node) -> Kernel | None:
    node = root
    while node.op in ("view", "astype") and node.dtype in ("int32", "int64"):
        node = node.args[0]
    if node.op != "argmax" or not root.encloses(node):
        return None
    logits, axis = node.args[0], node.value.attrs.axis
    if not logits.shape or not node.acts_on_last_axis(-1 if axis is None else axis):
        return None
    rows = product(logits.shape[:-1])
    source = next(filter(None, (stored(logits, dtype) for dtype in REALS)), None)
    if not source or (axis is None and not same(rows, 1)):
        return None
    return Kernel("argmax", [as_rows(source)], (rows,))
