// rope of one tensor, and with `transposed` its backward. A task takes all the heads of a few tokens.

#include "common/export.h"

namespace {

struct Heads {  // [batch, heads, tokens, features], whose features are adjacent
  static constexpr const char* FORMAT = "Pqqqq";
  Array array;
  int64_t batch_stride, head_stride, token_stride;

  template <class T>
  T* row(int64_t batch, int64_t head, int64_t token) const {
    return array.as<T>() + batch * batch_stride + head * head_stride + token * token_stride;
  }
};

struct Tables {  // contiguous [batch or 1, tokens, width]. Interleaved ones have a column for each feature
  static constexpr const char* FORMAT = "PqPqqq";
  Array cos, sin;
  int64_t batch_stride, width;
};

void rope(Heads x, Heads y, Tables tables, int64_t batches, int64_t heads, int64_t tokens, int64_t features,
          int64_t rotated, int64_t interleaved, int64_t transposed) {
  with_float(x.array, [&](auto type) {
    using T = decltype(type);
    parallel_for(batches * tokens, heads * features, [&](int64_t begin, int64_t end) {
      const Floats cos(tables.cos), sin(tables.sin);
      const int64_t half = rotated / 2, second = tables.width - half;
      const Vec signs = (lane_numbers() & 1) == 0 ? splat(-1) : splat(1);

      auto turn = [&](int64_t batch, int64_t head, int64_t token) ALWAYS {
        const T* in = x.row<T>(batch, head, token);
        T* out = y.row<T>(batch, head, token);
        const int64_t at = batch * tables.batch_stride + token * tables.width;
        if (interleaved) {
          for_vectors(rotated, [&](int64_t i, auto n) ALWAYS {
            Vec v = load(in + i, n), sines = sin.load(at + i, n) * signs;
            store(out + i, v * cos.load(at + i, n) + swap_pairs(v) * (transposed ? swap_pairs(sines) : sines), n);
          });
        } else {
          for_vectors(half, [&](int64_t i, auto n) ALWAYS {
            Vec a = load(in + i, n), b = load(in + half + i, n);
            Vec into_a = -sin.load(at + i, n), into_b = sin.load(at + second + i, n);
            if (transposed) std::swap(into_a, into_b);
            store(out + i, a * cos.load(at + i, n) + b * into_a, n);
            store(out + half + i, b * cos.load(at + second + i, n) + a * into_b, n);
          });
        }
        if (rotated < features) std::copy(in + rotated, in + features, out + rotated);
      };

      // The rows are visited in the order in which they are written.
      while (begin < end) {
        int64_t batch = begin / tokens, first = begin % tokens;
        int64_t count = y.head_stride > y.token_stride ? std::min(end - begin, tokens - first) : 1;
        for (int64_t head = 0; head < heads; ++head) {
          for (int64_t token = first; token < first + count; ++token) turn(batch, head, token);
        }
        begin += count;
      }
    });
  });
}

}  // namespace

EXPORT(rope)
