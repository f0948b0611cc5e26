"""`ropewalk generate`, `compile` and `info`, and the one line that each failure gives."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import checkpoints
import ropewalk
from ropewalk import _library
from ropewalk._cli import main
from ropewalk._models import artifact, target, text

pytestmark = [pytest.mark.compiler, pytest.mark.usefixtures("compile_cache")]

PROMPT = " héllo,\n wörld "


@pytest.fixture(scope="module")
def originals(tmp_path_factory, compile_cache):
    folder = tmp_path_factory.mktemp("originals")
    checkpoints.save_seeded("gpt2-inverse-layer", folder / "checkpoint", max_shard_size="400KB")
    assert main(["compile", str(folder / "checkpoint"), "-o", str(folder / "compiled")]) == 0
    return folder


@pytest.fixture
def checkpoint(originals, tmp_path):
    return shutil.copytree(originals / "checkpoint", tmp_path / "checkpoint")


@pytest.fixture
def compiled(originals, tmp_path):
    return shutil.copytree(originals / "compiled", tmp_path / "compiled")


@pytest.fixture
def run(capfd):
    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        output = capfd.readouterr()
        assert status == 0, output.err
        return output

    return run


@pytest.fixture
def refused(capfd):
    def refused(*arguments, naming):
        capfd.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        output = capfd.readouterr()
        assert status != 0
        assert output.out == ""
        assert output.err.startswith("ropewalk: error: ")
        assert output.err.count("\n") == 1
        assert naming in output.err

    return refused


def expected_tokens(folder, prompt, count):
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(prompt).ids
    return checkpoints.reference_greedy(checkpoints.reference_model(folder), ids, count)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_json_and_streamed_text(checkpoint, compiled, run):
    tokens = expected_tokens(checkpoint, PROMPT, 32)
    new_text = Tokenizer.from_file(str(checkpoint / "tokenizer.json")).decode(tokens)
    for folder in (checkpoint, compiled):
        output = run("generate", folder, PROMPT, "--json")
        assert json.loads(output.out) == {"text": new_text, "token_ids": tokens}
        assert "tokens/s" in output.err
    assert run("generate", compiled, PROMPT).out == f"{PROMPT}{new_text}\n"


def test_each_prompt_of_a_batch_ends_on_its_own(checkpoint, run):
    prompts = ["one", "x" * 155, "the third prompt", "y" * 160]
    stop = expected_tokens(checkpoint, prompts[0], 3)[-1]
    checkpoints.edit_json(checkpoint / "generation_config.json", eos_token_id=[258, stop])
    output = run("generate", checkpoint, *prompts, "--json", "--max-new-tokens", 12)
    counts = [min(12, 161 - len(prompt)) for prompt in prompts]
    assert [json.loads(line)["token_ids"] for line in output.out.splitlines()] == [
        expected_tokens(checkpoint, prompt, count)
        for prompt, count in zip(prompts, counts, strict=True)
    ]
    assert "context of 160" in output.err


def test_sampling_flags_and_the_python_api_agree(compiled, run):
    def tokens(*flags):
        return json.loads(run("generate", compiled, PROMPT, "--json", *flags).out)["token_ids"]

    model, greedy = ropewalk.models.Model(compiled), tokens()
    (completion,) = model.generate(PROMPT)
    assert completion.token_ids == greedy
    assert f"{PROMPT}{completion.text}\n" == run("generate", compiled, PROMPT).out
    assert tokens("--temperature", 0, "--seed", 3) == greedy
    assert tokens("--top-k", 1) == tokens("--top-p", 1e-6) == greedy
    sampled = tokens("--temperature", 1.5, "--top-k", 40, "--top-p", 0.9, "--seed", 7)
    settings = {"temperature": 1.5, "top_k": 40, "top_p": 0.9}
    assert model.generate(PROMPT, **settings, seed=7)[0].token_ids == sampled != greedy
    assert model.generate(PROMPT, **settings, seed=8)[0].token_ids != sampled
    assert tokens("--seed", 0) == tokens("--temperature", 1) != greedy


def test_a_sampled_prompt_has_the_same_tokens_in_any_batch(compiled):
    model = ropewalk.models.Model(compiled)
    prompts = [[index] * (1 + index % 7) for index in range(140)]
    batch = model.generate(prompts, 6, temperature=1.0)
    for index in (0, 5, 127, 139):
        assert model.generate([prompts[index]], 6, temperature=1.0) == [batch[index]]
    steps = list(model.stream(prompts, 6, temperature=1.0))
    assert [step[139] for step in steps] == batch[139].token_ids


def test_the_python_api_refuses(compiled):
    model, error = ropewalk.models.Model(compiled), ropewalk.models.UserError
    assert model.generate([]) == []
    for prompts, count, naming in (
        ([[-1]], 1, "negative"),
        ([1, 2], 1, "lists of token ids"),
        ([b"a"], 1, "lists of token ids"),
        ("", 1, "empty"),
        ("a", -1, "0 or more"),
    ):
        with pytest.raises(error, match=naming):
            model.stream(prompts, count)
    with pytest.raises(error, match="device is 'gpu'"):
        ropewalk.models.Model(compiled, device="gpu")


def test_flags_may_stand_between_prompts(compiled, run):
    together = run("generate", compiled, "--json", "--", "a", "b", "-c").out
    assert run("generate", compiled, "a", "--json", "b", "--", "-c").out == together


@pytest.mark.parametrize("typed", [PROMPT, f"{PROMPT}\n", f"\ufeff{PROMPT}\r\n"])
def test_a_dash_is_standard_input(typed, compiled, run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode()), "ascii"))
    assert run("generate", compiled, "a", "-").out == run("generate", compiled, "a", PROMPT).out


@pytest.mark.parametrize(
    ("typed", "naming"), [(b"\n", "is empty"), (b"a\xff", "not valid UTF-8"), (None, "is closed")]
)
def test_bad_standard_input(typed, naming, compiled, refused, monkeypatch):
    monkeypatch.setattr(sys, "stdin", typed and io.TextIOWrapper(io.BytesIO(typed)))
    refused("generate", compiled, "-", naming=naming)


@pytest.mark.parametrize(
    ("redirection", "error"),
    [("2>&-", None), (">&-", "standard output is closed"), (">/dev/full", "No space left")],
)
def test_closed_or_full_streams(redirection, error, compiled):
    script = "import sys; sys.modules['torch'] = None; from ropewalk._cli import main; exit(main())"
    command = [sys.executable, "-c", script, "generate", compiled, "a", "--json"]
    done = subprocess.run(
        ["sh", "-c", f'"$@" {redirection}', "sh", *command], capture_output=True, text=True
    )
    assert done.returncode == bool(error)
    if error:
        (line,) = done.stderr.splitlines()
        assert error in line
    else:
        assert len(json.loads(done.stdout)["token_ids"]) == 32


def test_an_end_token_that_the_tokenizer_appends_is_dropped(checkpoint):
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    plain = tokenizer.encode("ab").ids
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 256), ("</s>", 257)]
    )
    tokenizer.save(str(checkpoint / "tokenizer.json"))
    assert text.Tokenizer(checkpoint).encode("ab") == [256, *plain]
    assert text.Tokenizer(checkpoint).encode("ab</s>") == [256, *plain, 257]


def test_chat(checkpoint, compiled, run, refused):
    refused("generate", compiled, "a", "--chat", naming="has no chat template")
    (checkpoint / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    run("compile", checkpoint, "-o", compiled)
    answer = json.loads(run("generate", checkpoint, "Q: why A:", "--json").out)
    for folder in (checkpoint, compiled):
        assert run("generate", folder, "why", "--chat").out == answer["text"] + "\n"
    (completion,) = ropewalk.models.Model(compiled).generate("why", chat=True)
    assert completion.token_ids == answer["token_ids"]


def test_a_text_that_ends_at_once_gets_a_hint(checkpoint, run):
    assert "--chat" not in run("generate", checkpoint, "a").err
    (first,) = expected_tokens(checkpoint, "a", 1)
    checkpoints.edit_json(checkpoint / "generation_config.json", eos_token_id=first)
    assert "try --chat" in run("generate", checkpoint, "a").err


def test_keys_that_transformers_never_reads_get_one_warning(checkpoint, run, caplog):
    before = run("generate", checkpoint, "a").out
    checkpoints.edit_json(checkpoint / "config.json", n_vocab=259, line_by_line=True)
    assert run("generate", checkpoint, "a").out == before
    (warning,) = caplog.messages
    assert warning.endswith(": line_by_line, n_vocab")


def test_an_adapter_is_named(checkpoint, run, refused, caplog):
    before = run("generate", checkpoint, "a").out
    (checkpoint / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    (checkpoint / "adapter_model.safetensors").touch()
    assert run("generate", checkpoint, "a").out == before
    (warning,) = caplog.messages
    assert "merge_and_unload" in warning
    for path in [*checkpoint.glob("model*"), checkpoint / "config.json"]:
        path.unlink()
    refused("generate", checkpoint, "a", naming="merge_and_unload")


def test_no_new_tokens(compiled, run):
    output = run("generate", compiled, "a", "--json", "--max-new-tokens", 0)
    assert json.loads(output.out) == {"text": "", "token_ids": []}


def test_a_continuation_keeps_its_leading_space(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"▁rope": 0, "▁walk": 1}, unk_token="▁rope"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.enable_truncation(1)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    ours = text.Tokenizer(tmp_path)
    assert ours.encode("rope walk") == [0, 1]
    assert ours.continuation([0], [1]) == " walk"


@pytest.mark.parametrize("prompt", ["a\n", "日本語"])
def test_characters_spelled_in_bytes(prompt, checkpoint, run, monkeypatch):
    """Llama 2's decoder replaces a whole run of byte tokens if any character in it is cut."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.save(str(checkpoint / "tokenizer.json"))
    new_text = "縄\n🙂🙂"
    steps = [{0: byte} for byte in new_text.encode()]
    monkeypatch.setattr("ropewalk._models.model.Model.generate", lambda *arguments: iter(steps))
    assert run("generate", checkpoint, prompt).out == f"{prompt}{new_text}\n"


