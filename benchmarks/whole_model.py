"""A whole decoder on TVM's stock KV cache and on ropewalk's. All other kernels are the same.

python -m benchmarks.whole_model compile FOLDER [--device cuda --arch sm_90]   # needs no GPU
python -m benchmarks.whole_model run FOLDER [--out FOLDER]                     # needs no compiler
"""

import argparse
import json
import math
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np
import tvm
from tvm_ffi import Shape

from ropewalk import _library
from ropewalk._models.artifact import Manifest
from ropewalk._models.config import parse_config
from ropewalk._models.devices import limited_threads
from ropewalk._models.model import Model
from ropewalk._models.parameters import numpy_dtype, parameter_specs
from ropewalk._models.target import Target, best_cpu_arch, checked_arch, default_dtype


def llama(hidden, inner, layers, heads, kv_heads, vocab):
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": 16384,
    }


# name: (config.json, prefill lengths, decode batches and lengths)
SHAPES = {
    "cuda": {
        "GPT-2": ({"model_type": "gpt2"}, [128, 1000], [(1, 1000), (32, 1000)]),
        "Llama-8B, 4 layers": (
            llama(4096, 14336, 4, 32, 8, 32000),
            [512, 2048],
            [(1, 1024), (1, 8192), (32, 1024)],
        ),
    },
    "cpu": {
        "GPT-2": ({"model_type": "gpt2"}, [128, 1000], [(1, 128), (1, 1000)]),
        "SmolLM2-135M": (llama(576, 1536, 30, 9, 3, 49152), [512], [(1, 512)]),
    },
    "tiny": {"tiny": (llama(64, 96, 2, 4, 2, 100), [20], [(2, 40)])},
}
CHUNK = 2048
CACHES = ("stock", "ropewalk")
TOLERANCE = {"float32": 1e-3, "float16": 3e-2}  # Of the logits' root mean square.


def compile_libraries(arguments):
    from tvm.relax.frontend.nn.llm import kv_cache

    from ropewalk._models.compiler.build import build_library

    class StockCache(kv_cache.TIRPagedKVCache):
        """TVM's class, which the exporter can also use for a function's argument."""

        def __init__(self, **keywords):
            base = kv_cache.PagedKVCache if "_expr" in keywords else kv_cache.TIRPagedKVCache
            base.__init__(self, **keywords)

    device, dtype = arguments.device, default_dtype(arguments.device)
    arch = arguments.arch or ("sm_90" if device == "cuda" else best_cpu_arch())
    target = Target(device, checked_arch(device, arch), dtype, dtype)
    shapes = "tiny" if arguments.tiny else device
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for index, (name, (values, _, _)) in enumerate(SHAPES[shapes].items()):
        for cache, cache_class in zip(CACHES, (StockCache, None), strict=True):
            print(f"Compiling {name} on the {cache} cache", flush=True)
            path = arguments.folder / f"{index}-{cache}.so"
            build_library(parse_config(values), target, path, cache_class=cache_class)
    (arguments.folder / "plan.json").write_text(json.dumps({"shapes": shapes, **asdict(target)}))


def seeded_parameters(config, target):
    """Normal values that keep activations near 1. Matrices are cuts of one repeated pool."""
    rng = np.random.default_rng(0)
    pool = rng.standard_normal(1_000_003, np.float32)
    repeated = {}  # For each number of inputs, which sets the scale.
    for spec in parameter_specs(config):
        if not spec.is_matrix:
            yield spec.name, np.full(spec.shape, spec.name.endswith("weight"), np.float32)
            continue
        inputs, shape = spec.shape[1], spec.stored_shape(target)
        size = math.prod(shape)
        if len(repeated.get(inputs, ())) < size + len(pool):
            scaled = (pool * inputs**-0.5).astype(numpy_dtype(target.weight_dtype))
            repeated[inputs] = np.resize(scaled, size + len(pool))
        yield spec.name, repeated[inputs][rng.integers(len(pool)) :][:size].reshape(shape)


def builtin(name, *arguments):
    tvm.get_global_func(f"vm.builtin.kv_state_{name}")(*arguments)


