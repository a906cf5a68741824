// A register of floats, in the compiler's vector extension, and its loads and stores. All arithmetic is fp32.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#if defined(__AVX512BW__) && OPDOCK_LANES == 16
#define OPDOCK_AVX512
#elif defined(__AVX2__) && OPDOCK_LANES == 8
#define OPDOCK_AVX2
#endif
#if defined(OPDOCK_AVX512) || defined(OPDOCK_AVX2)
#include <immintrin.h>
#endif

#define ALWAYS __attribute__((always_inline))
#define INLINE inline ALWAYS
#define UNROLL _Pragma("GCC unroll 8")

constexpr int64_t LANES = OPDOCK_LANES;
constexpr float INF = std::numeric_limits<float>::infinity();
constexpr float LOWEST = std::numeric_limits<float>::lowest();

using Vec = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));
using Shorts = uint16_t __attribute__((vector_size(2 * LANES)));
enum class BFloat16 : uint16_t {};

// A count of lanes is either `Full`, which costs nothing, or a number from 1 to LANES - 1.
struct Full {
  constexpr operator int64_t() const { return LANES; }
};
template <class Count>
constexpr bool is_full = std::is_same_v<Count, Full>;

INLINE Vec splat(float value) { return value - Vec{}; }
INLINE Ints splat_int(int32_t value) { return value + Ints{}; }
INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }  // b if either is NaN

INLINE Ints lane_numbers() {
  static constexpr int32_t NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Ints lanes;
  std::memcpy(&lanes, NUMBERS, sizeof lanes);
  return lanes;
}

template <class Count>
INLINE Vec first_lanes(Vec v, Count count, float others = 0) {
  if constexpr (is_full<Count>) return v;
  return lane_numbers() < int32_t(count) ? v : splat(others);
}

// Lanes 2i and 2i + 1 change places.
INLINE Vec swap_pairs(Vec v) {
  using Pairs = uint64_t __attribute__((vector_size(4 * LANES)));
  return Vec(Pairs(v) << 32 | Pairs(v) >> 32);
}

template <class Combine>
INLINE float reduce_lanes(Vec v, Combine combine) {
  using Four = float __attribute__((vector_size(16)));
  Four parts[LANES / 4];
  std::memcpy(parts, &v, sizeof v);
  Four all = parts[0];
  UNROLL for (int part = 1; part < LANES / 4; ++part)
    all = combine(all, parts[part]);
  all = combine(all, Four{all[2], all[3], all[2], all[3]});
  return combine(all[0], all[1]);
}

INLINE float sum_lanes(Vec v) {
  return reduce_lanes(v, [](auto a, auto b) { return a + b; });
}

INLINE float max_lanes(Vec v) {
  return reduce_lanes(v, [](auto a, auto b) { return a > b ? a : b; });
}

INLINE float widen(float value) { return value; }

INLINE float widen(BFloat16 value) {
  uint32_t bits = uint32_t(value) << 16;
  float wide;
  std::memcpy(&wide, &bits, 4);
  return wide;
}

INLINE Vec widen(Shorts shorts) {
#if defined(OPDOCK_AVX512)
  return Vec(Bits(_mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(shorts))) << 16);
#elif defined(OPDOCK_AVX2)
  return Vec(Bits(_mm256_cvtepu16_epi32(__m128i(shorts))) << 16);
#else
  return Vec(__builtin_convertvector(shorts, Bits) << 16);
#endif
}

// To the nearest bfloat16, ties to even, in the upper half of each lane.
INLINE Bits rounding_bits(Vec v) { return v == v ? Bits(v) + 0x7FFF + (Bits(v) >> 16 & 1) : Bits{} + 0x7FC00000; }

INLINE Shorts narrow(Vec v) {
  Bits bits = rounding_bits(v) >> 16;
#if defined(OPDOCK_AVX2)
  return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(bits)), _mm256_extracti128_si256(__m256i(bits), 1)));
#else
  return __builtin_convertvector(bits, Shorts);
#endif
}

// The value that a store to T would keep.
template <class T>
INLINE Vec rounded(Vec v) {
  if constexpr (std::is_same_v<T, float>) return v;
  return Vec(rounding_bits(v) & 0xFFFF0000);
}

