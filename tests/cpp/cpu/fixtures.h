// Tensors for the CPU tests, with number formats written apart from the kernels' own.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <random>
#include <string_view>
#include <vector>

#include "ropewalk/cpu/executor.h"
#include "ropewalk/cpu/instruction_sets.h"

namespace ropewalk::cpu::testing {

inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr DType kRealTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

struct Layout {
  int exponent_bits, mantissa_bits;
  uint32_t largest;  // the bits of the largest finite value

  int Bias() const { return (1 << (exponent_bits - 1)) - 1; }
  uint32_t Sign() const { return 1u << (exponent_bits + mantissa_bits); }
};

inline Layout LayoutOf(DType dtype) {
  if (dtype == DType::kFloat16) return {5, 10, 0x7BFF};
  if (dtype == DType::kBFloat16) return {8, 7, 0x7F7F};
  if (dtype == DType::kFloat8E4M3) return {4, 3, 0x7E};
  return {8, 23, 0x7F7FFFFF};
}

// The largest relative error of one rounding.
inline double Epsilon(DType dtype) { return std::ldexp(0.5, -LayoutOf(dtype).mantissa_bits); }

inline double Decode(DType dtype, uint32_t bits) {
  const Layout f = LayoutOf(dtype);
  const double sign = bits & f.Sign() ? -1 : 1;
  bits &= f.Sign() - 1;
  if (bits == f.largest + 1 && dtype != DType::kFloat8E4M3) return sign * kInf;
  if (bits > f.largest) return kNaN;
  const int exponent = std::max<int>(bits >> f.mantissa_bits, 1);
  const uint32_t steps = bits - ((exponent - 1) << f.mantissa_bits);
  return sign * std::ldexp(steps, exponent - f.Bias() - f.mantissa_bits);
}

// Rounds to nearest even. FP8 saturates.
inline uint32_t Encode(DType dtype, double value) {
  const Layout f = LayoutOf(dtype);
  if (std::isnan(value)) return f.Sign() - 1;
  const double size = std::min(std::abs(value), 1e40);
  const int exponent = std::max(std::ilogb(size), 1 - f.Bias());
  const double steps = std::nearbyint(std::ldexp(size, f.mantissa_bits - exponent));
  const double bits = std::ldexp(exponent + f.Bias() - 1, f.mantissa_bits) + steps;
  const double limit = f.largest + (dtype != DType::kFloat8E4M3);
  return static_cast<uint32_t>(std::min(bits, limit)) | (std::signbit(value) ? f.Sign() : 0);
}

class Array {
 public:
  Array() = default;
  Array(DType dtype, int64_t size, double value = kNaN)
      : dtype_(dtype), bytes_(size * ByteSize(dtype)) {
    const uint32_t bits = Encode(dtype, value);
    for (int64_t i = 0; i < size; ++i) SetBits(i, bits);
  }

  static Array Normal(DType dtype, int64_t size, std::mt19937& random) {
    Array array(dtype, size);
    std::normal_distribution<double> normal;
    for (int64_t i = 0; i < size; ++i) array.Set(i, normal(random));
    return array;
  }

  int64_t size() const { return bytes_.size() / ByteSize(dtype_); }
  void* data(int64_t i = 0) { return bytes_.data() + i * ByteSize(dtype_); }
  float* floats() { return static_cast<float*>(data()); }

  uint32_t Bits(int64_t i) const {
    uint32_t bits = 0;
    std::memcpy(&bits, &bytes_[i * ByteSize(dtype_)], ByteSize(dtype_));
    return bits;
  }
  void SetBits(int64_t i, uint32_t bits) { std::memcpy(data(i), &bits, ByteSize(dtype_)); }
  double operator[](int64_t i) const { return Decode(dtype_, Bits(i)); }
  void Set(int64_t i, double value) { SetBits(i, Encode(dtype_, value)); }

  bool operator==(const Array&) const = default;

 private:
  DType dtype_ = DType::kFloat32;
  std::vector<uint8_t> bytes_;
};

template <class T>
Indices View(const std::vector<T>& values) {
  static constexpr T kNothing = 0;
  return {values.empty() ? &kNothing : values.data(), 1, static_cast<int32_t>(values.size()),
          sizeof(T) == 8};
}

inline std::vector<double> Turns(int dim, double theta = 1e4) {
  std::vector<double> turns;
  for (int i = 0; i < dim; i += 2) turns.push_back(std::pow(theta, -1.0 * i / dim) / (2 * M_PI));
  return turns;
}

inline void Rotate(const Rotation& rotation, int64_t position, std::vector<double>& head) {
  for (int pair = 0; pair < rotation.dim / 2; ++pair) {
    const double angle = 2 * M_PI * std::fmod(position * rotation.turns[pair], 1.0);
    double& x = head[rotation.interleaved ? 2 * pair : pair];
    double& y = head[rotation.interleaved ? 2 * pair + 1 : pair + rotation.dim / 2];
    const double turned_x = x * std::cos(angle) - y * std::sin(angle);
    y = (y * std::cos(angle) + x * std::sin(angle)) * rotation.magnitude;
    x = turned_x * rotation.magnitude;
  }
}

inline std::vector<double> RowOf(const Array& array, int64_t offset, int size) {
  std::vector<double> row(size);
  for (int i = 0; i < size; ++i) row[i] = array[offset + i];
  return row;
}

// ctest runs each program once for each instruction set, which it names in the environment.
inline Executor OnThreads(ThreadPool& pool) { return {*ActiveIsa().kernels, pool}; }

}  // namespace ropewalk::cpu::testing
