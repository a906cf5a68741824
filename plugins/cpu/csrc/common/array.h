// A tensor as Python passes it: an address and a dtype. Sizes and strides are arguments of their own.
#pragma once

#include <memory>
#include <stdexcept>

#include "common/vector.h"

enum class Dtype : int64_t { none, float32, bfloat16, int16, int32, int64, boolean };  // as in library.py

template <class T>
constexpr Dtype dtype_of = std::is_same_v<T, float>      ? Dtype::float32
                           : std::is_same_v<T, BFloat16> ? Dtype::bfloat16
                           : std::is_same_v<T, int16_t>  ? Dtype::int16
                           : std::is_same_v<T, int32_t>  ? Dtype::int32
                           : std::is_same_v<T, int64_t>  ? Dtype::int64
                                                         : Dtype::boolean;

struct BadIndex {};

inline void require_index(bool is_good) {
  if (!is_good) throw BadIndex{};
}

struct Array {
  static constexpr const char* FORMAT = "Pq";
  void* data;
  Dtype dtype;

  explicit operator bool() const { return dtype != Dtype::none; }

  // Null for None.
  template <class T>
  T* as() const {
    if (*this && dtype != dtype_of<T>) throw std::invalid_argument("dtype");
    return static_cast<T*>(data);
  }

  int64_t integer(int64_t at) const {
    return dtype == Dtype::int64 ? as<int64_t>()[at] : dtype == Dtype::int32 ? as<int32_t>()[at] : as<int16_t>()[at];
  }
};

// Elements of fp32 or bf16, for where a branch on the dtype costs less than a copy of the code for each.
struct Floats {
  char* data;
  bool is_half;

  explicit Floats(Array array)
      : data(array.dtype == Dtype::bfloat16 ? static_cast<char*>(array.data)
                                            : reinterpret_cast<char*>(array.as<float>())),
        is_half(array.dtype == Dtype::bfloat16) {}

  INLINE float* singles() const { return reinterpret_cast<float*>(data); }
  INLINE BFloat16* halves() const { return reinterpret_cast<BFloat16*>(data); }
  INLINE float operator[](int64_t at) const { return is_half ? widen(halves()[at]) : singles()[at]; }
  INLINE void set(int64_t at, float value) const {
    is_half ? void(halves()[at] = BFloat16(rounding_bits(splat(value))[0] >> 16)) : void(singles()[at] = value);
  }
  INLINE void prefetch(int64_t at, int64_t count) const {
    is_half ? ::prefetch(halves() + at, 2 * count) : ::prefetch(singles() + at, 4 * count);
  }

  template <class Count>
  INLINE Vec load(int64_t at, Count count) const {
    return is_half ? ::load(halves() + at, count) : ::load(singles() + at, count);
  }

  template <class Count>
  INLINE void store(int64_t at, Vec v, Count count) const {
    is_half ? ::store(halves() + at, v, count) : ::store(singles() + at, v, count);
  }

  void store_row(int64_t at, const float* row, int64_t size, float divisor = 1) const {
    const Floats self = *this;
    float factor = 1 / divisor;
    for_vectors(size,
                [&](int64_t i, auto count) ALWAYS { self.store(at + i, ::load(row + i, count) * factor, count); });
  }
};

// Rows of adjacent elements, `stride` apart.
struct Rows {
  static constexpr const char* FORMAT = "Pqq";
  Array array;
  int64_t stride;

  template <class T>
  T* row(int64_t index) const {
    return array.as<T>() + index * stride;
  }
};

// body(T{}), where T is the array's type.
template <class Body>
void with_float(Array array, Body body) {
  array.dtype == Dtype::bfloat16 ? body(BFloat16{}) : body(float{});
}

template <class Body>
void with_integer(Array array, Body body) {
  array.dtype == Dtype::int64 ? body(int64_t{}) : array.dtype == Dtype::int32 ? body(int32_t{}) : body(int16_t{});
}

// Memory that is not initialised.
template <class T>
std::unique_ptr<T[]> scratch(int64_t size) {
  return std::unique_ptr<T[]>(new T[size]);
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
