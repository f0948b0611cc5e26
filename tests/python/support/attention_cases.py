"""The one list of attention cases, for every device.

On CUDA a sequence with one token or at most 32 rows (tokens x GQA group) takes the decode kernel
and any other a prefill kernel, so most settings come as a "decode" and a "prefill" case. A name
then tells which kernel is wrong.
"""

from arrays import E5M2, FLOAT_TYPES
from attention_batch import Case

HALVES = ("float16", "bfloat16")
DECODE = ((1, 1), (1, 17), (1, 300), (2, 131), (1, 64), (1, 1100))
PREFILL = ((40, 40), (150, 150), (70, 333))
MIXED = ((1, 700), (0, 9), (130, 130), (3, 0), (5, 77), (0, 0), (1, 1), (200, 461), (50, 20))
WORK = {"decode": DECODE, "prefill": PREFILL}
EDGES = (1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 191, 192, 193, 255, 256, 257)
SPLIT_EDGES = (511, 512, 513, 1023, 1024, 1025, 2047, 2048, 2049, 4095, 4097)
MLA = {"layout": "mla", "dim": 576, "v_dim": 512, "sm_scale": 192**-0.5}

CASES = {}
TINY_CASES = {}


def add(name, lengths, into=CASES, **settings):
    assert name not in into, name
    into[name] = Case(tuple(lengths), **settings)


def add_both(name, **settings):
    for work, lengths in WORK.items():
        add(f"{work}-{name}", lengths, **settings)


for dtype in FLOAT_TYPES:
    for layout in ("ragged", "paged", "pair"):
        common = {"layout": layout, "dtype": dtype}
        add_both(f"{layout}-{dtype}", dim=128, **common)
        add(f"mixed-{layout}-{dtype}", MIXED, **common)
        add(f"strided-{layout}-{dtype}", MIXED, strided=True, index="int64", **common)
    for scores in ("flat", "rising", "falling"):
        add_both(f"{scores}-{dtype}", scores=scores, dtype=dtype, dim=128)
    add_both(f"qk192-v128-{dtype}", layout="ragged", dtype=dtype, dim=192, v_dim=128, heads=(3, 3))
    add_both(f"all-options-{dtype}", dtype=dtype, window=90, soft_cap=3.0, sinks=True, sm_scale=0.2)
    add_both(f"mla16-{dtype}", heads=(16, 1), dtype=dtype, **MLA)

for heads in ((1, 1), (12, 12), (3, 1), (5, 1), (12, 2), (28, 4), (32, 8), (16, 1), (33, 1)):
    add_both("heads{}to{}".format(*heads), heads=heads, dim=128 if heads[0] % 2 else 64)
for heads in ((64, 1), (64, 8), (71, 1), (160, 1)):
    lengths = ((1, 300), (1, 3), (2, 70), (9, 140))
    add("mixed-heads{}to{}".format(*heads), lengths, heads=heads, dim=128, dtype="bfloat16")

for page_size in (1, 3, 8, 32, 48, 64, 256):
    add_both(f"page{page_size}", page_size=page_size, dim=128)
    add(f"mixed-pair-page{page_size}", MIXED, page_size=page_size, layout="pair", dtype="bfloat16")

