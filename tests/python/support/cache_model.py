"""A dense float64 model of the paged KV cache, and a way to drive the real one beside it."""

import contextlib
import functools
from dataclasses import dataclass, field

import numpy as np
import tvm_ffi
from tvm_ffi import Shape

import reference
import ropewalk
from arrays import LARGEST_FP8, normal, rounded, to_tvm

SMALL = {
    "num_layers": 2,
    "num_qo_heads": 4,
    "num_kv_heads": 2,
    "head_dim": 16,
    "dtype": "float32",
    "max_batch_size": 8,
    "max_total_seq_len": 512,
    "prefill_chunk_size": 128,
    "page_size": 16,
}
SCRATCH_ID = 10**6
GET_LENGTH = "vm.builtin.attention_kv_cache_get_sequence_length"


def builtin(name):
    """One of TVM's functions on a cache, by the distinctive part of its name."""
    prefixes = "vm.builtin.kv_state_", "vm.builtin.attention_kv_cache_"
    found = (tvm_ffi.get_global_func(prefix + name, allow_missing=True) for prefix in prefixes)
    return next(function for function in found if function is not None)


def is_ours(cache):
    """Whether ropewalk manages the pages."""
    try:
        return "end" in tvm_ffi.get_global_func("ropewalk._open_cache")(cache)
    except TypeError:
        return False


def keep_the_gpu_busy(device):
    if device == "cuda":
        import torch

        torch.cuda._sleep(100_000_000)  # clock cycles, on the current stream


def empty(shape, dtype, device):
    """Full of NaN, so that an element left unwritten shows."""
    return to_tvm(np.full(shape, np.nan), device, dtype)


class Builtins:
    """KVCache's methods as bare `vm.builtin.*` calls, with no checks."""

    def __init__(self, cache, device):
        self.raw, self._device = cache, device
        self._waits = not is_ours(cache)  # TVM overwrites index arrays that are in use

    @property
    def free_pages(self):
        return builtin("get_num_available_pages")(self.raw)

    def length(self, seq_id):
        if tvm_ffi.get_global_func(GET_LENGTH, allow_missing=True) is None:  # TVM 0.26
            return ropewalk.KVCache(self.raw).length(seq_id)
        return builtin("get_sequence_length")(self.raw, seq_id)

    def add(self, seq_id):
        builtin("add_sequence")(self.raw, seq_id)

    def fork(self, parent, child, position=None):
        builtin("fork_sequence")(self.raw, parent, child, -1 if position is None else position)

    def pop(self, seq_id, count):
        builtin("popn")(self.raw, seq_id, count)

    def remove(self, seq_id):
        builtin("remove_sequence")(self.raw, seq_id)

    def window(self, seq_id, size, sinks=0):
        builtin("enable_sliding_window_for_seq")(self.raw, seq_id, size, sinks)

    def commit(self, leaves):
        commit = builtin("commit_accepted_token_tree_nodes")
        commit(self.raw, Shape(tuple(leaves)), Shape(tuple(leaves.values())))

    @contextlib.contextmanager
    def step(self, seq_ids, lengths, parents=None):
        if self._waits:
            import tvm

            tvm.device(self._device).sync()
        tree = parents and Shape(tuple(node for nodes in parents for node in nodes))
        builtin("begin_forward")(self.raw, Shape(tuple(seq_ids)), Shape(tuple(lengths)), tree)
        yield
        builtin("end_forward")(self.raw)

    def attention(self, layer, qkv, *, sm_scale, out, sinks=None):
        if sinks is None:
            builtin("attention_with_fused_qkv")(self.raw, layer, sm_scale, qkv, out)
        else:
            attend = tvm_ffi.get_global_func("ropewalk.attention_with_fused_qkv")
            attend(self.raw, layer, sm_scale, qkv, sinks, out)
        return out

    def append_mla(self, layer, kv):
        builtin("append_mla_kv")(self.raw, layer, kv)


