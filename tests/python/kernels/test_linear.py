"""ropewalk.linear against float64."""

import numpy as np
import pytest
import torch

import layer_calls as calls
import layer_reference as reference
from arrays import FLOAT_TYPES, assert_same_bits, normal, rounded, to_numpy, to_torch
from layer_calls import function, linear_arguments
from layer_reference import assert_close

every_type = pytest.mark.parametrize("dtype", FLOAT_TYPES)

# The sizes of the weights, and what goes with them.
FUSIONS = {
    "plain": ((77,), {}),
    "bias": ((130,), {"biases": (True,)}),
    "qkv": ((96, 24, 24), {"norm": "rms"}),
    "odd-qkv": ((67, 1, 33), {"norm": "layer", "biases": (True, False, True)}),
    "two": ((5, 200), {"norm": "gemma", "biases": (False, True), "residual": True}),
    "residual": ((192,), {"residual": True}),
    "relu": ((50,), {"biases": (True,), "activation": "relu", "residual": True}),
    "gelu": ((136,), {"norm": "layer", "biases": (True,), "activation": "gelu"}),
    "gelu-tanh": ((40, 9), {"norm": "bare", "activation": "gelu_tanh"}),
    "swiglu": ((203, 203), {"norm": "rms", "activation": "silu", "gated": True}),
    "geglu-halves": ((2 * 75,), {"biases": (True,), "activation": "gelu_tanh", "gated": True}),
    "bilinear": ((8, 8), {"biases": (False, True), "gated": True, "residual": True}),
    "logits": ((1001,), {"norm": "rms", "out_dtype": "float32"}),
    "wide-residual": ((64,), {"biases": (True,), "residual": True, "out_dtype": "float32"}),
}


def problem(rows, features, sizes, dtype, biases=(), norm=None, residual=False, **options):
    rng = np.random.default_rng([rows, features, *sizes])
    options["x"] = normal(rng, (rows, features), dtype)
    options["weights"] = [
        rounded(normal(rng, (size, features), "float32") / features**0.5, dtype) for size in sizes
    ]
    options["biases"] = [
        normal(rng, size, dtype) if wanted else None
        for size, wanted in zip(sizes, biases, strict=False)
    ]
    if residual:
        width = sum(sizes) // (2 if options.get("gated") else 1)
        options["residual"] = normal(rng, (rows, width), dtype)
    return options | (calls.norm_options(rng, norm, features, dtype) if norm else {})


def fused(name, rows, features, dtype):
    sizes, options = FUSIONS[name]
    return problem(rows, features, sizes, dtype, **options)


def check(device, options, **how):
    out = calls.linear(device, **how, **options)
    options = {name: value for name, value in options.items() if name != "out_dtype"}
    rounds_sums = device == "cuda" and len(options["x"]) > 128
    assert_close(out, reference.linear(**options, rounds_sums=rounds_sums))
    return out


def rows_of(options, rows):
    return options | {name: options[name][rows] for name in ("x", "residual") if name in options}


@every_type
@pytest.mark.parametrize("name", FUSIONS)
def test_fusions_dense_and_strided(device, dtype, name):
    for rows, features in [(1, 264), (7, 64), (33, 1096), (150, 136)]:
        options = fused(name, rows, features, dtype)
        out, strided = check(device, options, constant=True), check(device, options, padding=3)
        if rows <= 128:
            assert_same_bits(strided, out)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["odd-qkv", "swiglu", "relu"])
def test_tiny(device, dtype, name):
    for rows, features in [(1, 8), (3, 584), (19, 72), (130, 24)]:
        check(device, fused(name, rows, features, dtype), padding=1)


def check_exactly(device, dtype, row_counts, features, sizes):
    """Small integers give exact sums in any order, so a single lost or repeated product shows."""
    rng = np.random.default_rng(features)
    x, *weights = (
        rng.integers(-3, 4, (size, features), np.int8).astype(np.float32)
        for size in (max(row_counts), *sizes)
    )
    expected = x @ np.concatenate(weights).T
    x, *weights = (calls.place(rounded(matrix, dtype), device) for matrix in (x, *weights))
    for rows in row_counts:
        out = calls.Guarded.output((rows, sum(sizes)), "float32", device)
        function("linear")(*linear_arguments(x[:rows], weights, out.tensor, constant=rows % 2 == 0))
        np.testing.assert_array_equal(out.read(), expected[:rows], f"with {rows} rows")