def step(model, cache, ids, tokens):
    """From token ids on the host to logits on the host, which waits for the device."""
    length = tokens.shape[1]
    builtin("begin_forward", cache, Shape(ids), Shape([length] * len(ids)))
    logits = model.forward(tokens.ravel(), np.arange(1, len(ids) + 1) * length - 1, cache)
    builtin("end_forward", cache)
    return logits


def repeated_steps(model, batch, past, new):
    """Yield the time and the logits of a step of `new` tokens after `past`, again and again."""
    tokens = np.random.default_rng(1).integers(model.manifest.vocab_size, size=(batch, past + new))
    cache, ids = model.create_raw_cache([past + new] * batch, CHUNK), list(range(batch))
    for index in ids:
        builtin("add_sequence", cache, index)
        for start in range(0, past, CHUNK):
            step(model, cache, [index], tokens[index : index + 1, start : min(start + CHUNK, past)])
    while True:
        start = time.perf_counter()
        logits = step(model, cache, ids, tokens[:, past:])
        yield time.perf_counter() - start, logits
        for index in ids:
            builtin("popn", cache, index, new)


def measure(models, row, seconds):
    """Each model's median time and logits. They take turns, so that they share any disturbance."""
    rounds = zip(*(repeated_steps(model, *row) for model in models), strict=True)
    logits = [result for _, result in next(rounds)]
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        times.append([elapsed for elapsed, _ in next(rounds)])
    return np.median(times, axis=0).tolist(), logits


def run(arguments):
    plan = json.loads((arguments.folder / "plan.json").read_text())
    shapes = SHAPES[plan.pop("shapes")]
    target = Target(**plan)
    info = _library.info()
    machine = info["cuda"]["devices"][:1] if target.device == "cuda" else info["cpu"]
    results = {"machine": machine, "tvm": tvm.__version__, **plan, "rows": []}
    print(f"{machine}, {target.dtype}\n")
    print(
        "| Model | Step | Stock, ms | ropewalk, ms | Speed-up | Difference |\n" + "|---" * 6 + "|"
    )
    for index, (name, (values, prefills, decodes)) in enumerate(shapes.items()):
        config = parse_config(values)
        sizes = (config.vocab_size, config.context_length)
        manifest = Manifest(target.device, target.arch, target.dtype, *sizes, ())
        parameters = list(seeded_parameters(config, target))
        models = [Model(manifest, arguments.folder / f"{index}-{c}.so", parameters) for c in CACHES]
        work = {f"prefill 1 x {length}": (1, 0, length) for length in prefills}
        work |= {f"decode {batch} x {length}": (batch, length - 1, 1) for batch, length in decodes}
        for label, row in work.items():
            (stock, ours), (expected, logits) = measure(models, row, arguments.seconds)
            difference = float(np.linalg.norm(logits - expected) / np.linalg.norm(expected))
            agree = difference <= TOLERANCE[target.dtype]
            results["rows"].append(
                {"model": name, "step": label, "stock_s": stock, "ropewalk_s": ours}
                | {"difference": difference, "agree": agree}
            )
            speed_up = f"{stock / ours:.2f}x" if agree else "the logits disagree"
            times = f"{stock * 1e3:.2f} | {ours * 1e3:.2f}"
            print(f"| {name} | {label} | {times} | {speed_up} | {difference:.0e} |", flush=True)
            if arguments.out:
                arguments.out.mkdir(parents=True, exist_ok=True)
                (arguments.out / "whole_model.json").write_text(json.dumps(results, indent=1))
    return 0 if all(row["agree"] for row in results["rows"]) else 1


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    compile_ = commands.add_parser("compile", help="write the libraries, which hold no weights")
    compile_.add_argument("folder", type=Path)
    compile_.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    compile_.add_argument("--arch")
    compile_.add_argument("--tiny", action="store_true", help="one small shape, to try the script")
    run_ = commands.add_parser("run", help="fill in seeded weights, compare and time")
    run_.add_argument("folder", type=Path)
    run_.add_argument("--out", type=Path, help="a folder for whole_model.json")
    run_.add_argument("--seconds", type=float, default=0.4, help="least time for each row")
    arguments = parser.parse_args()
    if arguments.command == "compile":
        return compile_libraries(arguments)
    with limited_threads():
        return run(arguments)


if __name__ == "__main__":
    raise SystemExit(main())