@dataclass
class DenseSequence:
    k: np.ndarray  # [layers, tokens, heads, features], not rotated
    v: np.ndarray
    window: tuple | None = None  # size and sinks
    tree: list = field(default_factory=list)  # the parents of the last tokens, until a commit

    def __len__(self):
        return self.k.shape[1]

    def keep(self, tokens):
        self.k, self.v = self.k[:, tokens], self.v[:, tokens]

    def slide(self):
        size, sinks = self.window or (len(self), 0)
        if len(self) > size and not self.tree:
            self.keep([*range(sinks), *range(len(self) - size + sinks, len(self))])

    def path(self, node):
        return [] if node < 0 else [*self.path(self.tree[node]), node]

    def layout(self, rows):
        """The position of each token, and which tokens the last `rows` may see."""
        positions = np.arange(len(self))
        visible = reference.visible_keys(rows, len(self))
        base = len(self) - len(self.tree)
        for node in range(len(self.tree)):
            path = self.path(node)
            positions[base + node] = base + len(path) - 1
            if (row := node - len(self.tree) + rows) >= 0:
                visible[row, base:] = np.isin(np.arange(len(self.tree)), path)
        return positions, visible


class CheckedCache:
    """Does everything to the real cache and then to the model, and compares each result.

    `route` is "handle" for ropewalk.KVCache or "builtins" for TVM's bare functions. A layer's own
    heads and head size must not exceed the cache's. `sinks` gives each layer learned sinks.
    """

    def __init__(self, device, route="handle", seed=0, raw=None, sinks=False, **settings):
        self.device, self.settings = device, SMALL | settings
        self.dtype = self.settings["dtype"]
        self.rng = np.random.default_rng(seed)
        if raw is None:
            raw = ropewalk.create_paged_kv_cache(device=device, **self.settings)
        self.cache = ropewalk.KVCache(raw) if route == "handle" else Builtins(raw, device)
        kinds = self.settings.get("attn_kind", "mha")
        self.kinds = [kinds] * self.settings["num_layers"] if isinstance(kinds, str) else kinds
        self.layers = [self._layer_settings(layer) for layer in range(len(self.kinds))]
        shapes = [layer["num_qo_heads"] for layer in self.layers]
        self.sinks = [normal(self.rng, heads, "float32") if sinks else None for heads in shapes]
        self.sequences = {}
        self.total_pages = self.cache.free_pages
        self.poison_free_pages()

    def add(self, *seq_ids):
        s = self.settings
        nothing = np.zeros((s["num_layers"], 0, s["num_kv_heads"], s["head_dim"]))
        for seq_id in seq_ids:
            self.cache.add(seq_id)
            self.sequences[seq_id] = DenseSequence(nothing, nothing)

    def start(self, seq_id, length):
        self.add(seq_id)
        chunk = self.settings["prefill_chunk_size"]
        for done in range(0, length, chunk):
            self.step({seq_id: min(chunk, length - done)})

    def fork(self, parent, child, position=None):
        self.cache.fork(parent, child, position)
        source = self.sequences[parent]
        self.sequences[child] = DenseSequence(source.k[:, :position], source.v[:, :position])

    def pop(self, seq_id, count):
        self.cache.pop(seq_id, count)
        self.sequences[seq_id].keep(slice(len(self.sequences[seq_id]) - count))

    def remove(self, seq_id):
        self.cache.remove(seq_id)
        del self.sequences[seq_id]

    def window(self, seq_id, size, sinks=0):
        self.cache.window(seq_id, size, sinks)
        self.sequences[seq_id].window = size, sinks

    def commit(self, leaves):
        self.cache.commit(leaves)
        for seq_id, leaf in leaves.items():
            sequence = self.sequences[seq_id]
            base = len(sequence) - len(sequence.tree)
            sequence.keep([*range(base), *(base + node for node in sequence.path(leaf))])
            sequence.tree = []
            sequence.slide()

    def step(self, batch, qkv=None, sm_scale=None, after_layer=None):
        """`batch` gives each sequence its number of new tokens, or the parents of its new nodes.

        `after_layer(layer, q, k, v, expected)` runs inside the step.
        """
        lengths, parents = lengths_and_parents(batch)
        with self.cache.step(list(batch), lengths, parents):
            drawn = self.draw(sum(lengths), qkv)
            self.extend(batch, drawn)
            for layer, settings in enumerate(self.layers):
                scale = sm_scale or settings["head_dim"] ** -0.5 / (layer + 1)
                q, k, v = self.inputs(layer, drawn)
                out = self.prepare(layer, q, k, v, scale)()
                if "mla" in self.kinds:
                    self._check_mla(layer, batch, lengths, q, scale)
                    continue
                expected = self.expected(layer, batch, lengths, q, scale, sinks=self.sinks[layer])
                self.assert_close(out, expected, lengths)
                if after_layer:
                    after_layer(layer, q, k, v, expected)
        for seq_id in batch:
            self.sequences[seq_id].slide()

    def draw(self, tokens, qkv=None):
        """The q, k and v of all layers, as wide as the cache's own settings."""
        s = self.settings
        heads, kv_heads = s["num_qo_heads"], s["num_kv_heads"]
        shape = s["num_layers"], tokens, heads + 2 * kv_heads, s["head_dim"]
        qkv = normal(self.rng, shape, self.dtype) if qkv is None else rounded(qkv, self.dtype)
        q, k, v = np.split(qkv, [heads, heads + kv_heads], axis=2)
        return q, k, k if "mla" in self.kinds else v

    def inputs(self, layer, drawn):
        s = self.layers[layer]
        heads = s["num_qo_heads"], s["num_kv_heads"], s["num_kv_heads"]
        return [x[layer, :, :n, : s["head_dim"]] for x, n in zip(drawn, heads, strict=True)]

    def prepare(self, layer, q, k, v, sm_scale):
        """The call that stores a layer, with its tensors ready."""
        if "mla" in self.kinds:
            return functools.partial(self.cache.append_mla, layer, self.tensor(k[:, 0]))
        qkv, sinks = self.tensor(np.concatenate([q, k, v], axis=1)), self.sinks[layer]
        out = empty(q.shape, self.dtype, self.device)
        sinks = None if sinks is None else to_tvm(sinks, self.device)
        attend = self.cache.attention
        return functools.partial(attend, layer, qkv, sm_scale=sm_scale, out=out, sinks=sinks)

    def extend(self, batch, drawn):
        """Adds a step's tokens to the model alone."""
        lengths, parents = lengths_and_parents(batch)
        k, v = (np.split(x.astype(np.float64), np.cumsum(lengths), axis=1) for x in drawn[1:])
        for index, seq_id in enumerate(batch):
            sequence = self.sequences[seq_id]
            sequence.k = np.concatenate([sequence.k, k[index]], axis=1)
            sequence.v = np.concatenate([sequence.v, v[index]], axis=1)
            sequence.tree = sequence.tree + parents[index] if parents else []

    def expected(self, layer, seq_ids, lengths, q, sm_scale, keys="all", sinks=None):
        """`keys` is "all", "past" or "new"."""
        results, s = [], self.layers[layer]
        for seq_id, rows in zip(seq_ids, np.split(q, np.cumsum(lengths)[:-1]), strict=True):
            sequence = self.sequences[seq_id]
            positions, visible = sequence.layout(len(rows))
            own = positions[-len(rows) :]
            if s.get("window"):
                visible &= own[:, None] - positions < s["window"]
            if s.get("chunk"):
                visible &= own[:, None] // s["chunk"] == positions // s["chunk"]
            if keys != "all":
                is_past = np.arange(len(sequence)) < len(sequence) - len(rows)
                visible &= is_past == (keys == "past")
            _, k, v = self.inputs(layer, (sequence.k, sequence.k, sequence.v))
            k, v = self.rotated(layer, k, positions), v[..., : s.get("v_head_dim")]
            if s.get("kv_dtype") in LARGEST_FP8 and keys != "new":
                k_scale = s.get("k_scale", 1)
                v_scale = s.get("v_scale", k_scale if "mla" in self.kinds else 1)
                k, v = (
                    through_fp8(k, k_scale, s["kv_dtype"]),
                    through_fp8(v, v_scale, s["kv_dtype"]),
                )
            results.append(
                reference.attention(
                    self.rotated(layer, rows, own),
                    k,
                    v,
                    sm_scale=s.get("sm_scale", sm_scale) * s.get("attn_score_scaling_factor", 1),
                    soft_cap=s.get("soft_cap"),
                    sinks=sinks,
                    mask=visible,
                )
            )
        return reference.concatenate(results)

    def rotated(self, layer, x, positions):
        s = self.layers[layer]
        if s.get("rope_mode", "none") == "none":
            return x
        return reference.rope(
            x,
            positions,
            rotary_dim=s.get("rotary_dim"),
            theta=s.get("rope_theta", 1e4),
            position_scale=s.get("rope_scale", 1.0),
            scaling=s.get("rope_scaling"),
            length=s.get("rope_scaling_length", s["max_total_seq_len"]),
        )

    def assert_close(self, out, expected, lengths, lse=None):
        if self.device == "cuda":  # TVM's copy to the host waits only for the default stream
            import torch

            torch.cuda.synchronize()
        # Partial results are stored and merged: of a shared prefix, and on TVM's manager.
        roundings = 2 + any(layer.get("rope_mode", "none") != "none" for layer in self.layers)
        starts = np.cumsum([0, *lengths])
        reference.assert_attention_close(
            out, expected, self.dtype, lse=lse, roundings=roundings, q_indptr=starts
        )

    def tensor(self, values):
        return to_tvm(values, self.device, self.dtype)

    def poison_free_pages(self):
        self.cache.add(SCRATCH_ID)
        with contextlib.suppress(ropewalk.CacheFullError):  # a sliding pool may fill first
            self._append_nan(SCRATCH_ID, self.cache.free_pages * self.settings["page_size"])
        self.cache.remove(SCRATCH_ID)

    def poison_last_page(self, seq_id):
        """Not under a window."""
        unused = -len(self.sequences[seq_id]) % self.settings["page_size"]
        self._append_nan(seq_id, unused)
        self.cache.pop(seq_id, unused)

    def check_everything(self):
        """Every sequence has its length and, where a page is left for it, decodes right."""
        for seq_id, sequence in self.sequences.items():
            assert self.cache.length(seq_id) == len(sequence)
            if self.cache.free_pages:
                self.step({seq_id: 1})

    def check_no_leak(self):
        for seq_id in list(self.sequences):
            self.remove(seq_id)
        assert self.cache.free_pages == self.total_pages
        assert builtin("empty")(self.cache.raw)

    def _layer_settings(self, layer):
        s = dict(self.settings)
        if self.kinds[layer] == "mha_sliding":
            s["window"] = s["layer_sliding_window_size"]
            if "sliding_rope_theta" in s or "sliding_rope_scale" in s:
                s["rope_theta"] = s.get("sliding_rope_theta", s.get("rope_theta", 1e4))
                s |= {"rope_scale": s.get("sliding_rope_scale", 1.0), "rope_scaling": None}
        return s | (s["layers"][layer] if "layers" in s else {})

    def _check_mla(self, layer, batch, lengths, q, sm_scale):
        sequences = [self.sequences[seq_id] for seq_id in batch]
        grows = any(len(s.tree) > length for s, length in zip(sequences, lengths, strict=True))
        keys = "all" if grows or max(lengths) == 1 else "past"
        is_first = keys == "past" and list(map(len, sequences)) == lengths
        if is_first and self.settings.get("manager") == "tvm":  # which writes nothing then
            return
        out = empty((*q.shape[:2], self.settings["v_head_dim"]), self.dtype, self.device)
        lse = empty(q.shape[:2], "float32", self.device)
        builtin("cross_attention")(self.cache.raw, layer, sm_scale, self.tensor(q), out, lse)
        self.assert_close(
            out, self.expected(layer, batch, lengths, q, sm_scale, keys), lengths, lse
        )

    def _append_nan(self, seq_id, count):
        s = self.settings
        for done in range(0, count, s["prefill_chunk_size"]):
            tokens = min(s["prefill_chunk_size"], count - done)
            shape = s["num_layers"], tokens, s["num_qo_heads"] + 2 * s["num_kv_heads"]
            drawn = self.draw(tokens, np.full((*shape, s["head_dim"]), np.nan))
            with self.cache.step([seq_id], [tokens]):
                for layer in range(s["num_layers"]):
                    self.prepare(layer, *self.inputs(layer, drawn), 1.0)()


def lengths_and_parents(batch):
    if any(isinstance(new, list) for new in batch.values()):
        return [len(new) for new in batch.values()], list(batch.values())
    return list(batch.values()), None


def through_fp8(values, scale, dtype):
    """Exact for unrotated values and a scale that is a power of two."""
    scale = np.reshape(scale, (-1, 1))
    return rounded(values / scale, dtype).astype(np.float64) * scale


def random_tree(rng, size, first=0):
    return [int(rng.integers(-1, node)) for node in range(first, first + size)]


def chain(size, first=0):
    return list(range(first - 1, first + size - 1))
