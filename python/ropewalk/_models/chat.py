"""A checkpoint's chat template, with what transformers offers to such templates."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from ropewalk._models.errors import UserError, import_extra, read_bytes
from ropewalk._models.tokenizer_settings import TOKENIZER_CONFIG, TokenizerSettings, optional_json

_PROCESSOR_TEMPLATE = "chat_template.json"
_TEMPLATE = "chat_template.jinja"
CHAT_FILES = (_PROCESSOR_TEMPLATE, _TEMPLATE)


def read_template(folder: Path, settings: TokenizerSettings) -> str | None:
    template = settings.values.get("chat_template")
    if template is None:
        template = optional_json(folder / _PROCESSOR_TEMPLATE).get("chat_template")
    if (folder / _TEMPLATE).exists():
        try:
            template = read_bytes(folder / _TEMPLATE).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise UserError(f"{folder / _TEMPLATE} is not UTF-8") from error
    if isinstance(template, list):  # Command-R has one for each task.
        named = (each for each in template if isinstance(each, dict))
        template = next((t.get("template") for t in named if t.get("name") == "default"), None)
    if isinstance(template, dict):
        template = template.get("default")
    return template if isinstance(template, str) else None


def has_chat_template(folder: Path) -> bool:
    return bool(read_template(folder, TokenizerSettings(folder)))


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        settings = TokenizerSettings(folder)
        self._tokens = {role: token["content"] for role, token in settings.roles.items()}
        if not (text := read_template(folder, settings)):
            raise UserError(
                f"{folder} has no chat template, in {_TEMPLATE} or in {TOKENIZER_CONFIG}"
            )
        if settings.values.get("sanitize_control_tokens"):
            raise UserError(f"{folder}: not implemented for a chat: sanitize_control_tokens")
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

    def to_json(value: Any, *options: Any, **named: Any) -> str:
        given = dict(
            zip(("ensure_ascii", "indent", "separators", "sort_keys"), options, strict=False)
        )
        return json.dumps(value, **{"ensure_ascii": False, **given, **named})

    environment = import_extra("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", Generation]
    )
    # Jinja's own filter escapes for HTML.
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=fail, strftime_now=datetime.now().strftime)
    return environment