def test_bfloat16_weights_load_without_pytorch(tmp_path):
    folder = checkpoints.save_seeded("llama3", tmp_path, "bfloat16")
    script = "import sys; sys.modules['torch'] = None; from ropewalk._cli import main; exit(main())"
    done = checkpoints.run_python("-c", script, "generate", folder, PROMPT, "--json")
    assert json.loads(done.stdout)["token_ids"] == expected_tokens(folder, PROMPT, 32)


def test_info(run):
    output, info = run("info").out, _library.info()
    for fact in (info["version"], info["cpu"]["instruction_set"], info["cuda"]["problem"]):
        assert fact in output
    assert str(_library.path()) in output


def test_no_silent_fallback_from_cuda(checkpoint):
    command = ("-m", "ropewalk", "generate", checkpoint, "a", "--device", "cuda")
    done = checkpoints.run_python(*command, check=False, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert done.stderr.startswith("ropewalk: error: CUDA is unavailable: ")
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "naming"),
    [
        ([""], "the prompt is empty"),
        (["a", ""], "prompt 2 is empty"),
        (["x" * 161], "161 tokens, beyond the model's context of 160"),
        (["-", "-"], "only one prompt can be -"),
        (["\udcff"], "not valid UTF-8"),
        (["a", "--max-new-tokens", "-1"], "--max-new-tokens"),
        (["a", "--dtype", "int8"], "--dtype"),
        (["a", "--beams", "2"], "unrecognized arguments: --beams 2"),
        (["a", "--temperature", "-1"], "temperature is -1.0"),
        (["a", "--temperature", "nan"], "temperature is nan"),
        (["a", "--temperature", "1e-40"], "temperature is 1e-40"),
        (["a", "--top-p", "0"], "top-p is 0.0"),
        (["a", "--top-k", "-1"], "--top-k"),
        (["a", "--seed", 2**63], "seed is"),
    ],
)
def test_bad_arguments(arguments, naming, checkpoint, refused):
    refused("generate", checkpoint, *arguments, naming=naming)


