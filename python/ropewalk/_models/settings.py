"""Typed access to a config.json that remembers which settings were never asked for."""

import json
import math
import re
from collections.abc import Collection
from typing import Any

from ropewalk._models.errors import UserError

_LARGEST_SIZE = 2**31 - 1

# Keys that plainly cannot change the logits at inference, and so deserve no warning.
_INERT = re.compile(
    r"""
    # provenance and storage
    _.* | (.*_)?version | name | name_or_path | model_name | base_model.* | (torch_)?dtype
    | is_llama_config | auto_map | transformers\.js_config | task_specific_params | custom_pipelines
    | pipeline_tag | library_name | languages? | tags | pad_vocab_size_multiple
    # tokenizers
    | .*_token_(ids?|index) | (bos|eos|pad|unk|sep)_token | tokenizer_.* | chat_template
    | padding_side | model_max_length | max_sequence_length | seq_length | n_ctx | type_vocab_size
    # what people and their tools note about a fine-tune
    | (.*_)?(authors?|comments?|description|licen[sc]e|notes?|remarks?|datasets?|metadata)(_.*)?
    | (.*_)?(created|trained|training|fine_?tun(e|ed|ing)|unsloth|wandb|neftune)(_.*)?
    | (.*_)?(date|timestamp|url|commit|revision|seed|epochs?|learning_rate|batch_size)
    | run_(name|id) | num_steps | global_step | weight_decay
    # training, and the way in which transformers runs
    | .*(dropout|pdrop)(_p|_prob|_rate)? | initializer_range | gradient_checkpointing.*
    | pretraining_tp | use_cache | cache_implementation | return_dict | torchscript | use_bfloat16
    | output_(attentions|hidden_states|past|scores|logits|router_logits|dir) | tf_legacy_loss
    | attn_implementation | (use_)?flash_att(n|ention)(_2)? | reorder_and_upcast_attn | is_decoder
    | chunk_size_feed_forward | tie_encoder_decoder | keys_to_ignore_at_inference
    # other heads
    | id2label | label2id | num_labels | problem_type | summary_.* | predict_special_tokens
    # defaults for sampling and beam search
    | (max|min)_(length|new_tokens) | do_sample | early_stopping | num_beams | num_beam_groups
    | temperature | top_[kp] | (min|typical)_p | num_return_sequences | prefix
    | (diversity|repetition|length|exponential_decay_length)_penalty | bad_words_ids
    | (encoder_)?no_repeat_ngram_size | (begin_)?suppress_tokens | remove_invalid_values
    | return_dict_in_generate
    """,
    re.VERBOSE,
)

# Features that the decoder lacks, which published files mention while switching them off.
_ACCEPTED_WHEN_OFF = frozenset(
    {
        "add_cross_attention",
        "alibi",
        "attention_bias",
        "bias",
        "fusion_config",
        "is_encoder_decoder",
        "kv_sharing_modes",
        "mlp_bias",
        "n_special",
        "num_experts",
        "num_kv_shared_layers",
        "num_local_experts",
        "per_layer_config",
        "pruned_heads",
        "rope_interleaved",
        "use_mrope",
        "use_qk_norm",
        "use_sliding_window",
    }
)


class Settings:
    """The keys of one JSON object. A null counts as absent."""

    def __init__(self, values: dict[str, Any], source: str) -> None:
        self._values = values
        self._source = source
        self._unread = {key for key, value in values.items() if value is not None}
        self.ignored: list[str] = []

    def error(self, message: str) -> UserError:
        return UserError(f"{self._source}: {message}")

    def nested(self, values: dict[str, Any], name: str) -> "Settings":
        inner = Settings(values, f"{self._source}: {name}")
        inner.ignored = self.ignored
        return inner

    def default(self, **values: Any) -> None:
        """Gives a value to each of these keys that has none."""
        self._values = self._values | {k: v for k, v in values.items() if self.peek(k) is None}

    def mentions(self, key: str) -> bool:
        """Whether the key is there at all, if only as null."""
        return key in self._values

    def peek(self, key: str) -> Any:
        """The value, which still counts as unread."""
        return self._values.get(key)

    def get(self, *spellings: str) -> Any:
        self._unread.difference_update(spellings)
        given = [key for key in spellings if self._values.get(key) is not None]
        for key in given[1:]:
            if self._values[key] != self._values[given[0]]:
                raise self.error(f"{self._show(given[0])} contradicts {self._show(key)}")
        return self._values[given[0]] if given else None

    def size(self, *spellings: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(*spellings)
        if value is None:
            if default is None:
                raise self.error(f"{spellings[0]} is missing")
            return default
        if not is_number(value) or value != int(value) or not least <= value <= _LARGEST_SIZE:
            raise self._wrong(spellings, f"a whole number from {least} to {_LARGEST_SIZE}")
        return int(value)

    def positive(self, *spellings: str, default: float) -> float:
        value = self.get(*spellings)
        if value is None:
            return default
        if not is_number(value) or value <= 0:
            raise self._wrong(spellings, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key)
        if value is None:
            return default
        if not isinstance(value, bool):
            raise self._wrong([key], "true or false")
        return value

    def choice(self, key: str, known: Collection[str], default: str) -> str:
        value = self.get(key)
        if value is None:
            return default
        if not isinstance(value, str) or value not in known:
            raise self.error(f"{self._show(key)} is not implemented; known: {', '.join(known)}")
        return value

    def accept(self, key: str, value: Any) -> None:
        """Pass over a key that only restates what the decoder does anyway."""
        if self._values.get(key) == value:
            self._unread.discard(key)

    def positives(self, key: str, count: int) -> list[float]:
        values = self.get(key)
        if values is None:
            raise self.error(f"{key} is missing")
        is_list = isinstance(values, list) and len(values) == count
        if not is_list or not all(is_number(item) and item > 0 for item in values):
            raise self._wrong([key], f"a list of {count} positive numbers")
        return [float(item) for item in values]

    def token_ids(self, key: str) -> tuple[int, ...]:
        value = self.get(key)
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(is_number(item) and item == int(item) for item in ids):
            raise self._wrong([key], "a token id or a list of them")
        return tuple(int(item) for item in ids)

    def finish(self, refused: Collection[str]) -> None:
        """Fail on a key of `refused` that nobody took, and add the other such keys to `ignored`."""
        left = [
            key
            for key in sorted(self._unread)
            if not _INERT.fullmatch(key)
            and not (key in _ACCEPTED_WHEN_OFF and not self._values[key])
        ]
        if wrong := [self._show(key) for key in left if key in refused]:
            raise self.error(f"not implemented: {', '.join(wrong)}")
        self.ignored += [key for key in left if key not in self.ignored]

    def _show(self, key: str) -> str:
        text = json.dumps(self._values[key])
        return f"{key} = {text if len(text) <= 80 else text[:77] + '...'}"

    def _wrong(self, spellings: Collection[str], expected: str) -> UserError:
        key = next(key for key in spellings if self._values.get(key) is not None)
        return self.error(f"{self._show(key)}, but it must be {expected}")


def is_number(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int) and not isinstance(value, bool) and abs(value) < 2**63