// Pieces of fixed sizes, as a call of memcpy would cost more than the rest of a narrow row.
template <class T>
INLINE void copy_few(T* to, const T* from, int64_t count) {
  UNROLL for (int64_t size = LANES / 2; size > 0; size /= 2) {
    if (count & size) std::memcpy(to, from, size * sizeof(T)), to += size, from += size;
  }
}

// No load or store touches memory past its count. The other lanes read as zero.
INLINE Vec load(const float* from, Full = {}) {
  using Unaligned [[gnu::aligned(4)]] = Vec;
  return *reinterpret_cast<const Unaligned*>(from);
}

INLINE Vec load(const BFloat16* from, Full = {}) {
  Shorts shorts;
  std::memcpy(&shorts, from, sizeof shorts);
  return widen(shorts);
}

INLINE Vec load(const float* from, int64_t count) {
#if defined(OPDOCK_AVX512)
  return _mm512_maskz_loadu_ps((1 << count) - 1, from);
#elif defined(OPDOCK_AVX2)
  return _mm256_maskload_ps(from, __m256i(lane_numbers() < int32_t(count)));
#else
  float part[LANES] = {};
  copy_few(part, from, count);
  return load(part);
#endif
}

INLINE Vec load(const BFloat16* from, int64_t count) {
#if defined(OPDOCK_AVX512)
  return widen(Shorts(_mm256_maskz_loadu_epi16((1 << count) - 1, from)));
#elif defined(OPDOCK_AVX2)
  __m128i mask = _mm256_castsi256_si128(__m256i(lane_numbers() < int32_t(count / 2)));
  Vec pairs = widen(Shorts(_mm_maskload_epi32(reinterpret_cast<const int*>(from), mask)));
  return count % 2 == 0 ? pairs : lane_numbers() == int32_t(count - 1) ? splat(widen(from[count - 1])) : pairs;
#else
  BFloat16 part[LANES] = {};
  copy_few(part, from, count);
  return load(part);
#endif
}

INLINE void store(float* to, Vec v, Full = {}) { std::memcpy(to, &v, sizeof v); }

INLINE void store(BFloat16* to, Vec v, Full = {}) {
  Shorts shorts = narrow(v);
  std::memcpy(to, &shorts, sizeof shorts);
}

template <class T>
INLINE void store(T* to, Vec v, int64_t count) {
  T whole[LANES];
  store(whole, v);
  copy_few(to, whole, count);
}

// body(start, count) for each vector of `size` elements.
template <class Body>
INLINE void for_vectors(int64_t size, Body body) {
  int64_t start = 0;
  for (; start + LANES <= size; start += LANES) body(start, Full{});
  if (start < size) body(start, size - start);
}

// The same for tiles of up to MOST vectors, which stay in registers: body(vectors, start, count of the lanes in each).
template <int MOST, class Body>
INLINE void for_tiles(int64_t size, Body body, int64_t start = 0) {
  for (; start + MOST * LANES <= size; start += MOST * LANES) body(std::integral_constant<int, MOST>{}, start, Full{});
  if constexpr (MOST > 1) {
    for_tiles<(MOST > 4 ? 4 : 1)>(size, body, start);
  } else if (start < size) {
    body(std::integral_constant<int, 1>{}, start, size - start);
  }
}

// The sum of term(start, count). Blocks of it are added in fp64, so a long sum is as precise as a short one.
template <class Term>
INLINE float sum_over(int64_t size, Term term) {
  constexpr int64_t BLOCK = 64 * LANES;
  double total = 0;
  for (int64_t start = 0; start < size;) {
    int64_t end = std::min(size, start + BLOCK);
    Vec even{}, odd{};
    for (; start + 2 * LANES <= end; start += 2 * LANES)
      even += term(start, Full{}), odd += term(start + LANES, Full{});
    if (start + LANES <= end) even += term(start, Full{}), start += LANES;
    if (start < end) odd += first_lanes(term(start, end - start), end - start), start = end;
    total += sum_lanes(even + odd);
  }
  return float(total);
}

INLINE void prefetch(const void* start, int64_t bytes) {
  const char* first = static_cast<const char*>(start);
  if (__builtin_constant_p(bytes)) {
    UNROLL for (int64_t at = 0; at < bytes; at += 64)
      __builtin_prefetch(first + at);
  } else {
    for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(first + at);
  }
}