def test_bad_model_names(checkpoint, refused):
    refused("generate", checkpoint / "absent", "a", naming="neither a folder nor")
    refused("generate", checkpoint / "config.json", "a", naming="is a file")


@pytest.mark.parametrize("damage", [truncate, os.unlink])
@pytest.mark.parametrize(
    ("kind", "pattern"),
    [
        ("checkpoint", "config.json"),
        ("checkpoint", "tokenizer.json"),
        ("checkpoint", "model.safetensors.index.json"),
        ("checkpoint", "model-00002-*.safetensors"),
        ("compiled", "ropewalk-model.json"),
        ("compiled", "model.so"),
        ("compiled", "tensor-cache.json"),
        ("compiled", "weights-0000.bin"),
        ("compiled", "tokenizer.json"),
    ],
)
def test_missing_or_truncated_file(kind, pattern, damage, request, refused):
    folder = request.getfixturevalue(kind)
    (path,) = folder.glob(pattern)
    damage(path)
    refused("generate", folder, "a", naming=path.name)


@pytest.mark.parametrize(
    ("changes", "naming"),
    [
        ({"model_type": "t5"}, "unknown architecture 't5'"),
        ({"is_causal": False}, "not implemented: is_causal"),
        ({"n_layer": 4}, "lack h.3.ln_1.weight"),
        ({"n_inner": 128}, "has shape [96, 136], but config.json calls for [96, 128]"),
    ],
)
def test_config_that_does_not_fit(changes, naming, checkpoint, refused):
    checkpoints.edit_json(checkpoint / "config.json", **changes)
    refused("generate", checkpoint, "a", naming=naming)


