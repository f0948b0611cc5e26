"""Hugging Face names, against a stand-in for the Hub on this machine."""

import hashlib
import http.server
import json
import socket
import threading

import pytest
from tokenizers import Tokenizer

import checkpoints

pytestmark = [pytest.mark.compiler, pytest.mark.usefixtures("compile_cache")]


def generate(name, port, home):
    return checkpoints.run_python(
        *("-m", "ropewalk", "generate", name, "a", "--json"),
        check=False,
        HF_ENDPOINT=f"http://127.0.0.1:{port}",
        HF_HOME=str(home),
        HF_HUB_CACHE=str(home / "hub"),
        HF_HUB_OFFLINE="0",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_TOKEN="",
        no_proxy="127.0.0.1",
    )


def assert_one_line(done, naming):
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1, done.stderr
    assert naming in done.stderr


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


@pytest.fixture
def hub_port(tmp_path):
    folder = checkpoints.save_seeded("gpt2-inverse-layer", tmp_path / "hub", max_shard_size="400KB")

    def listing(path):
        sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
        if "/tree/" in path:
            return [{"type": "file", "path": x, "size": sizes[x], "oid": "0" * 40} for x in sizes]
        return {"id": "tiny/gpt2", "sha": "1" * 40, "siblings": [{"rfilename": x} for x in sizes]}

    class Handler(http.server.BaseHTTPRequestHandler):
        def respond(self):
            path = self.path.partition("?")[0]
            if "/tiny/forbidden" in path:
                return self.send_error(403)
            file = folder / path.rpartition("/")[2]
            known = "/gpt2" in path
            if known and path.startswith("/api/"):
                found, content = True, json.dumps(listing(path)).encode()
            else:
                found = known and file.is_file()
                content = file.read_bytes() if found else b""
            if not found and "/mirror/" in path:
                return self.send_error(404)
            self.send_response(200 if found else 404)
            if not found:
                self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

        do_GET = do_HEAD = respond

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.parametrize("old_tokenizer", [False, True])
def test_a_downloaded_model_needs_no_network(old_tokenizer, hub_port, closed_port, tmp_path):
    if old_tokenizer:
        path = tmp_path / "hub" / "tokenizer.json"
        Tokenizer.from_file(str(path)).model.save(str(path.parent))
        path.unlink()
    online = generate("tiny/gpt2", hub_port, tmp_path / "home")
    assert online.returncode == 0, online.stderr
    assert len(json.loads(online.stdout)["token_ids"]) == 32
    assert generate("tiny/gpt2", closed_port, tmp_path / "home").stdout == online.stdout


def test_a_mirror_and_a_model_without_a_generation_config(hub_port, tmp_path):
    (tmp_path / "hub" / "generation_config.json").unlink()
    done = generate("mirror/gpt2", hub_port, tmp_path / "home")
    assert done.returncode == 0, done.stderr
    assert len(json.loads(done.stdout)["token_ids"]) == 32


@pytest.mark.parametrize("name", ["tiny/absent", "mirror/absent"])
def test_unknown_name(name, hub_port, tmp_path):
    assert_one_line(generate(name, hub_port, tmp_path / "home"), "nor a Hugging Face model")


def test_refused_name(hub_port, tmp_path):
    assert_one_line(generate("tiny/forbidden", hub_port, tmp_path / "home"), "403")


def test_a_model_that_cannot_run_is_refused_before_its_weights(hub_port, closed_port, tmp_path):
    checkpoints.edit_json(tmp_path / "hub" / "config.json", model_type="t5")
    assert_one_line(generate("tiny/gpt2", hub_port, tmp_path / "home"), "t5")
    assert not list((tmp_path / "home").rglob("*.safetensors"))
    assert_one_line(generate("tiny/gpt2", closed_port, tmp_path / "home"), "cannot be reached")


def test_an_adapter_is_named(hub_port, tmp_path):
    (tmp_path / "hub" / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    done = generate("tiny/gpt2", hub_port, tmp_path / "home")
    assert done.returncode == 0, done.stderr
    assert "merge_and_unload" in done.stderr
    for path in [*(tmp_path / "hub").glob("model*"), tmp_path / "hub" / "config.json"]:
        path.unlink()
    assert_one_line(generate("tiny/gpt2", hub_port, tmp_path / "other"), "merge_and_unload")


def test_no_network(closed_port, tmp_path):
    assert_one_line(generate("tiny/gpt2", closed_port, tmp_path / "home"), "cannot be reached")
