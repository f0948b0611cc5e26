"""Between text and tokens."""

from collections.abc import Sequence
from pathlib import Path

from ropewalk._models.errors import UserError, import_extra, read_bytes

_CONTEXT_TOKENS = 8


class Tokenizer:
    def __init__(self, path: Path) -> None:
        tokenizers = import_extra("tokenizers")
        if not tokenizers.__version__.startswith("0."):
            raise UserError(
                f"tokenizers {tokenizers.__version__} is not supported; "
                "run: pip install 'ropewalk[models]'"
            )
        content = read_bytes(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"{path} is truncated or not a tokenizer: {error}") from error
        # A file saved after training may ask for these, which would change the prompt.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str) -> list[int]:
        """The tokens of the text as typed, after any start token that the tokenizer adds."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"the prompt is not valid UTF-8 at character {error.start}") from error
        return list(self._tokenizer.encode(text).ids) if text else []

    def continuation(self, prompt: Sequence[int], new: Sequence[int]) -> str:
        """What `new` adds to the text. Alone, some tokenizers would drop its leading space."""
        context = list(prompt[-_CONTEXT_TOKENS:])
        before: str = self._tokenizer.decode(context)
        after: str = self._tokenizer.decode([*context, *new])
        return (
            after[len(before) :] if after.startswith(before) else str(self._tokenizer.decode(new))
        )
