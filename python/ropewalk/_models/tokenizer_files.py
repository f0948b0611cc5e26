"""A checkpoint's tokenizer files as one `tokenizers.Tokenizer`.

Only transformers reads more than tokenizer.json, and it is too heavy a dependency for that.
"""

import logging
from pathlib import Path
from typing import Any

from ropewalk._models.artifact import is_artifact
from ropewalk._models.errors import (
    INSTALL_EXTRA,
    UserError,
    import_extra,
    read_bytes,
    read_json_object,
)
from ropewalk._models.tokenizer_settings import TOKENIZER, TokenizerSettings

GPT2_FILES = ("vocab.json", "merges.txt")

_logger = logging.getLogger("ropewalk.models")


def has_tokenizer(folder: Path) -> bool:
    return (folder / TOKENIZER).exists() or all((folder / name).exists() for name in GPT2_FILES)


def read_tokenizer(folder: Path) -> Any:
    """Give a `tokenizers.Tokenizer` that leaves a prompt whole."""
    tokenizers = import_extra("tokenizers")
    if not tokenizers.__version__.startswith("0."):
        raise UserError(f"tokenizers {tokenizers.__version__} is not supported; {INSTALL_EXTRA}")
    settings = TokenizerSettings(folder)
    tokenizer = _read_stored(folder, settings)
    if not is_artifact(folder):  # A compiled folder's is final, whichever release wrote it.
        _apply_settings(folder, tokenizer, settings)
    # tokenizer.json cannot hold this one.
    tokenizer.encode_special_tokens = bool(settings.values.get("split_special_tokens"))
    # A file saved after training may ask for these.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _read_stored(folder: Path, settings: TokenizerSettings) -> Any:
    tokenizers, path = import_extra("tokenizers"), folder / TOKENIZER
    # Other classes have files of the same names, and split the text by other rules.
    has_older_files = has_tokenizer(folder) and settings.class_name == "GPT2Tokenizer"
    try:
        if path.exists() or not has_older_files:
            return tokenizers.Tokenizer.from_str(read_bytes(path).decode("utf-8-sig"))
        vocabulary, merges = (folder / name for name in GPT2_FILES)
        # The library's own reader trips on a byte order mark.
        lines = read_bytes(merges).decode("utf-8-sig").replace("\r\n", "\n").split("\n")
        pairs = [tuple(x.split(" ")) for x in lines if x and not x.startswith("#version")]
        built = tokenizers.ByteLevelBPETokenizer(read_json_object(vocabulary), pairs)
        return tokenizers.Tokenizer.from_str(built.to_str())
    except UserError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        name = path if path.exists() else f"{folder / GPT2_FILES[0]} or {GPT2_FILES[1]}"
        raise UserError(f"{name} is truncated or not a tokenizer: {error}") from error


def _apply_settings(folder: Path, tokenizer: Any, settings: TokenizerSettings) -> None:
    """The file's rules for splitting text stay, since the model was trained with them."""
    tokenizers, prefixed = import_extra("tokenizers"), settings.values.get("add_prefix_space")
    is_gpt2s = isinstance(tokenizer.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel)
    is_gpt2s &= settings.class_name in ("GPT2Tokenizer", "GPTNeoXTokenizer")
    if is_gpt2s and prefixed is not None:
        tokenizer.pre_tokenizer.add_prefix_space = bool(prefixed)
    _add_tokens(tokenizer, settings)
    # With a tokenizer.json, its post-processor decides.
    start = settings.values.get("bos_token")
    if start and settings.values.get("add_bos_token") and not (folder / TOKENIZER).exists():
        piece = {"id": "start", "ids": [tokenizer.token_to_id(start)], "tokens": [start]}
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="start $A", special_tokens=[piece]
        )


def _add_tokens(tokenizer: Any, settings: TokenizerSettings) -> None:
    """A token that the vocabulary lacks gets the next free id, whatever id it declares."""
    added_token, declared = import_extra("tokenizers").AddedToken, sorted(settings.added.items())
    # Those of tokenizer.json keep their options, which go with its rules.
    tokens = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    for token in (*(token for _, token in declared), *settings.roles.values(), *settings.extras):
        kept = tokens.setdefault(token["content"], added_token(**token))
        if token.get("special"):
            kept.special = True
    tokenizer.add_tokens(list(tokens.values()))
    for index, token in declared:
        if (actual := tokenizer.token_to_id(text := token["content"])) != index:
            _logger.warning("The added token %r has the id %s, not %s", text, actual, index)
            break
