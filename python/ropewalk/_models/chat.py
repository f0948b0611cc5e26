"""A checkpoint's chat template, with what transformers offers to such templates."""

import json
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from ropewalk._models.errors import UserError, import_extra, read_bytes, read_json_object

TOKENIZER_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_PROCESSOR_TEMPLATE = "chat_template.json"
_TEMPLATE = "chat_template.jinja"
CHAT_FILES = (TOKENIZER_CONFIG, _SPECIAL_TOKENS, _PROCESSOR_TEMPLATE, _TEMPLATE)


def read_chat_settings(folder: Path) -> dict[str, str]:
    """The special tokens by their roles, and `chat_template` if there is one."""
    values: dict[str, Any] = {}
    for name in (_PROCESSOR_TEMPLATE, _SPECIAL_TOKENS, TOKENIZER_CONFIG):
        if (folder / name).exists():
            values |= {k: v for k, v in read_json_object(folder / name).items() if v is not None}
    template = values.get("chat_template")
    if (folder / _TEMPLATE).exists():
        try:
            template = read_bytes(folder / _TEMPLATE).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise UserError(f"{folder / _TEMPLATE} is not UTF-8") from error
    if isinstance(template, list):  # Command-R has one for each task.
        named = (each for each in template if isinstance(each, dict))
        template = next((t.get("template") for t in named if t.get("name") == "default"), None)
    settings = {
        role: token.get("content") if isinstance(token, dict) else token
        for role, token in values.items()
        if role.endswith("_token")
    }
    settings["chat_template"] = template
    return {key: value for key, value in settings.items() if isinstance(value, str)}


def has_chat_template(folder: Path) -> bool:
    return bool(read_chat_settings(folder).get("chat_template"))


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tokens = read_chat_settings(folder)
        if not (text := self._tokens.pop("chat_template", None)):
            raise UserError(
                f"{folder} has no chat template, in {_TEMPLATE} or in {TOKENIZER_CONFIG}"
            )
        environment = _environment()
        try:
            self._template = environment.from_string(text)
        except import_extra("jinja2").TemplateSyntaxError as error:
            raise UserError(
                f"the chat template of {folder} is broken in line {error.lineno}: {error}"
            ) from error

    def render(self, message: str) -> str:
        """One message of the user's, and the start of the answer."""
        try:
            text: str = self._template.render(
                messages=[{"role": "user", "content": message}],
                add_generation_prompt=True,
                tools=None,
                documents=None,
                **self._tokens,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(f"the chat template of {self._folder} fails: {error}") from error
        return text


def _environment() -> Any:
    """A sandbox, since the template came with a download."""
    extension: Any = import_extra("jinja2.ext").Extension

    class Generation(extension):
        """`{% generation %}` marks the answers for training, and renders as its body."""

        tags = frozenset({"generation"})

        def parse(self, parser: Any) -> Any:
            parser.stream.skip()
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def fail(message: str) -> NoReturn:
        raise ValueError(message)

    environment = import_extra("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", Generation]
    )
    # Jinja's own filter escapes for HTML.
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    environment.globals.update(raise_exception=fail, strftime_now=datetime.now().strftime)
    return environment
