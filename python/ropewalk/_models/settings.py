"""Typed access to a config.json that remembers which settings were never asked for."""

import json
import math
import re
from collections.abc import Collection
from typing import Any

from ropewalk._models.errors import UserError

_LARGEST_SIZE = 2**31 - 1

# Keys that cannot change the logits of a causal language model at inference.
_INERT = re.compile(
    r"""
    _.* | .*_version | .*_token_id | .*(dropout|pdrop)(_prob)? | unsloth.* | summary_.*
    # provenance and storage
    | name_or_path | model_name | (torch_)?dtype | tokenizer_class | is_llama_config | auto_map
    | transformers\.js_config | task_specific_params | finetuning_task | model_max_length | n_ctx
    | max_sequence_length | attn_implementation | use_flash_attn | use_flash_attention_2
    | authors? | comments? | description | license | notes? | remarks?
    # training, and the way in which transformers runs
    | initializer_range | gradient_checkpointing | pretraining_tp | use_cache | return_dict
    | output_.* | torchscript | use_bfloat16 | tf_legacy_loss | chunk_size_feed_forward
    | reorder_and_upcast_attn | is_decoder | tie_encoder_decoder | cache_implementation
    | predict_special_tokens | pad_vocab_size_multiple
    # other heads
    | id2label | label2id | num_labels | problem_type
    # defaults for sampling and beam search
    | (max|min)_length | do_sample | early_stopping | num_beams | num_beam_groups | temperature
    | top_[kp] | typical_p | (diversity|repetition|length|exponential_decay_length)_penalty
    | (encoder_)?no_repeat_ngram_size | bad_words_ids | num_return_sequences | prefix
    | (begin_)?suppress_tokens | remove_invalid_values | return_dict_in_generate
    """,
    re.VERBOSE,
)

# Features that the decoder lacks, which published files mention while switching them off.
_ACCEPTED_WHEN_OFF = frozenset(
    {
        "add_cross_attention",
        "alibi",
        "attention_bias",
        "is_encoder_decoder",
        "mlp_bias",
        "n_special",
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

    def error(self, message: str) -> UserError:
        return UserError(f"{self._source}: {message}")

    def nested(self, values: dict[str, Any], name: str) -> "Settings":
        return Settings(values, f"{self._source}: {name}")

    def mentions(self, key: str) -> bool:
        """Whether the key is there at all, if only as null."""
        return key in self._values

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

    def token_ids(self, key: str) -> tuple[int, ...]:
        value = self.get(key)
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(is_number(item) and item == int(item) for item in ids):
            raise self._wrong([key], "a token id or a list of them")
        return tuple(int(item) for item in ids)

    def refuse_unread(self) -> None:
        """Fail on a setting that might matter and that nobody took."""
        unknown = [
            self._show(key)
            for key in sorted(self._unread)
            if not _INERT.fullmatch(key)
            and not (key in _ACCEPTED_WHEN_OFF and not self._values[key])
        ]
        if unknown:
            raise self.error(
                f"not implemented: {', '.join(unknown)} (delete a key only if it has no effect)"
            )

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