@every_type
@pytest.mark.parametrize(
    ("features", "sizes"),
    [
        (8, (1,)),
        (8, (50257,)),
        (72, (4099,)),
        (576, (576, 192, 192)),
        (776, (15, 17, 63)),
        (2056, (129,)),
        (4096, (65, 64)),
        (14336, (1,)),
        (14336, (72,)),
    ],
    ids=str,
)
def test_every_product_counts_once(device, dtype, features, sizes):
    check_exactly(device, dtype, [1, 2, 8, 9, 17, 40, 65, 128, 129], features, sizes)


@every_type
def test_every_row_count(device, dtype):
    check_exactly(device, dtype, [*range(1, 131), 255, 257, 1000], 200, (70, 31))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("dtype", "features", "sizes"),
    [
        ("float16", 4096, (4096, 1024, 1024)),
        ("bfloat16", 14336, (4096,)),
        ("bfloat16", 2048, (8192, 8192)),
        ("float16", 768, (50257,)),
        ("float16", 11000, (2888,)),
        ("float32", 3584, (3584, 512, 512)),
    ],
    ids=str,
)
def test_weights_that_fill_the_gpu(dtype, features, sizes):
    check_exactly("cuda", dtype, [1, 8, 13, 32, 64, 100, 128, 300], features, sizes)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("rows", range(77, 208, 8))
def test_tiles_of_every_height(dtype, rows):
    """One wave of blocks takes all rows. On Hopper only the kernel for few rows writes float32."""
    check("cuda", problem(rows, 392, (16000,), dtype, residual=True, out_dtype="float32"))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("rows", "features", "sizes", "options"),
    [
        pytest.param(129, 72, (40, 40), {"gated": True}, marks=pytest.mark.sanitize),
        pytest.param(300, 520, (264, 8), {"residual": True}, marks=pytest.mark.sanitize),
        (512, 512, (4096, 1024, 1000), {"norm": "rms", "biases": (True, False, True)}),
        (500, 456, (2 * 14328,), {"biases": (True,), "activation": "silu", "gated": True}),
        (512, 1096, (2048, 512, 504), {"biases": (True, False, True), "residual": True}),
        (512, 1096, (3064,), {"activation": "gelu", "residual": True}),
        (512, 264, (6136,), {"biases": (True,), "residual": True}),
        (450, 2056, (2040,), {"biases": (True,), "residual": True}),
        (512, 1024, (1528, 1528), {"activation": "silu", "gated": True}),
        (385, 1024, (8184, 8184), {"activation": "gelu_tanh", "gated": True}),
        (2047, 1032, (4088,), {"biases": (True,), "residual": True}),
        (4100, 1032, (4088,), {"biases": (True,), "residual": True}),  # cuBLASLt's on Hopper too
        (4500, 64, (3000,), {"biases": (True,), "activation": "gelu"}),
        (300, 776, (5112,), {"biases": (True,), "residual": True}),
        (270, 520, (2552, 2552), {"activation": "gelu", "gated": True}),
        (160, 1032, (6136,), {"norm": "layer"}),
        (360, 264, (8312, 8312), {"activation": "silu", "gated": True}),
        (1000, 776, (760,), {"biases": (True,), "activation": "relu", "residual": True}),
        (1000, 776, (2296,), {"biases": (True,), "activation": "gelu_tanh"}),
        (1000, 520, (376, 376), {"activation": "gelu_tanh", "gated": True}),
        (1000, 520, (1192, 1192), {"activation": "silu", "gated": True, "residual": True}),
        (850, 520, (4344,), {"activation": "gelu", "residual": True}),
        (700, 136, (512, 512), {"activation": "relu", "gated": True, "residual": True}),
    ],
    ids=str,
)
def test_many_aligned_rows(dtype, rows, features, sizes, options):
    check("cuda", problem(rows, features, sizes, dtype, **options))


