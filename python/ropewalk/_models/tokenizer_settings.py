"""What the files beside tokenizer.json say, merged in the order that transformers gives them."""

from pathlib import Path
from typing import Any

from ropewalk._models.errors import UserError, read_json_object

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_ADDED_TOKENS = "added_tokens.json"
SETTINGS_FILES = (TOKENIZER_CONFIG, _SPECIAL_TOKENS, _ADDED_TOKENS)

# Tokens that the vocabulary lacks get their ids in this order.
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_OPTIONS = ("lstrip", "rstrip", "single_word", "normalized", "special")
_EXTRA, _OLD_EXTRA = "extra_special_tokens", "additional_special_tokens"

# For the roles that the files leave to transformers' class.
_END = "<|endoftext|>"
_DEFAULTS = {
    "GPT2Tokenizer": {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    "GPTNeoXTokenizer": {"bos_token": _END, "eos_token": _END},
    "Qwen2Tokenizer": {"eos_token": _END},
    "CohereTokenizer": {"bos_token": "<BOS_TOKEN>", "eos_token": "<|END_OF_TURN_TOKEN|>"},
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>"},
    "GemmaTokenizer": {"bos_token": "<bos>", "eos_token": "<eos>"},
}
_CLASS_OF_FAMILY = {
    "gpt2": "GPT2Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "cohere": "CohereTokenizer",
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
}

Token = dict[str, Any]  # The arguments of a `tokenizers.AddedToken`.


def optional_json(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.exists() else {}


class TokenizerSettings:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        own = optional_json(folder / TOKENIZER_CONFIG)
        config = optional_json(folder / "config.json")
        declared = own.get("tokenizer_class") or config.get("tokenizer_class")
        usual = _CLASS_OF_FAMILY.get(str(config.get("model_type")))
        self.class_name = str(declared or usual).removesuffix("Fast")
        # This list took the place of the two older files, which count only without it.
        self.lists_tokens = own.get("added_tokens_decoder") is not None
        older = {} if self.lists_tokens else optional_json(folder / _SPECIAL_TOKENS)
        self.values: dict[str, Any] = _DEFAULTS.get(self.class_name, {}) | own | older

        self.roles = self._read_roles(own, older)
        self.values |= {role: token["content"] for role, token in self.roles.items()}
        self.extras = self._read_extras(own, older)
        self.added = self._read_added()  # by their declared ids

    def beyond_tokenizer_json(self) -> dict[str, Any]:
        """What a compiled folder needs in its tokenizer_config.json."""
        tokens = {role: token["content"] for role, token in self.roles.items()}
        kept = {role: text for role, text in tokens.items() if role.endswith("_token")}
        if others := {role: text for role, text in tokens.items() if role not in kept}:
            kept[_EXTRA] = others
        flags = ("split_special_tokens", "sanitize_control_tokens")
        return kept | {flag: True for flag in flags if self.values.get(flag)}

    def _read_roles(self, own: dict[str, Any], older: dict[str, Any]) -> dict[str, Token]:
        def of_the_model(values: dict[str, Any], kind: Any) -> dict[str, Any]:
            keys = (key for key in values if key.endswith("_token") and key not in _ROLES)
            return {key: values[key] for key in keys if isinstance(values[key], kind)}

        named = of_the_model(own, str)
        for table in (own.get(_EXTRA), older.get(_EXTRA)):
            named |= table if isinstance(table, dict) else {}
        roles = {role: self.values.get(role) for role in _ROLES}
        rest = {k: v for k, v in of_the_model(self.values, str | dict).items() if k not in named}
        roles |= {k: v for k, v in rest.items() if isinstance(v, str) or "content" in v} | named
        return {role: self._token(role, value) for role, value in roles.items() if value}

    def _read_extras(self, own: dict[str, Any], older: dict[str, Any]) -> list[Token]:
        lists = [own.get(_EXTRA), own.get(_OLD_EXTRA), older.get(_EXTRA)]
        if _OLD_EXTRA not in own and not any(isinstance(each, list) for each in lists):
            lists = [older.get(_OLD_EXTRA)]
        return [self._token(_EXTRA, x) for each in lists if isinstance(each, list) for x in each]

    def _read_added(self) -> dict[int, Token]:
        where = "added_tokens_decoder" if self.lists_tokens else _ADDED_TOKENS
        usual = (token for role, token in self.roles.items() if role in _ROLES)
        special = {token["content"] for token in (*usual, *self.extras)}
        try:
            if self.lists_tokens:
                listed = self.values[where].items()
                return {int(index): self._token(where, x, special=False) for index, x in listed}
            return {
                int(index): {
                    "content": text,
                    "special": text in special,
                    "normalized": text not in special,
                }
                for text, index in optional_json(self._folder / where).items()
            }
        except (AttributeError, TypeError, ValueError) as error:
            raise UserError(f"{self._folder}: {where} must pair tokens with ids") from error

    def _token(self, key: str, value: Any, special: bool = True) -> Token:
        given = value if isinstance(value, dict) else {"content": value}
        options = {name: given[name] for name in _OPTIONS if given.get(name) is not None}
        if not isinstance(given.get("content"), str) or not all(
            isinstance(option, bool) for option in options.values()
        ):
            raise UserError(f"{self._folder}: {value!r} in {key} is not a token")
        return {"content": given["content"], **options, **({"special": True} if special else {})}
