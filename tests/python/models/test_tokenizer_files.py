"""The files that make up a checkpoint's tokenizer, against transformers."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from tokenizers import ByteLevelBPETokenizer, Tokenizer, processors

import checkpoints
from ropewalk._models import source
from ropewalk._models.artifact import MANIFEST
from ropewalk._models.chat import ChatTemplate
from ropewalk._models.errors import UserError
from ropewalk._models.tokenizer_files import read_tokenizer

WORDS = "The rope's  walk,\r\n I'LL he\u0301llo  1234"
TEXT = f"{WORDS}<|endoftext|>a <pad> rope<user> <s>b"
TEMPLATE = "{{ bos_token }}{{ boi_token }}{{ messages[0].content }}{{ eos_token }}{{ pad_token }}"
CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
SIZE = 275
LISTED = {
    str(SIZE): {"content": "<pad>", "special": True, "lstrip": True},
    str(SIZE + 1): {"content": "<user>", "special": False},
}
STYLES = {
    "plain": {},
    "added": {ADDED: {"<pad>": SIZE, "<user>": SIZE + 1}, MAP: {"pad_token": "<pad>"}},
    "listed": {CONFIG: {"added_tokens_decoder": LISTED}},
    "the list hides older files": {
        CONFIG: {"added_tokens_decoder": {}},
        MAP: {"eos_token": "<pad>"},
        ADDED: {"<user>": SIZE},
    },
    "edited": {CONFIG: {"pad_token": "<pad>", "eos_token": "<user>", "bos_token": None}},
    "the map wins": {CONFIG: {"eos_token": "<pad>"}, MAP: {"eos_token": {"content": "<user>"}}},
    "named extras": {CONFIG: {"extra_special_tokens": {"boi_token": "<user>"}}},
    "extras": {CONFIG: {"additional_special_tokens": ["<user>", "<pad>"]}},
    "extras in the map": {MAP: {"additional_special_tokens": ["<user>"]}},
    "a null beside the map's extras": {
        CONFIG: {"additional_special_tokens": None, "my_token": {"id": 3}},
        MAP: {"additional_special_tokens": ["<user>"]},
    },
    "prefixed": {CONFIG: {"add_prefix_space": True, "add_bos_token": True}},
    "split": {CONFIG: {"split_special_tokens": True, "eos_token": "<user>"}},
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def save_tokenizer(folder, family, form="tokenizer.json"):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([WORDS], SIZE, 1, False, ["<|endoftext|>", "<unk>"])
    start = tokenizer.id_to_token(0)
    tokenizer.post_processor = processors.TemplateProcessing([start, "$A"], None, [(start, 0)])
    if form == "vocab.json":
        tokenizer.save_model(str(folder))
    else:
        tokenizer.save(str(folder / "tokenizer.json"))
    write(folder, {"config.json": {"model_type": family}})


@pytest.fixture
def assert_as_in_transformers(tmp_path_factory, monkeypatch):
    """In the checkpoint, and in what `compile` writes of it beside the model."""
    import transformers

    def write_texts(folder, manifest, library, parameters, texts):
        for name, content in {MANIFEST: "{}", **texts}.items():
            (folder / name).write_text(content, "utf-8")

    monkeypatch.setattr(source, "compiled_library", lambda *_: nullcontext())
    monkeypatch.setattr(source, "write_artifact", write_texts)

    def check(folder):
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        checkpoint = SimpleNamespace(folder=folder, config=None, parameters=lambda target: ())
        opened = SimpleNamespace(_checkpoint=checkpoint, _target=None, manifest=None)
        compiled = tmp_path_factory.mktemp("compiled")
        source.CheckpointSource.export(opened, compiled, print)
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        tokens = theirs.encode(TEXT)
        chat = theirs.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
        for each in (folder, compiled):
            ours = read_tokenizer(each)
            assert ours.encode(TEXT).ids == tokens
            assert ours.decode(tokens) == theirs.decode(tokens, skip_special_tokens=True)
            assert ChatTemplate(each).render("a") == chat

    return check


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("family", "form"),
    [
        ("gpt2", "vocab.json"),
        ("gpt2", "tokenizer.json"),
        ("llama", "tokenizer.json"),
    ],
)
def test_settings(style, family, form, tmp_path, assert_as_in_transformers, caplog):
    save_tokenizer(tmp_path, family, form)
    write(tmp_path, STYLES[style])
    assert_as_in_transformers(tmp_path)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in ("gpt_neox", "qwen2", "qwen3", "cohere", "gemma3", "llama")),
        ("llama", {"tokenizer_class": "GemmaTokenizerFast"}),
    ],
    ids=str,
)
def test_a_template_gets_the_tokens_of_the_class(family, settings, tmp_path):
    import transformers

    save_tokenizer(tmp_path, family)
    write(tmp_path, {CONFIG: settings | {"chat_template": "{{ bos_token }} {{ eos_token }}"}})
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    chat = theirs.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    assert ChatTemplate(tmp_path).render("a") == chat


def test_a_published_tokenizer_keeps_its_rules():
    """SmolLM2 splits digits, which transformers' GPT2Tokenizer would not."""
    folder = checkpoints.real("HuggingFaceTB/SmolLM2-135M-Instruct")
    stored = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert read_tokenizer(folder).encode(TEXT).ids == stored.encode(TEXT).ids


def test_a_token_of_tokenizer_json_keeps_its_options(tmp_path):
    save_tokenizer(tmp_path, "llama")
    listed = {"0": {"content": "<|endoftext|>", "normalized": True, "special": True}}
    write(tmp_path, {CONFIG: {"added_tokens_decoder": listed}})
    assert not read_tokenizer(tmp_path).get_added_tokens_decoder()[0].normalized


def test_a_compiled_folder_gains_no_tokens(tmp_path):
    save_tokenizer(tmp_path, "gpt2")
    write(tmp_path, {MANIFEST: {}, CONFIG: {"eos_token": "<user>"}})
    stored = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert read_tokenizer(tmp_path).encode(TEXT).ids == stored.encode(TEXT).ids


def test_a_token_that_cannot_have_its_id_is_named(tmp_path, assert_as_in_transformers, caplog):
    save_tokenizer(tmp_path, "gpt2")
    write(tmp_path, {ADDED: {"<user>": 9999}})
    assert_as_in_transformers(tmp_path)
    assert f"'<user>' has the id {SIZE}, not 9999" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("config.json", '{"model_type": "llama"}', "tokenizer.json is missing"),
        ("vocab.json", '{"a": ', "vocab.json is truncated"),
        ("merges.txt", "half", "merges.txt is truncated"),
        (ADDED, '{"<a>": null}', ADDED),
        (CONFIG, '{"added_tokens_decoder": []}', "added_tokens_decoder"),
        (CONFIG, '{"added_tokens_decoder": {"1": {}}}', "added_tokens_decoder"),
        (CONFIG, '{"eos_token": 2}', "eos_token"),
    ],
    ids=lambda value: value[:24],
)
def test_refusals(name, content, named, tmp_path):
    save_tokenizer(tmp_path, "gpt2", "vocab.json")
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=named):
        read_tokenizer(tmp_path)