def test_damaged_weights(checkpoint, run, refused):
    run("generate", checkpoint, "a")
    shard = max(checkpoint.glob("*.safetensors"))
    save_file({key: values * np.nan for key, values in load_file(shard).items()}, shard)
    refused("generate", checkpoint, "a", "--json", naming="not finite")
    refused("generate", checkpoint, "a", "--json", "--top-p", 0.5, naming="not finite")


@pytest.mark.parametrize(
    ("changes", "naming"),
    [
        ({"format_version": 2, "device": {"new": "layout"}}, "format version 2, newer"),
        ({"machine": "riscv64"}, "is for riscv64"),
        ({"tvm_version": "0.99.0"}, "compiled with TVM 0.99.0"),
        ({"parameters": ["absent"]}, "another model"),
        ({"parameters": ["embedding.weight"]}, "another model"),
        ({"parameters": None}, "parameters must be a list"),
    ],
)
def test_compiled_model_from_elsewhere(changes, naming, compiled, refused):
    checkpoints.edit_json(compiled / "ropewalk-model.json", **changes)
    refused("generate", compiled, "a", naming=naming)


def test_compiled_model_on_a_cpu_with_fewer_features(compiled, refused, monkeypatch):
    checkpoints.edit_json(compiled / "ropewalk-model.json", arch="x86-64-v3")
    flags = target._cpu_flags() - {"avx2"}
    monkeypatch.setattr(target, "_cpu_flags", lambda: flags)
    refused("generate", compiled, "a", naming="avx2")


def test_flags_must_agree_with_a_compiled_model(compiled, refused):
    refused("generate", compiled, "a", "--dtype", "float16", naming="with --dtype float32")


def test_compile_refuses(checkpoint, compiled, tmp_path, refused):
    before = sorted(tmp_path.rglob("*"))
    new = ("-o", tmp_path / "new")
    refused("compile", checkpoint, "-o", checkpoint, naming="not empty")
    refused("compile", checkpoint, "-o", checkpoint / "config.json", naming="not a folder")
    refused("compile", compiled, *new, naming="compiled already")
    refused("compile", checkpoint, *new, "--arch", "sm_90", naming="add --device cuda")
    refused("compile", checkpoint, *new, "--device", "cuda", "--arch", "sm_75", naming="sm_80")
    assert sorted(tmp_path.rglob("*")) == before