for dim in range(8, 257, 8):
    lengths = ((1, 150), (3, 35), (70, 135))
    layout = "ragged" if dim % 24 == 0 else "paged"
    add(f"mixed-dim{dim}", lengths, dim=dim, dtype=HALVES[dim // 8 % 2], layout=layout)
for dim in (8, 72, 256):
    add(f"mixed-dim{dim}-float32", MIXED, dim=dim, dtype="float32")
for dtype in HALVES:
    for layout in ("ragged", "paged"):
        add_both(f"dim256-{layout}-{dtype}", dim=256, layout=layout, dtype=dtype)
add_both("pair-qk192-v128", layout="pair", dim=192, v_dim=128)
add_both("qk64-v128", layout="ragged", dim=64, v_dim=128)
add_both("qk256-v8", layout="ragged", dim=256, v_dim=8)

for layout in ("ragged", "paged"):
    for dim in (64, 128):
        common = {"layout": layout, "dim": dim, "heads": (2, 1)}
        name = f"edges-{layout}-dim{dim}"
        add(f"decode-{name}", [(1, n) for n in EDGES + SPLIT_EDGES], **common)
        add(f"prefill-{name}", [(n, n) for n in EDGES], **common)
        add(f"chunk-{name}", [(33, 33 + n) for n in EDGES], **common)
    add(f"rows-1-to-36-{layout}", [(n, 90) for n in range(1, 37)], layout=layout, heads=(2, 2))
    add(f"mixed-noncausal-{layout}", MIXED, layout=layout, causal=False)
    add(f"prefill-more-rows-than-keys-{layout}", ((300, 20), (140, 0), (200, 129)), layout=layout)
    add(f"no-keys-{layout}", ((1, 0), (70, 0)), layout=layout)
    add(f"no-rows-{layout}", ((0, 5), (0, 0)), layout=layout)
add_both("noncausal", causal=False, dim=128)

for window in (1, 2, 16, 63, 128, 200, 5000):
    add_both(f"window{window}", window=window, dim=128 if window % 2 == 0 else 64)
add_both("window-flat-ragged", window=37, scores="flat", layout="ragged")
add_both("window-noncausal", window=50, causal=False)
add_both("cap50", soft_cap=50.0, sm_scale=1.0, dim=256, dtype="bfloat16")
add_both("cap50-float16", soft_cap=50.0, sm_scale=1.0, dim=256, dtype="float16")
add_both("huge-cap-float16", soft_cap=1e9, dtype="float16")
add_both("huge-cap-float32", soft_cap=1e9, dtype="float32")
add("mixed-largest-cap", MIXED, soft_cap=3.4e38)
add_both("cap1", soft_cap=1.0, dim=128)
add_both("sinks", sinks=True, heads=(16, 2))
add("mixed-sinks-ragged", MIXED, sinks=True, layout="ragged", dim=128)
for sm_scale in (-0.2, 0.0, 1e-5, 1.0):
    add_both(f"scale{sm_scale}", sm_scale=sm_scale)
add_both("negative-scale-capped", sm_scale=-0.3, soft_cap=4.0, window=100)

for dtype in HALVES:
    for dim in (64, 128, 256):
        add_both(f"fp8-dim{dim}-{dtype}", fp8=True, dim=dim, dtype=dtype)
add("mixed-fp8-pair-dim72-page3", MIXED, fp8=True, layout="pair", dim=72, page_size=3)
add("mixed-fp8-dim8", MIXED, fp8=True, dim=8)
add("mixed-fp8-all-options", MIXED, fp8=True, window=90, soft_cap=3.0, sinks=True, heads=(7, 1))

for dtype in HALVES:
    add(f"decode-mla128-{dtype}", ((1, 1), (1, 700), (1, 65)), heads=(128, 1), dtype=dtype, **MLA)
add("mixed-mla128", ((2, 70), (0, 4), (1, 0), (7, 130)), heads=(128, 1), page_size=64, **MLA)
add("mixed-mla5-noncausal", MIXED, heads=(5, 1), causal=False, page_size=1, index="int64", **MLA)
for heads in (16, 128):
    options = {"window": 90, "soft_cap": 3.0, "sinks": True}
    add(f"mixed-mla{heads}-all-options", ((1, 300), (5, 77)), heads=(heads, 1), **options, **MLA)
add("mixed-mla-fp8", MIXED, heads=(16, 1), fp8=True, **MLA)
add("mixed-mla-small-latent", MIXED, layout="mla", dim=48, v_dim=32, page_size=3)
add("mixed-mla-latent256", MIXED, layout="mla", dim=288, v_dim=256, strided=True)

# Each mask on each kind of kernel.
SPANS = ((3, 9), (60, 150), (0, 0), (140, 400), (690, 700))
for name, settings in {
    "two-sided": {"causal": False, "window": 40, "window_right": 70},
    "right-only": {"causal": False, "window_right": 1},
    "chunk": {"chunk": 100},
    "chunk-noncausal-window": {"chunk": 48, "causal": False, "window": 30},
    "spans": {"spans": SPANS},
    "spans-window-chunk": {"spans": SPANS, "window": 33, "chunk": 256, "index": "int64"},
    "alibi": {"alibi": 1},
    "alibi-noncausal-capped": {"alibi": 2, "causal": False, "soft_cap": 4.0, "sinks": True},
    "bias": {"bias": "q", "causal": False},
    "bias-alibi": {"bias": "float32", "bias_shape": "H1K", "alibi": 2, "window": 150},
    "bias-of-rows": {"bias": "q", "bias_shape": "B1R1", "sinks": True},
    "bool": {"bias": "bool", "bias_shape": "B1RK", "soft_cap": 6.0},
}.items():
    add(f"mixed-{name}-ragged", MIXED, layout="ragged", dim=128, **settings)
    add(f"mixed-{name}-dim256", MIXED, dim=256, dtype="bfloat16", heads=(3, 1), **settings)
    add(f"mixed-{name}-fp8", MIXED, fp8=True, heads=(6, 2), **settings)
    add(f"mixed-{name}-float32", MIXED, dtype="float32", dim=16, block_table=True, **settings)
    add(f"mixed-{name}-dim512", ((1, 300), (70, 200), (9, 77)), dim=512, heads=(2, 1), **settings)
    add(f"mixed-{name}-mla", ((1, 300), (9, 145)), heads=(5, 1), **MLA, **settings)
add("mixed-bias-dim64", MIXED, bias="q", dtype="bfloat16")
add("mixed-bias-qk192-v128", MIXED, layout="ragged", dim=192, v_dim=128, bias="bool")
add("mixed-bias-latent256", MIXED, layout="mla", dim=288, v_dim=256, bias="q", bias_shape="RK")
add("long-alibi", ((1, 9000), (20, 6200)), alibi=1)
add("long-chunk", ((1, 20000), (20, 15000)), chunk=8192, heads=(2, 1))
add(
    "prefill-long-two-sided",
    ((1100, 1100),),
    heads=(2, 1),
    dim=128,
    causal=False,
    window=65,
    window_right=64,
)

for layout in ("paged", "pair", "mla"):
    add(f"mixed-blocks-{layout}", MIXED, layout=layout, block_table=True, dim=128)
add("mixed-blocks-page1", MIXED, block_table=True, page_size=1, index="int64", window=50)
add("mixed-blocks-one-page", MIXED, block_table=True, page_size=701, dtype="bfloat16")
add("mixed-blocks-no-keys", ((1, 0), (70, 0)), block_table=True)
add("splits-blocks", ((20, 6144), (1, 9001), (33, 50)), block_table=True)

for dtype in FLOAT_TYPES:
    add_both(f"dim512-{dtype}", dim=512, heads=(8, 4), dtype=dtype)
add("mixed-dim512-ragged", MIXED, dim=512, heads=(8, 1), layout="ragged", strided=True)
add("mixed-dim512-page3", MIXED, dim=512, heads=(1, 1), page_size=3, dtype="bfloat16")
add("mixed-dim512-group40", ((1, 150), (7, 90)), dim=512, heads=(40, 1), sinks=True, window=70)
add("mixed-dim512-fp8", MIXED, dim=512, heads=(2, 2), fp8=True)
add("prefill-dim512-long", ((600, 600),), dim=512, heads=(2, 1), layout="ragged")
add("splits-dim512", ((1, 9000), (20, 3500)), dim=512, heads=(2, 1))
for dim, v_dim in ((264, 264), (320, 320), (384, 64), (64, 512), (576, 512)):
    add(f"mixed-qk{dim}-v{v_dim}", MIXED, layout="pair", dim=dim, v_dim=v_dim, heads=(2, 1))

for dtype in HALVES:
    add(f"mixed-e5m2-{dtype}", MIXED, fp8=True, fp8_type=E5M2, dtype=dtype, dim=128)
    add(f"mixed-head-scales-{dtype}", MIXED, fp8=True, head_scales=True, dtype=dtype, heads=(6, 3))
add("mixed-head-scales-16-bit", MIXED, head_scales=True, sinks=True, soft_cap=5.0)
add("mixed-head-scales-float32", MIXED, head_scales=True, dtype="float32")
add("mixed-head-scales-mla", MIXED, heads=(2, 1), fp8=True, fp8_type=E5M2, head_scales=True, **MLA)
add("splits-head-scales", ((1, 9000), (20, 6200)), head_scales=True)

add("decode-long", ((1, 20000), (1, 5), (4, 9001)), heads=(4, 1), dim=128)
add("decode-long-float32", ((1, 20000),), heads=(2, 1), dtype="float32")
add("decode-long-rising", ((1, 12345),), dtype="bfloat16", scores="rising", sinks=True)
add("decode-long-window", ((1, 20000), (3, 4100)), window=4096, heads=(7, 1))
add("decode-long-fp8", ((1, 16385),), fp8=True, heads=(8, 1), dim=128)
add("decode-long-mla", ((1, 6000),), heads=(16, 1), **MLA)
add("prefill-long-chunk", ((70, 20000),), heads=(2, 1), dim=128)
add("prefill-long-window", ((300, 6000),), heads=(2, 1), window=1000, dtype="bfloat16")
add("prefill-long", ((1500, 1500),), heads=(2, 1), dim=128, layout="ragged")

# CUDA uses split-KV for these. Several blocks share the splits, unless empty sequences make the
# batch look like decode: then one block takes them in series.
FEW_OVER_MANY = ((20, 6144), (1, 50), (70, 9001), (33, 6143))
for way, padding in {"parallel": (), "serial": ((0, 0),) * 124}.items():
    for name, settings in {
        "dim64": {"scores": "rising", "sinks": True},
        "dim128": {"dim": 128, "dtype": "bfloat16", "scores": "falling", "page_size": 3},
        "dim256": {"dim": 256, "window": 7000, "soft_cap": 5.0},
        "qk192-v128": {"layout": "pair", "dim": 192, "v_dim": 128, "causal": False},
        "fp8": {"dim": 128, "fp8": True},
        "fp8-dim256": {"dim": 256, "dtype": "bfloat16", "fp8": True, "page_size": 1},
        "fp8-alibi": {"dim": 72, "fp8": True, "alibi": 1},
    }.items():
        add(f"splits-{way}-{name}", FEW_OVER_MANY + padding, heads=(4, 2), **settings)
add("splits-short", ((9, 1536), (16, 1535), (32, 2100), (64, 3072)), heads=(8, 2), dim=128)
add("splits-mla", ((1, 6200), (2, 4096)), heads=(40, 1), **MLA)
add("splits-mla16", ((1, 8192), (1, 8193), (3, 3100), (1, 70), (2, 9000)), heads=(16, 1), **MLA)

# More work than a persistent grid has blocks, and more sequences than a block has threads.
add("decode-many", [(1, 1 + 37 * i % 700) for i in range(150)], heads=(8, 4))
add("prefill-many", [(33 + 7 * i, 40 + 11 * i) for i in range(24)], heads=(8, 8))
# On Hopper a block then meets tiles with rows for both warpgroups, for one, and in a pair for none.
UNEVEN_TILES = [(rows, rows + 37 * i) for i, rows in enumerate((40, 100, 150, 64, 129, 321) * 3)]
for name, settings in {
    "pairs": {"dim": 128, "heads": (64, 8)},
    "fp8": {"dim": 128, "dtype": "bfloat16", "fp8": True},
    "fp8-pairs": {"dim": 128, "heads": (64, 8), "fp8": True, "window": 300},
    "e5m2-dim256": {"dim": 256, "dtype": "bfloat16", "fp8": True, "fp8_type": E5M2},
    "page1-cap": {"dim": 80, "page_size": 1, "soft_cap": 5.0},
    "bias": {"bias": "q"},
}.items():
    add(f"prefill-uneven-{name}", UNEVEN_TILES, **{"heads": (8, 8), **settings})
add("mixed-many", [((1, 0, 2, 1, 40)[i % 5], i % 53) for i in range(2100)], heads=(2, 1), dim=32)

# Small enough for compute-sanitizer, and between them they reach every kernel.
TINY = ((1, 600), (0, 3), (2, 0), (3, 19), (45, 150))
for name, settings in {
    "float32": {"dtype": "float32", "window": 100},
    "dim64": {},
    "dim64-ragged": {"layout": "ragged", "dtype": "bfloat16"},
    "dim128": {"dim": 128, "dtype": "bfloat16"},
    "dim128-ragged": {"dim": 128, "layout": "ragged", "causal": False},
    "dim256": {"dim": 256},
    "dim72-page3": {"dim": 72, "page_size": 3, "index": "int64"},
    "dim8-page1": {"dim": 8, "page_size": 1},
    "pair-strided": {"layout": "pair", "strided": True, "page_size": 48, "dim": 128},
    "qk192-v128": {"layout": "ragged", "dim": 192, "v_dim": 128},
    "group7-options": {"heads": (7, 1), "window": 70, "soft_cap": 5.0, "sinks": True},
    "group40": {"heads": (40, 1)},
    "fp8": {"fp8": True, "dim": 128},
    "fp8-dim72": {"fp8": True, "dim": 72, "dtype": "bfloat16"},
    "dim512": {"dim": 512},
    "blocks-masks": {"block_table": True, "chunk": 100, "spans": ((100, 130),)},
    "bias": {"bias": "q", "alibi": 2},
    "e5m2-bool": {"fp8": True, "fp8_type": E5M2, "head_scales": True, "bias": "bool"},
    "mla16": {"heads": (16, 1), **MLA},
}.items():
    add(f"tiny-{name}", TINY, TINY_CASES, **{"heads": (2, 1), **settings})
add("tiny-decode", ((1, 600), (1, 19)), TINY_CASES, heads=(4, 1), dim=128)
add("tiny-decode-mla16", ((1, 300), (1, 19)), TINY_CASES, heads=(16, 1), **MLA)
add("tiny-prompts", ((150, 150), (40, 40)), TINY_CASES, heads=(2, 1), dim=128, layout="ragged")
add("tiny-prompts-many", ((40, 40), (100, 130)) * 6, TINY_CASES, heads=(8, 8))
add("tiny-prompts-many-fp8", ((40, 40), (100, 130)) * 6, TINY_CASES, heads=(8, 8), fp8=True)
add("tiny-splits", ((20, 6200),), TINY_CASES, heads=(2, 1))
add("tiny-splits-serial", ((20, 6200), *((0, 0),) * 20), TINY_CASES, heads=(2, 1))
add("tiny-splits-fp8", ((20, 1600), (1, 300)), TINY_CASES, heads=(2, 1), fp8=True)
add("tiny-splits-mla", ((1, 8200),), TINY_CASES, heads=(16, 1), **MLA)
add("tiny-mla128", ((1, 150), (2, 9)), TINY_CASES, heads=(128, 1), **MLA)
