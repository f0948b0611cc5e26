"""Chat templates, wherever a checkpoint keeps them, against transformers."""

import json

import pytest
from tokenizers import Tokenizer, processors

import checkpoints
from ropewalk._models import text
from ropewalk._models.chat import ChatTemplate
from ropewalk._models.errors import UserError

MESSAGE = "Wh\u00e9re is <b> {{ it }}?\n"
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if tools is not none %}{% break %}{% endif %}
    {% generation %}{{ message | tojson }}{% endgeneration %}{{ eos_token }}
    {{ message | tojson(true, 1) }}
{% endfor %}
{% if add_generation_prompt %}{{ strftime_now("%%") }} answer:{% endif %}
"""
TOKENS = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}}
NAMED = [{"name": "rag", "template": "no"}, {"name": "default", "template": TEMPLATE}]


@pytest.mark.parametrize(
    ("in_config", "in_file"),
    [
        (TEMPLATE, None),
        (NAMED, None),
        ({"rag": "no", "default": TEMPLATE}, None),
        (None, TEMPLATE),
        ("no", TEMPLATE),
    ],
)
def test_tokens_are_those_of_transformers(in_config, in_file, tmp_path):
    import transformers

    checkpoints.save_byte_tokenizer(tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 256)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    settings = json.dumps({**TOKENS, "chat_template": in_config})
    (tmp_path / "tokenizer_config.json").write_text(settings)
    if in_file:
        (tmp_path / "chat_template.jinja").write_text(in_file)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path).apply_chat_template(
        [{"role": "user", "content": MESSAGE}], add_generation_prompt=True, return_dict=False
    )
    assert text.Tokenizer(tmp_path).encode(MESSAGE, ChatTemplate(tmp_path)) == theirs


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ("\n{% if %}", "broken in line 2"),
        ("{{ raise_exception('needs a system turn') }}", "fails: needs a system turn"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_refusals(template, named, tmp_path):
    (tmp_path / "chat_template.jinja").write_text(template)
    with pytest.raises(UserError, match=named):
        ChatTemplate(tmp_path).render("a")


def test_a_message_is_not_left_unsanitized(tmp_path):
    settings = {"chat_template": "a", "sanitize_control_tokens": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="sanitize_control_tokens"):
        ChatTemplate(tmp_path)


@pytest.mark.compiler
@pytest.mark.usefixtures("compile_cache")
def test_a_published_instruct_model_answers_as_in_transformers():
    import transformers

    import ropewalk.models

    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    folder = checkpoints.real(name)
    (answer,) = ropewalk.models.Model(name).generate(question, 12, chat=True)
    prompt = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_dict=False
    )
    reference = checkpoints.reference_model(folder)
    assert answer.token_ids == checkpoints.reference_greedy(reference, prompt, 12)
    assert "Paris" in answer.text
