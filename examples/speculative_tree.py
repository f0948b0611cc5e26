"""Speculative decoding with a token tree: the tokens of greedy decoding, in fewer steps.

    ropewalk compile openai-community/gpt2 -o gpt2-cpu
    python examples/speculative_tree.py gpt2-cpu "A ropewalk is"

The draft needs no second model. It guesses that a token is followed by what the model ranked
highest the last time that it saw this token.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import tvm
from tokenizers import Tokenizer
from tvm.runtime.vm import VirtualMachine

import ropewalk

BRANCHES = (3, 2, 1, 1)  # Children of a node at each depth: at most 22 nodes.
TREE_ROOM = 32


class Sequence:
    """One sequence of a model that `ropewalk compile` wrote for the CPU."""

    def __init__(self, folder, max_length):
        names = json.loads((folder / "ropewalk-model.json").read_text())["parameters"]
        device = tvm.cpu()
        load = tvm.get_global_func("vm.builtin.tensor_cache.load")
        load(str(folder), device.dlpack_device_type(), device.index)
        self.weights = tvm.get_global_func("vm.builtin.param_array_from_cache_by_name")(names)
        self.machine = VirtualMachine(tvm.runtime.load_module(str(folder / "model.so")), device)
        sizes = (tvm.runtime.ShapeTuple([size]) for size in (1, max_length, max_length, 16, 0))
        self.cache = ropewalk.KVCache(self.machine["create_kv_cache"](*sizes))

    def restart(self, prompt):
        self.cache.clear()
        self.cache.add(0)
        return self.logits(prompt)

    def logits(self, tokens, parents=None):
        """With `parents`, each token sees the past and its own ancestors only."""
        ids = tvm.runtime.tensor(np.array(tokens, np.int32))
        rows = tvm.runtime.tensor(np.arange(len(tokens), dtype=np.int32))
        with self.cache.step([0], [len(tokens)], parents and [parents]):
            return self.machine["forward"](ids, rows, self.cache.raw, self.weights).numpy()


def greedy(sequence, prompt, count):
    output = [int(sequence.restart(prompt)[-1].argmax())]
    while len(output) < count:
        output.append(int(sequence.logits(output[-1:])[0].argmax()))
    return output


def draft_tree(root, successors):
    tokens, parents, level = [root], [-1], [0]
    for branches in BRANCHES:
        first_child = len(tokens)
        for node in level:
            guesses = successors.get(tokens[node], [])[:branches]
            tokens += guesses
            parents += [node] * len(guesses)
        level = range(first_child, len(tokens))
    return tokens, parents


def speculative(sequence, prompt, count):
    successors = {}

    def learn(tokens, logits):
        for token, row in zip(tokens, logits, strict=True):
            best = np.argpartition(-row, max(BRANCHES))[: max(BRANCHES)]
            successors[token] = best[np.argsort(-row[best])].tolist()

    logits = sequence.restart(prompt)
    learn(prompt, logits)
    output, steps = [int(logits[-1].argmax())], 1
    while len(output) < count:
        tokens, parents = draft_tree(output[-1], successors)
        logits = sequence.logits(tokens, parents)
        steps += 1
        # Walk down for as long as the model's own choice is among the guesses.
        children = {pair: node for node, pair in enumerate(zip(parents, tokens, strict=True))}
        path = [0]
        while True:
            output.append(int(logits[path[-1]].argmax()))
            if (path[-1], output[-1]) not in children:
                break
            path.append(children[path[-1], output[-1]])
        sequence.cache.commit({0: path[-1]})  # Keeps this path's K and V, and drops the rest.
        learn(tokens, logits)
        learn([tokens[node] for node in path], logits[path])  # The real text has the last word.
    return output[:count], steps


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="what `ropewalk compile` wrote")
    parser.add_argument("prompt")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    arguments = parser.parse_args()
    count = arguments.max_new_tokens

    tokenizer = Tokenizer.from_file(str(arguments.folder / "tokenizer.json"))
    prompt = tokenizer.encode(arguments.prompt).ids
    sequence = Sequence(arguments.folder, len(prompt) + count + TREE_ROOM)
    tokens, steps = speculative(sequence, prompt, count)
    print(tokenizer.decode(prompt + tokens))
    if tokens != greedy(sequence, prompt, count):
        raise SystemExit("These are not the tokens of greedy decoding.")
    print(f"The same {count} tokens as greedy decoding, in {steps} steps.")


if __name__ == "__main__":
    main()
