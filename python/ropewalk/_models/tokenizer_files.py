"""A checkpoint's tokenizer as one tokenizer.json, which older GPT-2 checkpoints lack."""

from pathlib import Path
from typing import Any

from ropewalk._models.errors import (
    INSTALL_EXTRA,
    UserError,
    import_extra,
    read_bytes,
    read_json_object,
)

TOKENIZER = "tokenizer.json"
GPT2_FILES = ("vocab.json", "merges.txt")
GPT2_SETTINGS = ("special_tokens_map.json", "tokenizer_config.json", "added_tokens.json")

_END_OF_TEXT = "<|endoftext|>"
_TOKEN_OPTIONS = ("lstrip", "rstrip", "single_word", "normalized", "special")


def has_tokenizer(folder: Path) -> bool:
    return (folder / TOKENIZER).exists() or all((folder / name).exists() for name in GPT2_FILES)


def read_tokenizer(folder: Path) -> Any:
    """Give a `tokenizers.Tokenizer` that leaves a prompt whole."""
    tokenizers = import_extra("tokenizers")
    if not tokenizers.__version__.startswith("0."):
        raise UserError(f"tokenizers {tokenizers.__version__} is not supported; {INSTALL_EXTRA}")
    path = folder / TOKENIZER
    try:
        if not path.exists() and has_tokenizer(folder):
            return _from_gpt2_files(tokenizers, folder)
        tokenizer = tokenizers.Tokenizer.from_str(read_bytes(path).decode("utf-8-sig"))
    except UserError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        name = path if path.exists() else f"{folder / GPT2_FILES[0]} or {GPT2_FILES[1]}"
        raise UserError(f"{name} is truncated or not a tokenizer: {error}") from error
    # A file saved after training may ask for these.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _from_gpt2_files(tokenizers: Any, folder: Path) -> Any:
    """`tokenizers` builds GPT-2's tokenizer, but does not read the files that add tokens to it.

    Only transformers does, and it is too heavy a dependency for that.
    """
    config, special, options, added = (
        read_json_object(folder / name) if (folder / name).exists() else {}
        for name in ("config.json", *GPT2_SETTINGS)
    )
    # Other families have files of the same names, and split the text by other rules.
    kind = options.get("tokenizer_class") or config.get("tokenizer_class")
    if (kind or config.get("model_type")) not in ("gpt2", "GPT2Tokenizer", "GPT2TokenizerFast"):
        raise UserError(f"{folder / TOKENIZER} is missing")
    vocabulary, merges = (folder / name for name in GPT2_FILES)
    # The library's own reader trips on a byte order mark.
    lines = read_bytes(merges).decode("utf-8-sig").replace("\r\n", "\n").split("\n")
    pairs = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
    tokenizer = tokenizers.ByteLevelBPETokenizer(
        read_json_object(vocabulary), pairs, add_prefix_space=bool(options.get("add_prefix_space"))
    )

    roles = {"bos_token": _END_OF_TEXT, "eos_token": _END_OF_TEXT, **special, **options}
    marked = [value for key, value in roles.items() if key.endswith("_token")]
    marked += roles.get("additional_special_tokens") or []
    specials = {_content(token) for token in marked if isinstance(token, str | dict)}
    tokens: dict[int, Any] = {index: {"content": text} for text, index in added.items()}
    tokens |= {int(key): value for key, value in options.get("added_tokens_decoder", {}).items()}
    for text in specials:
        if (index := tokenizer.token_to_id(text)) is not None:
            tokens.setdefault(index, {"content": text})
    for index, token in sorted(tokens.items()):
        text = token["content"]
        flags = {key: token[key] for key in _TOKEN_OPTIONS if key in token}
        flags.setdefault("special", text in specials)
        tokenizer.add_tokens([tokenizers.AddedToken(text, **flags)])
        if tokenizer.token_to_id(text) != index:
            raise UserError(f"{folder}: the added token {text!r} cannot have the id {index}")
    if options.get("add_bos_token"):
        start = _content(roles["bos_token"])
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single=[start, "$A"], special_tokens=[(start, tokenizer.token_to_id(start))]
        )
    return tokenizers.Tokenizer.from_str(tokenizer.to_str())


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])
