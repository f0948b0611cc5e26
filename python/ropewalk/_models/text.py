"""Between text and tokens."""

from collections.abc import Sequence
from pathlib import Path

from ropewalk._models.errors import UserError
from ropewalk._models.tokenizer_files import read_tokenizer

_CONTEXT_TOKENS = 8


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = read_tokenizer(folder)

    def encode(self, text: str) -> list[int]:
        """The tokens of the text as typed, after any start token that the tokenizer adds."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"the prompt is not valid UTF-8 at character {error.start}") from error
        return list(self._tokenizer.encode(text).ids) if text else []

    def continuation(self, prompt: Sequence[int], new: Sequence[int]) -> str:
        """What `new` adds to the text. Alone, some tokenizers would drop its leading space."""
        # Start on a whole character, which takes up to four tokens.
        for length in range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + 4):
            context = list(prompt[-length:])
            before: str = self._tokenizer.decode(context)
            if not before.startswith("\ufffd"):
                break
        after: str = self._tokenizer.decode([*context, *new])
        return (
            after[len(before) :] if after.startswith(before) else str(self._tokenizer.decode(new))
        )
