"""What transformers' tokenizer classes add to a checkpoint's files, and which one it picks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ropewalk._models.errors import import_extra

_END = "<|endoftext|>"
_SPACE = "\u2581"
# Qwen's published rule for words.
_QWEN_WORDS = "|".join(
    [
        r"(?i:'(?:[stmd]|re|ve|ll))",
        r"[^\r\n\p{L}\p{N}]?\p{L}+",
        r"\p{N}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


@dataclass(frozen=True)
class TokenizerClass:
    """It takes the vocabulary, merges and start token from the files, and brings its own rules."""

    set_rules: Callable[[Any, dict[str, Any]], None]  # given the tokenizer and its settings
    tokens: dict[str, str]  # for the roles that the files leave out
    reads_vocab_json: bool = False
    drops_start_token: bool = False  # that of tokenizer.json
    resets_roles: bool = False  # Their tokens lose options such as lstrip.
    resets_extras: bool = False  # So do the other special tokens.


def _set_bpe(tokenizer: Any, *, byte_fallback: bool, unknown: str | None = None) -> None:
    model = tokenizer.model
    model.dropout = model.continuing_subword_prefix = model.end_of_word_suffix = None
    model.byte_fallback = model.fuse_unk = byte_fallback
    model.unk_token, model.ignore_merges = unknown, False


def _gpt2(tokenizer: Any, settings: dict[str, Any], *first: Any, use_regex: bool = True) -> None:
    library = import_extra("tokenizers")
    _set_bpe(tokenizer, byte_fallback=False)
    to_bytes = library.pre_tokenizers.ByteLevel(
        add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=use_regex
    )
    tokenizer.pre_tokenizer = library.pre_tokenizers.Sequence([*first, to_bytes])
    tokenizer.decoder = library.decoders.ByteLevel()


def _neox(tokenizer: Any, settings: dict[str, Any], *first: Any, use_regex: bool = True) -> None:
    _gpt2(tokenizer, settings, *first, use_regex=use_regex)
    tokenizer.normalizer = import_extra("tokenizers").normalizers.NFC()


def _cohere(tokenizer: Any, settings: dict[str, Any]) -> None:
    digits = import_extra("tokenizers").pre_tokenizers.Digits(individual_digits=True)
    _neox(tokenizer, settings, digits)


def _qwen(tokenizer: Any, settings: dict[str, Any]) -> None:
    library = import_extra("tokenizers")
    words = library.pre_tokenizers.Split(library.Regex(_QWEN_WORDS), "isolated")
    _neox(tokenizer, settings, words, use_regex=False)


def _set_piece_decoder(tokenizer: Any, *, strip: bool) -> None:
    decoders = import_extra("tokenizers").decoders
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)] if strip else steps)


def _llama(tokenizer: Any, settings: dict[str, Any]) -> None:
    _set_bpe(tokenizer, byte_fallback=True)
    prefixed = settings.get("add_prefix_space") in (None, True)
    # The legacy rule also puts a space after each special token.
    scheme = ("always" if settings.get("legacy") else "first") if prefixed else "never"
    pre_tokenizers = import_extra("tokenizers").pre_tokenizers
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    _set_piece_decoder(tokenizer, strip=prefixed)


def _gemma(tokenizer: Any, settings: dict[str, Any]) -> None:
    _set_bpe(tokenizer, byte_fallback=True, unknown=settings.get("unk_token"))
    tokenizer.normalizer = import_extra("tokenizers").normalizers.Replace(" ", _SPACE)
    _set_piece_decoder(tokenizer, strip=False)


def _roles(**tokens: str) -> dict[str, str]:
    return {f"{role}_token": text for role, text in tokens.items()}


CLASSES = {
    "GPT2Tokenizer": TokenizerClass(
        _gpt2, _roles(bos=_END, eos=_END, unk=_END), reads_vocab_json=True
    ),
    "GPTNeoXTokenizer": TokenizerClass(
        _neox,
        _roles(bos=_END, eos=_END, unk=_END, pad="<|padding|>"),
        reads_vocab_json=True,
        drops_start_token=True,
    ),
    "Qwen2Tokenizer": TokenizerClass(
        _qwen,
        _roles(eos=_END, unk=_END, pad=_END),
        reads_vocab_json=True,
        resets_roles=True,
        resets_extras=True,
    ),
    "CohereTokenizer": TokenizerClass(
        _cohere,
        _roles(bos="<BOS_TOKEN>", eos="<|END_OF_TURN_TOKEN|>", unk="<UNK>", sep="<SEP>")
        | _roles(pad="<PAD>", cls="<CLS>", mask="<MASK_TOKEN>"),
        resets_extras=True,
    ),
    "LlamaTokenizer": TokenizerClass(_llama, _roles(bos="<s>", eos="</s>", unk="<unk>")),
    "GemmaTokenizer": TokenizerClass(
        _gemma, _roles(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
    ),
}
_OF_FAMILY = {
    "gpt2": "GPT2Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "cohere": "CohereTokenizer",
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
}
_PLAIN = ("PreTrainedTokenizer", "TokenizersBackend", "PythonBackend")


def class_name(
    config: dict[str, Any], settings: dict[str, Any], is_byte_level: Callable[[], bool]
) -> str | None:
    """None where tokenizer.json's own rules hold."""
    family = str(config.get("model_type"))
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    # Many checkpoints of these families declare a wrong class, so transformers never follows it.
    if not declared or family in ("qwen2", "mistral", "ministral"):
        return _OF_FAMILY.get(family)
    name = str(declared).removesuffix("Fast")
    return None if name in _PLAIN or (name == "LlamaTokenizer" and is_byte_level()) else name
