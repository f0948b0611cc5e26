"""Read a Hugging Face checkpoint's safetensors files as the decoder's parameters."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ropewalk._models.config import read_config
from ropewalk._models.errors import UserError, import_extra, read_json_object
from ropewalk._models.parameters import Array, ParameterSpec, parameter_specs, to_stored
from ropewalk._models.settings import Settings
from ropewalk._models.target import Target

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"

_logger = logging.getLogger("ropewalk.models")
_DTYPES = {"F64": "float32", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# What save_pretrained(variant="fp16") writes.
_VARIANT = re.compile(r"model\.(\w+\.safetensors|safetensors\.index\.\w+\.json)")
_BASE_MODEL_PREFIX = re.compile(r"^((transformer|model|gpt_neox|language_model)\.)+")

# Our modules under each family's names. Several names are joined along the outputs.
_LLAMA_NAMES = {
    "embedding": "embed_tokens",
    "attention_norm": "layers.{}.input_layernorm",
    "qkv": "layers.{}.self_attn.q_proj layers.{}.self_attn.k_proj layers.{}.self_attn.v_proj",
    "qk_norm": "layers.{}.self_attn.q_norm layers.{}.self_attn.k_norm",
    "q_norm": "layers.{}.self_attn.q_norm",
    "k_norm": "layers.{}.self_attn.k_norm",
    "output": "layers.{}.self_attn.o_proj",
    "mlp_norm": "layers.{}.post_attention_layernorm",
    "up": "layers.{}.mlp.gate_proj layers.{}.mlp.up_proj",
    "down": "layers.{}.mlp.down_proj",
    "final_norm": "norm",
    "head": "lm_head",
}
_OTHER_NAMES = {
    "gemma3_text": {
        **_LLAMA_NAMES,
        "output_norm": "layers.{}.post_attention_layernorm",
        "mlp_norm": "layers.{}.pre_feedforward_layernorm",
        "down_norm": "layers.{}.post_feedforward_layernorm",
    },
    "gpt2": {
        "embedding": "wte",
        "positions": "wpe",
        "attention_norm": "h.{}.ln_1",
        "qkv": "h.{}.attn.c_attn",
        "output": "h.{}.attn.c_proj",
        "mlp_norm": "h.{}.ln_2",
        "up": "h.{}.mlp.c_fc",
        "down": "h.{}.mlp.c_proj",
        "final_norm": "ln_f",
        "head": "lm_head",
    },
    "gpt_neox": {
        "embedding": "embed_in",
        "attention_norm": "layers.{}.input_layernorm",
        "qkv": "layers.{}.attention.query_key_value",
        "output": "layers.{}.attention.dense",
        "mlp_norm": "layers.{}.post_attention_layernorm",
        "up": "layers.{}.mlp.dense_h_to_4h",
        "down": "layers.{}.mlp.dense_4h_to_h",
        "final_norm": "final_layer_norm",
        "head": "embed_out",
    },
}


def weight_files(folder: Path) -> list[Path]:
    index = _single_file_or_index(folder)
    if index.suffix == ".safetensors":
        return [index]
    shards = read_json_object(index).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in shards.values()
    ):
        raise UserError(f"{index}: weight_map must map tensors to files in the same folder")
    return [folder / name for name in sorted(set(shards.values()))]


def _single_file_or_index(folder: Path) -> Path:
    for name in (SINGLE_FILE, INDEX_FILE):
        if (folder / name).exists():
            return folder / name
    variants = sorted(path.name for path in folder.iterdir() if _VARIANT.fullmatch(path.name))
    if len(variants) == 1:
        return folder / variants[0]
    hint = "; convert the PyTorch files to safetensors" if any(folder.glob("*.bin")) else ""
    if variants:
        hint = f"; keep only one of {', '.join(variants)}"
    raise UserError(f"{folder / SINGLE_FILE} is missing, and so is {INDEX_FILE}{hint}")


def unmerged_adapter(name: Path | str) -> str:
    return (
        f"{name} holds a PEFT adapter ({ADAPTER_CONFIG}), which ropewalk does not apply; "
        "save the result of merge_and_unload() in a new folder"
    )


def _check_adapter(folder: Path) -> None:
    if not (folder / ADAPTER_CONFIG).exists():
        return
    if not any(folder.glob("model*.safetensors*")):
        raise UserError(unmerged_adapter(folder))
    # No file says whether the weights are merged, and merged ones often lie beside their adapter.
    _logger.warning("%s, unless these weights are merged already", unmerged_adapter(folder))


@dataclass(frozen=True)
class _Entry:
    path: Path
    key: str
    dtype: str
    shape: tuple[int, ...]


class Checkpoint:
    """Opening one checks every file and shape, so that a fault shows before anything compiles."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        _check_adapter(folder)
        self.config = read_config(folder / "config.json")
        self.eos_token_ids = _eos_token_ids(folder)
        self._names = _OTHER_NAMES.get(self.config.family, _LLAMA_NAMES)
        self._entries: dict[str, _Entry] = {}
        for path in weight_files(folder):
            with _open(path) as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    view = file.get_slice(key)
                    entry = _Entry(path, key, view.get_dtype(), tuple(view.get_shape()))
                    self._entries[_BASE_MODEL_PREFIX.sub("", key)] = entry
        if self.config.num_layers > len(self._entries):
            raise UserError(f"{folder} has too few tensors for {self.config.num_layers} layers")
        self._settle_tied_embeddings()
        self._sources = {spec: self._find(spec) for spec in parameter_specs(self.config)}
        if ignored := self.config.ignored_keys:
            _logger.warning(
                "Ignoring what transformers does not use for %s in config.json: %s",
                self.config.family,
                " ".join(", ".join(ignored).split()),
            )

    def target(self, device: str, arch: str, dtype: str) -> Target:
        """A float32 CPU model keeps 16-bit matrices as they are: exact, and half the reads."""
        stored = {
            _DTYPES[entry.dtype]
            for spec, entries in self._sources.items()
            for entry in entries
            if spec.is_matrix
        }
        widens = (device, dtype) == ("cpu", "float32") and len(stored) == 1
        weight_dtype = stored.pop() if widens else dtype
        return Target(device, arch, dtype, weight_dtype)

    def parameters(self, target: Target) -> Iterator[tuple[str, Array]]:
        for spec, entries in self._sources.items():
            parts = [_read(entry) for entry in entries] or [np.zeros(spec.shape, np.float32)]
            values = parts[0] if len(parts) == 1 else np.concatenate(parts)
            if self._is_transposed(spec):
                values = values.T
            if self.config.family == "gpt_neox" and ".qkv." in spec.name:
                # GPT-NeoX keeps each head's q, k and v together.
                by_head = values.reshape(self.config.num_heads, 3, -1)
                values = by_head.swapaxes(0, 1).reshape(spec.shape)
            if self.config.rope and self.config.rope.reorder_features and ".qk" in spec.name:
                values = self._even_features_first(spec, values)
            yield spec.name, to_stored(spec, values, target)

    def _even_features_first(self, spec: ParameterSpec, values: Array) -> Array:
        """Reorder the query and key heads of `qkv` or `qk_norm` alike, which keeps every score."""
        config = self.config
        heads = values.reshape(-1, config.head_dim, spec.shape[1] if spec.is_matrix else 1)
        q_and_k, v = np.split(heads, [config.num_heads + config.num_kv_heads])
        order = np.r_[0 : config.head_dim : 2, 1 : config.head_dim : 2]
        return np.concatenate([q_and_k[:, order], v]).reshape(spec.shape)

    def _settle_tied_embeddings(self) -> None:
        """A tied model may store either matrix, or both; transformers unties two that differ."""
        embedding, head = (f"{self._names[name]}.weight" for name in ("embedding", "head"))
        if "lm_head.weight" in self._entries:
            self._entries.setdefault(head, self._entries["lm_head.weight"])
        if not self.config.tied_embeddings or head not in self._entries:
            return
        first, second = (
            self._entries.setdefault(embedding, self._entries[head]),
            self._entries[head],
        )
        if first is not second and not np.array_equal(_read(first), _read(second)):
            self.config = replace(self.config, tied_embeddings=False)

    def _is_transposed(self, spec: ParameterSpec) -> bool:
        """GPT-2's layers store their matrices as `[inputs, outputs]`."""
        return self.config.family == "gpt2" and spec.is_matrix and spec.name.startswith("layers.")

    def _find(self, spec: ParameterSpec) -> list[_Entry]:
        config = self.config
        *layer, module, part = spec.name.split(".")
        if part == "bias" and module.endswith("norm") and not config.norm_bias:
            return []
        keys = [f"{name.format(*layer[1:])}.{part}" for name in self._names[module].split()]
        outputs = [spec.shape[0] // len(keys)] * len(keys)
        if module == "qk_norm":
            outputs = [config.num_heads, config.num_kv_heads]
        elif len(keys) == 3:
            heads = (config.num_heads, config.num_kv_heads, config.num_kv_heads)
            outputs = [count * config.head_dim for count in heads]
        step = -1 if self._is_transposed(spec) else 1
        return [
            self._entry(key, (count, *spec.shape[1:])[::step])
            for key, count in zip(keys, outputs, strict=True)
        ]

    def _entry(self, key: str, shape: tuple[int, ...]) -> _Entry:
        entry = self._entries.get(key)
        if entry is None:
            raise UserError(f"the weights in {self.folder} lack {key}, which config.json calls for")
        if entry.shape != shape:
            raise UserError(
                f"{entry.path}: {entry.key} has shape {list(entry.shape)}, "
                f"but config.json calls for {list(shape)}"
            )
        return _unquantised(entry)


def _unquantised(entry: _Entry) -> _Entry:
    if entry.dtype not in _DTYPES:
        raise UserError(
            f"{entry.path}: {entry.key} is {entry.dtype}; quantised weights are not implemented"
        )
    return entry


def _open(path: Path) -> Any:
    safetensors = import_extra("safetensors")
    if not path.exists():
        raise UserError(f"{path} is missing")
    try:
        return safetensors.safe_open(path, framework="numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{path} is truncated or not a safetensors file: {error}") from error


def _read(entry: _Entry) -> Array:
    with _open(_unquantised(entry).path) as file:
        values: Array = file.get_tensor(entry.key)
    return values


def _eos_token_ids(folder: Path) -> tuple[int, ...]:
    for path in filter(Path.exists, (folder / "generation_config.json", folder / "config.json")):
        values = read_json_object(path)
        for part in values, values.get("text_config"):
            if isinstance(part, dict) and (
                ids := Settings(part, str(path)).token_ids("eos_token_id")
            ):
                return ids
    return ()
