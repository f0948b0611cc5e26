"""GPT-2 checkpoints that have vocab.json and merges.txt in place of tokenizer.json."""

import json

import pytest
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from ropewalk._models.errors import UserError
from ropewalk._models.tokenizer_files import read_tokenizer

TEXT = "The rope's  walk,\r\n h\u00e9llo 1234<|endoftext|>a <pad> rope<user> "


@pytest.fixture
def folder(tmp_path):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT] * 2, 290, 1, False, special_tokens=["<|endoftext|>"])
    tokenizer.save_model(str(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    return tmp_path


def files_of(style, size):
    added = {"<pad>": size, "<user>": size + 1}
    listed = {str(index): {"content": text, "special": True} for text, index in added.items()}
    return {
        "plain": {},
        "added": {"added_tokens.json": added, "special_tokens_map.json": {"pad_token": "<pad>"}},
        "listed": {"tokenizer_config.json": {"added_tokens_decoder": listed}},
        "prefixed": {"tokenizer_config.json": {"add_prefix_space": True, "add_bos_token": True}},
    }[style]


@pytest.mark.parametrize("style", ["plain", "added", "listed", "prefixed"])
def test_tokens_and_text_are_those_of_transformers(style, folder):
    import transformers

    size = len(json.loads((folder / "vocab.json").read_text()))
    for name, content in files_of(style, size).items():
        (folder / name).write_text(json.dumps(content))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    ours = Tokenizer.from_str(read_tokenizer(folder).to_str())  # As a compiled folder keeps it.
    tokens = theirs.encode(TEXT)
    assert ours.encode(TEXT).ids == tokens
    assert ours.decode(tokens) == theirs.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("config.json", '{"model_type": "qwen2"}', "tokenizer.json is missing"),
        ("vocab.json", '{"a": ', "vocab.json is truncated"),
        ("merges.txt", "half", "merges.txt is truncated"),
        ("added_tokens.json", '{"<far>": 9999}', "<far>"),
    ],
)
def test_refusals(name, content, named, folder):
    (folder / name).write_text(content)
    with pytest.raises(UserError, match=named):
        read_tokenizer(folder)