def test_failed_compile_keeps_the_earlier_model(checkpoint, compiled, run, monkeypatch):
    def contents():
        return {path.name: path.read_bytes() for path in compiled.iterdir()}

    def interrupt(*arguments):
        raise KeyboardInterrupt

    (compiled / "notes.txt").write_text("the user's own")
    before = contents()
    (compiled / ".ropewalk-partial-of-a-killed-run").mkdir()
    run("compile", checkpoint, "-o", compiled)
    assert contents() == before
    monkeypatch.setattr("ropewalk._models.checkpoint.to_stored", interrupt)
    assert main(["compile", str(checkpoint), "-o", str(compiled)]) == 130
    assert contents() == before


def test_two_compiles_into_one_folder(checkpoint, tmp_path, run, refused, monkeypatch):
    command, write = ("compile", checkpoint, "-o", tmp_path / "new"), artifact._write_weights

    def write_beside_another(*arguments):
        refused(*command, naming="another `ropewalk compile` is writing")
        return write(*arguments)

    monkeypatch.setattr(artifact, "_write_weights", write_beside_another)
    run(*command)
    assert run("generate", tmp_path / "new", "a").out == run("generate", checkpoint, "a").out


def test_interrupt_inside_the_compiler(checkpoint, tmp_path, capfd, monkeypatch):
    def interrupt(*arguments):
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setenv("ROPEWALK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("ropewalk.relax._schedule._OnCpu.apply", interrupt)
    assert main(["compile", str(checkpoint), "-o", str(tmp_path / "new")]) == 130
    assert capfd.readouterr().err.endswith("ropewalk: interrupted\n")
    assert list(tmp_path.iterdir()) == [checkpoint]


def test_compile_cache_survives_a_kill_and_damage(checkpoint, tmp_path, run, monkeypatch):
    cache = tmp_path / "cache"
    monkeypatch.setenv("ROPEWALK_CACHE_DIR", str(cache))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, "-m", "ropewalk", "generate", str(checkpoint), "a"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any("generating code" in line for line in process.stderr)
        process.send_signal(signal.SIGKILL)
    assert not list(cache.glob("*.so"))

    first, second = run("generate", checkpoint, "a"), run("generate", checkpoint, "a")
    assert "Compiling" in first.err
    assert "Compiling" not in second.err
    (entry,) = cache.iterdir()
    content = entry.read_bytes()
    entry.unlink()  # This process may still have the file mapped.
    entry.write_bytes(content[:1000])
    third = run("generate", checkpoint, "a")
    assert "Compiling" in third.err
    for entry in list(cache.iterdir()):
        entry.unlink()
        entry.mkdir()  # Unlike a file without permissions, this stops root too.
    fourth = run("generate", checkpoint, "a")
    assert "Compiling" in fourth.err
    assert first.out == second.out == third.out == fourth.out


@pytest.mark.skipif(not shutil.which("cuobjdump"), reason="needs the CUDA toolkit")
def test_cuda_model_holds_machine_code(checkpoint, tmp_path, run):
    run("compile", checkpoint, "-o", tmp_path / "cuda", "--device", "cuda", "--arch", "sm_90a")
    library = (tmp_path / "cuda" / "model.so").read_bytes()
    assert b"__global__" not in library
    start = library.index(bytes.fromhex("50ed55ba"))  # A fat binary's magic number.
    size = int.from_bytes(library[start - 8 : start], "little")
    (tmp_path / "kernels.fatbin").write_bytes(library[start : start + size])
    code = subprocess.check_output(["cuobjdump", "-sass", tmp_path / "kernels.fatbin"], text=True)
    assert "code for sm_90" in code
    assert b"forward_short" in library
