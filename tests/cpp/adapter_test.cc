#include <cstring>
#include <limits>
#include <memory>

#include "harness.h"
#include "test_tensor.h"
#include "tvm_wrapper/adapter/bind.h"

namespace ropewalk::adapter {
namespace {

using namespace testing;

alignas(64) float memory[4][256];

constexpr Signature kScale("scale", "x: float32[T,D], factor: float, y: mut float32[T,D] = x");

std::string chosen;

void Scale(const Call<kScale>& call, const float* __restrict__ x, double factor,
           float* __restrict__ y) {
  chosen = "restrict";
  for (int t = 0; t < call.Size("T"); ++t) {
    for (int d = 0; d < call.Size("D"); ++d) {
      y[call["y"].AsRows(y).Offset(t, d)] = factor * x[call["x"].AsRows(x).Offset(t, d)];
    }
  }
}

void ScaleInPlace(const Call<kScale>&, const float*, double, float*) { chosen = "in place"; }

// The entry that ran, or the error.
template <class... Values>
std::string Choice(const Values&... values) {
  chosen = "";
  const std::string outcome = Outcome(Bind<kScale>(Scale, ScaleInPlace), values...);
  CHECK(outcome == "ok" || chosen.empty(), "an entry ran before the refusal");
  return outcome == "ok" ? chosen : outcome;
}

// An entry that drifts from its signature does not compile.
template <class... Parameters>
using EntryWith = void (*)(const Call<kScale>&, Parameters...);
template <class... Entries>
concept Binds = requires(Entries... entries) { Bind<kScale>(entries...); };
using Right = EntryWith<const float*, double, float*>;
static_assert(Binds<Right, Right>);
static_assert(!Binds<Right>, "the in-place entry is missing");
static_assert(!Binds<EntryWith<const float*, double>, Right>, "a parameter was dropped");
static_assert(!Binds<EntryWith<const float*, double, float*, int64_t>, Right>, "one was added");
static_assert(!Binds<EntryWith<const float*, float*, double>, Right>, "two changed places");
static_assert(!Binds<EntryWith<const float*, float, float*>, Right>, "a scalar narrowed");
static_assert(!Binds<EntryWith<const void*, double, float*>, Right>, "a pointer lost its type");
static_assert(!Binds<EntryWith<float*, double, float*>, Right>, "an input became an output");
static_assert(!Binds<Right, EntryWith<const float*, double, const float*>>, "in place drifted");
static_assert(std::is_same_v<Pointer<float, Aliasing::kDisjoint>, float* __restrict__>);
static_assert(std::is_same_v<Pointer<float, Aliasing::kInPlace>, float*>);

const TestTensor kX{memory[0], kF32, {4, 8}};
const TestTensor kY{memory[1], kF32, {4, 8}};

TEST(DisjointTensorsTakeTheRestrictEntry) {
  CHECK_EQ(Choice(kX, 2.0, kY), "restrict");
  CHECK_EQ(Choice(kX, 2.0, kX.At(4 * 8 * 4)), "restrict");
}

TEST(SlicesOfOneBufferTakeTheRestrictEntry) {
  const TestTensor left{memory[0], kF32, {4, 8}, {16, 1}};
  CHECK_EQ(Choice(left, 2.0, left.At(8 * 4)), "restrict");
}

TEST(IdenticalTensorsTakeTheInPlaceEntry) {
  CHECK_EQ(Choice(kX, 2.0, kX), "in place");
  CHECK_EQ(Choice(kX.At(32), 2.0, TestTensor{memory[0] + 8, kF32, {4, 8}, {8, 1}}), "in place");
}

TEST(AnyOtherOverlapIsRefused) {
  const std::string refusal =
      "ValueError: ropewalk.scale: y partly overlaps x, expected either the very same view or no "
      "memory in common, since it is written";
  const TestTensor left{memory[0], kF32, {4, 8}, {16, 1}};
  CHECK_EQ(Choice(kX, 2.0, kX.At(4)), refusal);
  CHECK_EQ(Choice(left, 2.0, left.At(7 * 4)), refusal);
  CHECK_EQ(Choice(kX, 2.0, TestTensor{memory[0], kF32, {4, 8}, {1, 4}}), refusal);
  CHECK_EQ(Choice(kX, 2.0, TestTensor{memory[0] + 48, kF32, {4, 8}, {-8, 1}}), refusal);
  CHECK_EQ(Choice(kX, 2.0, TestTensor{memory[1], kF32, {4, 8}, {0, 1}}),
           "ValueError: ropewalk.scale: y has shape [4, 8] and strides [0, 1], expected no overlap "
           "between its own elements, since it is written");
}

TEST(ByteOffsetsAndStridesAreHonoured) {
  for (int i = 0; i < 256; ++i) memory[0][i] = i;
  std::memset(memory[1], 0, sizeof(memory[1]));
  const TestTensor x{memory[0], kF32, {2, 2}, {10, 1}, 16};
  const TestTensor y{memory[1], kF32, {2, 2}, {}, 8};
  CHECK_EQ(Choice(x, 2, y), "restrict");
  const float expected[] = {0, 0, 8, 10, 28, 30, 0};
  for (int i = 0; i < 7; ++i) CHECK_EQ(memory[1][i], expected[i]);
}

TEST(ErrorsNameTheFunctionTheArgumentAndBothValues) {
  CHECK_EQ(Choice(kX, kY), "TypeError: ropewalk.scale: got 2 arguments, expected 3 (x, factor, y)");
  CHECK_EQ(Choice(nullptr, 2.0, kY),
           "TypeError: ropewalk.scale: x is None, expected a tensor [T,D]");
  CHECK_EQ(Choice(kX, "two", kY), "TypeError: ropewalk.scale: factor is a str, expected a float");
  CHECK_EQ(Choice(kX, std::numeric_limits<double>::infinity(), kY),
           "ValueError: ropewalk.scale: factor is inf, expected a finite number");
  CHECK_EQ(Choice(kX, 2.0, TestTensor{memory[1], kF16, {4, 8}}),
           "TypeError: ropewalk.scale: y has dtype float16, expected float32");
  CHECK_EQ(Choice(kX, 2.0, TestTensor{memory[1], kF32, {32}}),
           "ValueError: ropewalk.scale: y has rank 1 and shape [32], expected [T,D]");
  CHECK_EQ(Choice(kX, 2.0, TestTensor{memory[1], kF32, {4, 7}}),
           "ValueError: ropewalk.scale: y has shape [4, 7], expected [T,D] with D = 8 (from x)");
  CHECK_EQ(Choice(kX, 2.0, kY.On({kDLCUDA, 1})),
           "ValueError: ropewalk.scale: y is on device cuda:1, expected cpu (that of x)");
  CHECK_EQ(Choice(kX.On({kDLCUDA, 0}), 2.0, kY.On({kDLCUDA, 1})),
           "ValueError: ropewalk.scale: y is on device cuda:1, expected cuda:0 (that of x)");
  CHECK_EQ(Choice(kX.On({kDLMetal, 0}), 2.0, kY),
           "ValueError: ropewalk.scale: x is on device DLPack device type 8, expected cpu or cuda");
  CHECK_EQ(Choice(TestTensor{nullptr, kF32, {4, 8}}, 2.0, kY),
           "ValueError: ropewalk.scale: x has a null address, expected memory");
  CHECK(Choice(kX.At(2), 2.0, kY).ends_with("expected one aligned to 4 bytes"));
}

TEST(AbsurdSizesAndStridesAreRefused) {
  constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();
  for (const int64_t size : {int64_t{-1}, int64_t{1} << 31, kHuge}) {
    CHECK(Choice(TestTensor{memory[0], kF32, {size, 8}}, 2.0, kY).ends_with("of 1073741824"), size);
  }
  for (const int64_t stride : {kHuge, -kHuge - 1, int64_t{1} << 58}) {
    const TestTensor x{memory[0], kF32, {4, 8}, {stride, 1}};
    CHECK(Choice(x, 2.0, kY).ends_with("fits in memory"), stride);
  }
}

constexpr Signature kSplit("split",
                           "qkv: real[T,Hq+2*Hkv,D], k: mut stored[T,Hkv*D]|[T,Hkv,D], D: int, "
                           "indptr: index[B+1]?, lengths: index[B]|[3,B]?");

struct Seen {
  int hq, hkv, b;
  Layout k;
  Indices indptr, last_row;
};

tvm::ffi::Function Split(Seen& seen) {
  return Bind<kSplit>([&seen](const Call<kSplit>& call, const void* __restrict__,
                              void* __restrict__, int64_t, Indices indptr, const Layout& lengths) {
    seen = {call.Size("Hq"), call.Size("Hkv"), call.Size("B"), call["k"], indptr, lengths.Row(2)};
  });
}

const TestTensor kQkv{memory[0], kF16, {2, 7, 8}};

TEST(FormulasAreSolvedAndProductsBecomeTwoAxes) {
  Seen seen;
  const TestTensor indptr{memory[2], kI64, {5}, {2}};
  const TestTensor lengths{memory[3], kI32, {3, 4}};
  const TestTensor flat{memory[1], kFp8, {2, 16}, {40, 1}};
  CHECK_EQ(Outcome(Split(seen), kQkv, flat, 8, indptr, lengths), "ok");
  CHECK(seen.hq == 3 && seen.hkv == 2 && seen.b == 4);
  CHECK(seen.k.rank == 3 && seen.k.dtype == DType::kFloat8E4M3);
  CHECK(seen.k.strides[0] == 40 && seen.k.strides[1] == 8 && seen.k.strides[2] == 1);
  CHECK(seen.indptr.is_int64 && seen.indptr.byte_stride == 16 && seen.indptr.size == 5);
  CHECK(seen.last_row.data == memory[3] + 8 && seen.last_row.size == 4);
}

TEST(FormulasDtypesAndFeaturesAreChecked) {
  Seen seen;
  const auto with_k = [&seen](const TestTensor& k, int head_dim = 8) {
    return Outcome(Split(seen), kQkv, k, head_dim, nullptr, nullptr);
  };
  CHECK_EQ(with_k({memory[1], kF16, {2, 4, 8}}),
           "ValueError: ropewalk.split: qkv has shape [2, 7, 8], expected [T,Hq+2*Hkv,D] with "
           "Hkv = 4 (from k)");
  CHECK_EQ(with_k({memory[1], kF16, {2, 12}}),
           "ValueError: ropewalk.split: k has shape [2, 12], expected [T,Hkv*D] with D = 8");
  CHECK_EQ(with_k({memory[1], kF16, {2, 16}}, 0),
           "ValueError: ropewalk.split: D is 0, expected a size from 1 to 2^30");
  CHECK_EQ(with_k({memory[1], kF32, {2, 16}}),
           "TypeError: ropewalk.split: k has dtype float32, expected float16 (that of qkv) or "
           "float8_e4m3fn or float8_e5m2");
  CHECK(with_k({memory[1], kF16, {2, 16}, {32, 2}}).ends_with("last dimension (stride 1)"));
}

TEST(AnEmptyTensorIsNotAnAbsentOne) {
  Seen seen;
  const TestTensor qkv{nullptr, kF16, {0, 7, 8}}, k{nullptr, kF16, {0, 2, 8}};
  CHECK_EQ(Outcome(Split(seen), qkv, k, 8, nullptr, nullptr), "ok");
  CHECK(seen.k && !seen.indptr && seen.b == 0);
  CHECK(Outcome(Split(seen), qkv, k, 8, TestTensor{nullptr, kI32, {0}}, nullptr)
            .ends_with("indptr has shape [0], expected [B+1]"));
}

constexpr Signature kScalars("scalars", "count: int?, flag: bool, text: str?");

TEST(ScalarsArriveTyped) {
  std::string seen;
  const auto function = Bind<kScalars>(
      [&seen](const Call<kScalars>&, std::optional<int64_t> count, bool flag,
              std::string_view text) { seen = Join(count.value_or(-1), " ", flag, " ", text); });
  function(nullptr, true, nullptr);
  CHECK_EQ(seen, "-1 1 ");
  function(int64_t{1} << 40, 0, "raw");
  CHECK_EQ(seen, "1099511627776 0 raw");
  for (const char* text : {"small", "too long to be stored inline"}) {
    function(1, 1, tvm::ffi::String(text));
    CHECK_EQ(seen, Join("1 1 ", text));
  }
  CHECK_EQ(Outcome(function, 1.5, true, nullptr),
           "TypeError: ropewalk.scalars: count is the float 1.5, expected an int or None");
  CHECK_EQ(Outcome(function, 1, 2, nullptr),
           "ValueError: ropewalk.scalars: flag is 2, expected a bool, 0 or 1");
}

TEST(ExceptionsOfAnEntryGainItsName) {
  const auto function =
      Bind<kScalars>([](const Call<kScalars>&, std::optional<int64_t>, bool bad, std::string_view) {
        if (bad) throw std::invalid_argument("bad input");
        throw std::runtime_error("failed launch");
      });
  CHECK_EQ(Outcome(function, 0, true, nullptr), "ValueError: ropewalk.scalars: bad input");
  CHECK_EQ(Outcome(function, 0, false, nullptr), "RuntimeError: ropewalk.scalars: failed launch");
}

TEST(ASecondRegistrationKeepsTheFirst) {
  RegisterGlobal("ropewalk.twice", "()", tvm::ffi::Function::FromTyped([] { return 1; }));
  RegisterGlobal("ropewalk.twice", "()", tvm::ffi::Function::FromTyped([] { return 2; }));
  CHECK_EQ(tvm::ffi::Function::GetGlobalRequired("ropewalk.twice")().cast<int>(), 1);
}

}  // namespace
}  // namespace ropewalk::adapter
