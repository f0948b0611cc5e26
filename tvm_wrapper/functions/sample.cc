// ropewalk.argmax and sample.
#include "ropewalk/ops/run.h"
#include "tvm_wrapper/functions/matrices.h"

namespace ropewalk {
namespace {

using adapter::Call;
using adapter::Layout;
using adapter::Signature;

#define ROPEWALK_LOGITS "logits: real[M,V]|[B,T,V]"
#define ROPEWALK_TOKENS "out: mut index[M]|[B,T]|[B,T,1]"

constexpr Signature kArgmax("argmax", ROPEWALK_LOGITS ", " ROPEWALK_TOKENS);
constexpr Signature kSample("sample", ROPEWALK_LOGITS
                            ", temperature: float, top_k: int, top_p: float, "
                            "seed: int, counters: index[M], " ROPEWALK_TOKENS);

SampleParams Greedy(const Layout& logits, const Layout& out) {
  const FlatRows rows("logits", logits), tokens("out", out, out.rank);
  tokens.RequireCountOf(rows);
  if (tokens.count > 1 && tokens.stride != 1) {
    ops::Refuse("out has a stride of ", tokens.stride, ", expected contiguous tokens");
  }
  return {.dtype = logits.dtype,
          .num_rows = rows.Count(),
          .vocab_size = logits.Size(logits.rank - 1),
          .logits = {logits.data, rows.stride},
          .out = out.data,
          .out_is_int64 = out.element_bytes == 8};
}

void Argmax(const Call<kArgmax>& call, const void* __restrict__, const Layout& out) {
  ops::Run(Greedy(call["logits"], out), call.device());
}

void Sample(const Call<kSample>& call, const void* __restrict__, double temperature, int64_t top_k,
            double top_p, int64_t seed, Indices counters, const Layout& out) {
  SampleParams p = Greedy(call["logits"], out);
  if (counters.size != p.num_rows) {
    ops::Refuse("counters has ", counters.size, " elements, expected one for each of the ",
                p.num_rows, " rows of logits");
  }
  if (top_k < 0) ops::Refuse("top_k is ", top_k, ", expected at least 0, which keeps all tokens");
  p.temperature = static_cast<float>(temperature);
  p.top_k = static_cast<int32_t>(Min<int64_t>(top_k, kMaxCount));
  p.top_p = static_cast<float>(top_p);
  p.seed = static_cast<uint64_t>(seed);
  p.counters = counters;
  ops::Run(p, call.device());
}

TVM_FFI_STATIC_INIT_BLOCK() {
  adapter::Register<kArgmax>(Argmax);
  adapter::Register<kSample>(Sample);
}

}  // namespace
}  // namespace ropewalk