@every_type
@pytest.mark.parametrize("features", [1, 3, 17, 95, 769, 1543])
def test_the_cpu_takes_any_number_of_features(dtype, features):
    for rows in (1, 5, 21):
        check("cpu", fused("two", rows, features, dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["odd-qkv", "geglu-halves"])
def test_the_cpu_widens_16_bit_weights_exactly(dtype, name):
    for rows in (2, 30):
        options = fused(name, rows, 803, "float32")
        narrow = [rounded(weight, dtype) for weight in options["weights"]]
        wide = check("cpu", options | {"weights": [rounded(w, "float32") for w in narrow]})
        assert_same_bits(calls.linear("cpu", **options | {"weights": narrow}), wide)


def test_more_rows_than_the_cpu_packs_at_once():
    check("cpu", problem(1100, 8192, (3,), "float16", residual=True, out_dtype="float32"))


@every_type
@pytest.mark.parametrize(
    ("name", "features"), [("odd-qkv", 328), ("swiglu", 2056), ("wide-residual", 8192)]
)
def test_a_row_has_the_same_bits_in_any_batch(device, dtype, name, features):
    options = fused(name, 128 if device == "cuda" else 200, features, dtype)
    together = calls.linear(device, **options)
    for count in (1, 2, 3, 5, 8, 9, 12, 13, 16, 17, 32, 33, 64, 65, 127):
        rows = np.random.default_rng(count).permutation(128)[:count]
        alone = calls.linear(device, **rows_of(options, rows))
        assert_same_bits(alone, together[rows], f"a batch of {count}")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("features", "size"), [(1024, 4096), (584, 3000), (2048, 1024), (576, 576)]
)
def test_splits_in_series_and_short_tiles_change_no_bit(features, size):
    options = problem(128, features, (size,), "bfloat16", residual=True, out_dtype="float32")
    together = check("cuda", options)
    for count in (1, 16, 17, 40, 64, 100):
        alone = calls.linear("cuda", **rows_of(options, slice(count)))
        assert_same_bits(alone, together[:count], f"a batch of {count}")


@every_type
def test_ranks_and_single_rows_of_a_batch(device, dtype):
    options = fused("relu", 6, 40, dtype)
    flat = check(device, options)
    nested = {name: options[name].reshape(2, 3, -1) for name in ("x", "residual")}
    assert_same_bits(calls.linear(device, **options | nested), flat.reshape(2, 3, -1))

    x, weight = to_torch(nested["x"], device), to_torch(options["weights"][0], device)
    out = x.new_empty((2, len(weight)))
    function("linear")(*linear_arguments(x[:, -1:], [weight], out))
    assert_close(to_numpy(out), reference.linear(nested["x"][:, -1], options["weights"]))
    function("linear")(*linear_arguments(x[:, :0], [weight], out[:0]))


@pytest.mark.parametrize("rows", [2, 40, 140])
def test_sums_are_float32(device, rows):
    options = problem(rows, 512, (48,), "float16")
    options["x"] = rounded(abs(options["x"]) * 8000, "float16")
    options["weights"] = [rounded(abs(options["weights"][0]) * 1000, "float16")]
    assert check(device, options | {"out_dtype": "float32"}).min() > 1e7
    assert np.isposinf(calls.linear(device, **options)).all()
    # Its squares are far beyond float16.
    check(device, options | {"norm": "rms", "eps": 1e-6, "out_dtype": "float32"})
    for dtype in ("float32", "bfloat16"):
        options = problem(rows, 512, (48,), dtype, activation="gelu_tanh")
        check(device, options | {"x": rounded(options["x"] * 2.0**100, dtype)})


@every_type
@pytest.mark.parametrize("rows", [3, 50, 140])
@pytest.mark.parametrize("name", ["relu", "swiglu"])
def test_nan_and_infinity_stay_in_their_row_and_column(device, dtype, rows, name):
    options = fused(name, rows, 72, dtype)
    clean = calls.linear(device, **options)
    options["x"][0, -1], options["x"][-1, 0] = np.inf, np.nan
    options["weights"][0][7, 0] = np.nan
    out = calls.linear(device, **options)
    assert np.isnan(out[-1]).all() and np.isnan(out[:, 7]).all() and not np.isfinite(out[0]).all()
    assert_same_bits(*(np.delete(result[1:-1], 7, 1) for result in (out, clean)))


class Chain:
    """Calls that each need the one before, through x, the residual, the norm or a weight."""

    SIZE = 328

    def __init__(self, device, dtype, rows):
        options = problem(rows, self.SIZE, (self.SIZE,) * 2, dtype)
        self.x, self.a, self.b = (to_torch(x, device) for x in (options["x"], *options["weights"]))
        self.hidden, self.y = torch.zeros_like(self.x), torch.zeros_like(self.x)
        self.made = torch.zeros_like(self.a)

    def run(self, after_each=lambda: None):
        x, y, hidden, a, b, made = self.x, self.y, self.hidden, self.a, self.b, self.made
        rms, constant = {"norm": "rms", "eps": 1e-5}, {"constant": True}
        swiglu = {"activation": "silu", "gated": True}
        steps = [
            ("linear", linear_arguments(x, [a, b], hidden, **swiglu, **rms, **constant)),
            ("linear", linear_arguments(hidden, [b], y, residual=x, **constant)),
            ("norm", [a, "rms", y[0], None, 1e-5, None, made]),
            ("linear", linear_arguments(y, [made], hidden, norm_weight=made[-1], **rms)),
            ("linear", linear_arguments(b, [a], made, **constant)),
            ("linear", linear_arguments(hidden, [made], y, biases=[made[0]], **rms)),
            ("linear", linear_arguments(y, [a], x, **rms, **constant)),
        ]
        for name, arguments in steps * 3:
            function(name)(*arguments)
            after_each()
        return x


