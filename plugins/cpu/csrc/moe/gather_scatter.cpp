// The gathers and scatters between token rows and an expert-sorted buffer: plain, padded and binned.
// Each first checks its indices and maps assignments to the buffer's rows, and only then moves any data.

#include <vector>

#include "common/export.h"

namespace {

constexpr int64_t NONE = -1;  // padding, or a dropped assignment

struct Routing {  // the plain form has no `padded_bins`, and the binned one no `bin_ids` either
  static constexpr const char* FORMAT = "PqPqPqPqqqqq";
  Array indices, bin_ids, bins, padded_bins;
  int64_t count, experts, top_k, buffer_rows;

  // The buffer's row for each assignment.
  std::vector<int64_t> rows() const {
    constexpr int64_t UNSEEN = -2;
    std::vector<int64_t> found(count, UNSEEN);
    auto assign = [&](int64_t position, int64_t row) {
      int64_t assignment = indices.integer(position);
      require_index(assignment >= 0 && assignment < count && found[assignment] == UNSEEN);
      found[assignment] = row;
    };
    auto is_expert = [&](int64_t position) { return uint64_t(bin_ids.integer(position)) < uint64_t(experts); };
    int64_t position = 0;
    if (bin_ids && !padded_bins) {
      for (; position < count; ++position) assign(position, is_expert(position) ? position : NONE);
      return found;
    }
    for (int64_t expert = 0, first_row = 0; expert < experts; ++expert) {
      const int64_t end = bins.integer(expert);
      const int64_t end_row = padded_bins ? padded_bins.integer(expert) : first_row + buffer_rows / experts;
      require_index(end >= position && end <= count && end_row >= first_row && end_row <= buffer_rows);
      require_index(!padded_bins || end_row - first_row >= end - position);
      for (int64_t row = first_row; position < end; ++position, ++row) {
        require_index(!bin_ids || bin_ids.integer(position) == expert);
        assign(position, row < end_row ? row : NONE);
      }
      first_row = end_row;
    }
    for (; position < count; ++position) require_index(!bin_ids || !is_expert(position)), assign(position, NONE);
    return found;
  }
};

// Fills the buffer with the tokens' rows, times their weights if given. With `other`, a buffer too, it writes for each
// assignment the dot product of its token's row and its row there. That is scatter's backward.
void gather(Array x, Array weights, Array buffer, Array other, Array dots, int64_t width, Routing routing) {
  const std::vector<int64_t> rows = routing.rows();
  std::vector<bool> is_used(routing.buffer_rows);
  for (int64_t row : rows) {
    if (row != NONE) is_used[row] = true;
  }
  const Floats factors(weights), products(dots);
  with_float(x, [&](auto type) {
    using T = decltype(type);
    parallel_for(routing.count, width, [&](int64_t begin, int64_t end) {
      for (int64_t assignment = begin; assignment < end; ++assignment) {
        const int64_t row = rows[assignment];
        const T* in = x.as<T>() + assignment / routing.top_k * width;
        if (dots) {
          const T* with = row == NONE ? nullptr : other.as<T>() + row * width;
          auto product = [&](int64_t i, auto n) ALWAYS { return load(in + i, n) * load(with + i, n); };
          products.set(assignment, with ? sum_over(width, product) : 0);
        }
        if (row == NONE || !buffer) continue;
        T* out = buffer.as<T>() + row * width;
        if (weights) {
          const float factor = factors[assignment];
          for_vectors(width, [&](int64_t i, auto n) ALWAYS { store(out + i, load(in + i, n) * factor, n); });
        } else {
          std::copy_n(in, width, out);
        }
      }
    });
    if (!buffer || std::find(is_used.begin(), is_used.end(), false) == is_used.end()) return;
    parallel_for(routing.buffer_rows, width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        if (!is_used[row]) std::fill_n(buffer.as<T>() + row * width, width, T{});
      }
    });
  });
}

void scatter(Array buffer, Array weights, Array out, int64_t width, Routing routing) {
  const std::vector<int64_t> rows = routing.rows();
  const Floats factors(weights);
  const int64_t top_k = routing.top_k;
  with_float(buffer, [&](auto type) {
    using T = decltype(type);
    parallel_for(routing.count / top_k, top_k * width, [&](int64_t begin, int64_t end) {
      const T* in = buffer.as<T>();
      for (int64_t token = begin; token < end; ++token) {
        T* to = out.as<T>() + token * width;
        for_tiles<8>(width, [&](auto vectors, int64_t start, auto n) ALWAYS {
          Vec sums[vectors] = {};
          for (int64_t assignment = token * top_k; assignment < (token + 1) * top_k; ++assignment) {
            if (rows[assignment] == NONE) continue;
            const T* from = in + rows[assignment] * width + start;
            const float factor = weights ? factors[assignment] : 1;
            UNROLL for (int v = 0; v < vectors.value; ++v)
              sums[v] += load(from + v * LANES, n) * factor;
          }
          UNROLL for (int v = 0; v < vectors.value; ++v)
            store(to + start + v * LANES, sums[v], n);
        });
      }
    });
  });
}

}  // namespace

EXPORT(gather)
EXPORT(scatter)
