"""A dense float64 model of the paged KV cache, and a way to drive the real one beside it."""

import contextlib
from dataclasses import dataclass, field

import numpy as np
import tvm_ffi
from tvm_ffi import Shape

import reference
import ropewalk
from arrays import normal, rounded, to_tvm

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


def builtin(name):
    """One of TVM's functions on a cache, by the distinctive part of its name."""
    prefixes = "vm.builtin.kv_state_", "vm.builtin.attention_kv_cache_"
    found = (tvm_ffi.get_global_func(prefix + name, allow_missing=True) for prefix in prefixes)
    return next(function for function in found if function is not None)


def empty(shape, dtype, device):
    """Full of NaN, so that an element left unwritten shows."""
    return to_tvm(np.full(shape, np.nan), device, dtype)


class Builtins:
    """KVCache's methods as bare `vm.builtin.*` calls, with no checks."""

    def __init__(self, cache, device):
        self.raw, self._device = cache, device

    @property
    def free_pages(self):
        return builtin("get_num_available_pages")(self.raw)

    def length(self, seq_id):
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
        import tvm

        tvm.device(self._device).sync()
        tree = parents and Shape(tuple(node for nodes in parents for node in nodes))
        builtin("begin_forward")(self.raw, Shape(tuple(seq_ids)), Shape(tuple(lengths)), tree)
        yield
        builtin("end_forward")(self.raw)

    def attention(self, layer, qkv, *, sm_scale, out):
        builtin("attention_with_fused_qkv")(self.raw, layer, sm_scale, qkv, out)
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

    `route` is "handle" for ropewalk.KVCache or "builtins" for TVM's bare functions.
    """

    def __init__(self, device, route="handle", seed=0, raw=None, **settings):
        self.device, self.settings = device, SMALL | settings
        self.dtype = self.settings["dtype"]
        self.rng = np.random.default_rng(seed)
        if raw is None:
            raw = ropewalk.create_paged_kv_cache(device=device, **self.settings)
        self.cache = ropewalk.KVCache(raw) if route == "handle" else Builtins(raw, device)
        kinds = self.settings.get("attn_kind", "mha")
        self.kinds = [kinds] * self.settings["num_layers"] if isinstance(kinds, str) else kinds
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

    def step(self, batch, qkv=None, sm_scale=None, after_layer=None):
        """`batch` gives each sequence its number of new tokens, or the parents of its new nodes.

        `after_layer(layer, q, k, v, expected)` runs inside the step.
        """
        is_tree = any(isinstance(new, list) for new in batch.values())
        parents = list(batch.values()) if is_tree else None
        lengths = [len(new) if is_tree else new for new in batch.values()]
        s = self.settings
        heads, kv_heads = s["num_qo_heads"], s["num_kv_heads"]
        with self.cache.step(list(batch), lengths, parents):
            shape = s["num_layers"], sum(lengths), heads + 2 * kv_heads, s["head_dim"]
            qkv = normal(self.rng, shape, self.dtype) if qkv is None else rounded(qkv, self.dtype)
            q, k, v = np.split(qkv, [heads, heads + kv_heads], axis=2)
            if "mla" in self.kinds:
                v = k
            self._extend(batch, lengths, k, v)
            for layer in range(s["num_layers"]):
                scale = sm_scale or s["head_dim"] ** -0.5 / (layer + 1)
                if "mla" in self.kinds:
                    self._check_mla(layer, batch, lengths, q[layer], k[layer, :, 0], scale)
                    continue
                out = empty(q[layer].shape, self.dtype, self.device)
                self.cache.attention(layer, self.tensor(qkv[layer]), sm_scale=scale, out=out)
                expected = self.expected(layer, batch, lengths, q[layer], scale)
                self.assert_close(out, expected, lengths)
                if after_layer:
                    after_layer(layer, q[layer], k[layer], v[layer], expected)
        for seq_id in batch:
            sequence = self.sequences[seq_id]
            size, sinks = sequence.window or (len(sequence), 0)
            if len(sequence) > size:
                sequence.keep([*range(sinks), *range(len(sequence) - size + sinks, len(sequence))])

    def expected(self, layer, seq_ids, lengths, q, sm_scale, keys="all"):
        """`keys` is "all", "past" or "new"."""
        results = []
        for seq_id, rows in zip(seq_ids, np.split(q, np.cumsum(lengths)[:-1]), strict=True):
            sequence = self.sequences[seq_id]
            positions, visible = sequence.layout(len(rows))
            own = positions[-len(rows) :]
            if self.kinds[layer] == "mha_sliding":
                visible &= own[:, None] - positions < self.settings["layer_sliding_window_size"]
            if keys != "all":
                visible &= (np.arange(len(sequence)) < len(sequence) - len(rows)) == (
                    keys == "past"
                )
            results.append(
                reference.attention(
                    self.rotated(layer, rows, own),
                    self.rotated(layer, sequence.k[layer], positions),
                    sequence.v[layer, ..., : self.settings.get("v_head_dim")],
                    sm_scale=sm_scale,
                    soft_cap=self.settings.get("soft_cap"),
                    mask=visible,
                )
            )
        return reference.concatenate(results)

    def rotated(self, layer, x, positions):
        s = self.settings
        if s.get("rope_mode", "none") == "none":
            return x
        theta, scale = s.get("rope_theta", 1e4), s.get("rope_scale", 1.0)
        scaling = s.get("rope_scaling")
        own_rope = "sliding_rope_theta" in s or "sliding_rope_scale" in s
        if self.kinds[layer] == "mha_sliding" and own_rope:
            theta, scale = s.get("sliding_rope_theta", theta), s.get("sliding_rope_scale", 1.0)
            scaling = None
        return reference.rope(
            x,
            positions,
            rotary_dim=s.get("rotary_dim"),
            theta=theta,
            position_scale=scale,
            scaling=scaling,
            length=s.get("rope_scaling_length", s["max_total_seq_len"]),
        )

    def assert_close(self, out, expected, lengths, lse=None):
        if self.device == "cuda":  # TVM's copy to the host waits only for the default stream
            import torch

            torch.cuda.synchronize()
        # Up to three partial results are stored and merged.
        roundings = 2 + (self.settings.get("rope_mode", "none") != "none")
        starts = np.cumsum([0, *lengths])
        reference.assert_attention_close(
            out, expected, self.dtype, lse=lse, roundings=roundings, q_indptr=starts
        )

    def tensor(self, values):
        return to_tvm(values, self.device, self.dtype)

    def poison_free_pages(self):
        self.cache.add(SCRATCH_ID)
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

    def _extend(self, batch, lengths, k, v):
        for (seq_id, new), end, length in zip(
            batch.items(), np.cumsum(lengths), lengths, strict=True
        ):
            sequence = self.sequences[seq_id]
            rows = slice(end - length, end)
            sequence.k = np.concatenate([sequence.k, k[:, rows].astype(np.float64)], axis=1)
            sequence.v = np.concatenate([sequence.v, v[:, rows].astype(np.float64)], axis=1)
            sequence.tree = sequence.tree + new if isinstance(new, list) else []

    def _check_mla(self, layer, batch, lengths, q, kv, sm_scale):
        self.cache.append_mla(layer, self.tensor(kv))
        is_decode = max(lengths) == 1
        if not is_decode and [len(self.sequences[seq_id]) for seq_id in batch] == lengths:
            return
        out = empty((*q.shape[:2], self.settings["v_head_dim"]), self.dtype, self.device)
        lse = empty(q.shape[:2], "float32", self.device)
        builtin("cross_attention")(self.cache.raw, layer, sm_scale, self.tensor(q), out, lse)
        expected = self.expected(layer, batch, lengths, q, sm_scale, "all" if is_decode else "past")
        self.assert_close(out, expected, lengths, lse)

    def _append_nan(self, seq_id, count):
        s = self.settings
        for done in range(0, count, s["prefill_chunk_size"]):
            tokens = min(s["prefill_chunk_size"], count - done)
            shape = tokens, s["num_qo_heads"] + 2 * s["num_kv_heads"], s["head_dim"]
            with self.cache.step([seq_id], [tokens]):
                if "mla" in self.kinds:
                    latent = empty(shape[::2], self.dtype, self.device)
                    for layer in range(s["num_layers"]):
                        self.cache.append_mla(layer, latent)
                    continue
                qkv = empty(shape, self.dtype, self.device)
                out = empty((tokens, s["num_qo_heads"], s["head_dim"]), self.dtype, self.device)
                for layer in range(s["num_layers"]):
                    self.cache.attention(layer, qkv, sm_scale=1.0, out=out)


def random_tree(rng, size, first=0):
    return [int(rng.integers(-1, node)) for node in range(first, first + size)]


def chain(size, first=0):
    return list(range(first - 1, first + size - 1))