@pytest.mark.cuda
@every_type
@pytest.mark.parametrize("rows", [1, 20, 128, 200])
def test_dependent_calls_eagerly_and_in_a_graph(dtype, rows):
    expected = to_numpy(Chain("cuda", dtype, rows).run(torch.cuda.synchronize))
    assert np.isfinite(expected).all()
    chain = Chain("cuda", dtype, rows)
    first = chain.x.clone()
    torch.cuda._sleep(20_000_000)  # so that the calls queue up, and overlap as far as they can
    assert_same_bits(chain.run(), expected)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chain.run()
    for _ in range(20):
        chain.x.copy_(first)
        graph.replay()
        assert_same_bits(chain.x, expected)


def test_weights_may_change_between_calls(device):
    options = problem(40, 64, (32,), "float32")
    x, weight = to_torch(options["x"], device), to_torch(options["weights"][0], device)
    out = x.new_empty((40, 32))
    for _ in range(2):
        function("linear")(*linear_arguments(x, [weight], out))
        assert_close(to_numpy(out), reference.linear(options["x"], [to_numpy(weight)]))
        weight += 1
    assert np.isfinite(to_numpy(Chain(device, "float16", 2).run())).all()


def test_weights_without_rows(device):
    x, weight, empty = (torch.ones(rows, 8, device=device) for rows in (2, 6, 0))
    for weights, features in (([empty], 0), ([empty, weight], 6), ([weight, empty, weight], 12)):
        out = zeros(2, features, device=device)
        function("linear")(*linear_arguments(x=x, weights=weights, out=out))
        assert out.tolist() == [[8.0] * features] * 2


def zeros(*shape, device="cpu"):
    return torch.zeros(shape, device=device)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"out": zeros(2, 5)}, "out has 5 features, expected the 6"),
        ({"out": zeros(1, 3, 6)}, "out has 3 rows, expected the 2 of x"),
        ({"residual": zeros(1, 3, 6)}, "residual has 3 rows"),
        ({"x": zeros(2, 3, 8)[:, :2], "out": zeros(4, 6)}, "x has .* evenly spaced rows"),
        ({"x": zeros(2, 0), "weights": [zeros(6, 0)]}, "input features K is 0"),
        ({"weights": [zeros(3, 8), None, zeros(3, 8)]}, "weight1 is None"),
        ({"biases": [None, None, zeros(1)]}, "weight2 is None"),
        ({"weights": [zeros(13, 8)], "gated": True}, "an even number"),
        ({"weights": [zeros(6, 8), zeros(7, 8)], "gated": True}, "two weights of one shape"),
        ({"weights": [zeros(6, 8)] * 3, "gated": True}, "two weights of one shape"),
        ({"x": zeros(2, 8).half()}, "weight has another dtype than x"),
        ({"activation": "swish"}, "activation is 'swish'"),
        ({"activation": ""}, "activation is ''"),
        ({"norm": "batch", "eps": 1.0}, "norm is 'batch'"),
        ({"norm": "rms"}, "eps is None"),
        ({"norm": "rms", "eps": -1.0}, "eps is -1"),
        ({"norm": "rms", "eps": 1.0, "weight_offset": 1.0}, "without norm_weight"),
        ({"norm_weight": zeros(8)}, "norm is None"),
    ],
)
def test_refusals(change, message):
    arguments = {"x": zeros(2, 8), "weights": [zeros(6, 8)], "out": zeros(2, 6)} | change
    with pytest.raises(ValueError, match=f"ropewalk.linear: .*{message}"):
        function("linear")(*linear_arguments(**arguments))


@pytest.mark.cuda
def test_cuda_refuses_what_is_not_aligned():
    wide, out = zeros(6, 18, device="cuda"), zeros(6, 6, device="cuda")
    good = zeros(6, 16, device="cuda")
    for x, weight, message in [
        (good[:, :12], good[:, :12], "K is 12"),
        (good[:, 1:9], good[:, :8], "x starts at address"),
        (good, wide[:, :16], "weight has a stride of 18"),
        (good, good.half(), "weight has another dtype than x"),
        (good[:1].expand(6, 16), good, "x has a stride of 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            function("linear")(*linear_arguments(x, [weight], out))
