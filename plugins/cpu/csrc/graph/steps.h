// The two steps that take any term: a sum at each node, and a store for each edge.
#pragma once

#include "graph/walk.h"

// Stores [outer, inner] sums at element `at` of `out`, added up along the dimensions that it broadcasts. It may
// overwrite them.
void store_sums(float* sums, Features features, const Operand& out, int64_t at, float divisor = 1);

// The sums over a piece's positions for one outer feature, of the terms times factor(position). A tile of them stays in
// registers while the positions go by, and later ones are prefetched. It may write a vector past the sums.
template <class Term, class Factor>
INLINE void sum_piece(const Term& term, int64_t begin, int64_t end, int64_t last, int64_t outer, int64_t inners,
                      float* sums, Factor factor) {
  for_tiles<Term::TILE>(inners, [&](auto vectors, int64_t inner, auto n) ALWAYS {
    Vec tile[vectors] = {};
    for (int64_t position = begin; position < end; ++position) {
      term.prefetch(std::min(position + AHEAD, last), outer, inner, vectors * LANES);
      UNROLL for (int v = 0; v < vectors.value; ++v)
        tile[v] += term.load(position, outer, inner + v * LANES, n) * factor(position);
    }
    UNROLL for (int v = 0; v < vectors.value; ++v)
      store(sums + inner + v * LANES, tile[v]);
  });
}

template <class Term>
void sum_terms(const Term& shared, const Walk& walk, Features features, const Operand& out, bool is_mean) {
  const int64_t size = features.size();
  auto piece = [&](int64_t begin, int64_t end, float* sums) {
    const Term term = shared;
    for (int64_t outer = 0; outer < features.outer; ++outer, sums += features.inner) {
      sum_piece(term, begin, end, walk.count - 1, outer, features.inner, sums, [](int64_t) { return 1.f; });
    }
  };
  auto merge = [&](float* sums, const float* more) { add_row(sums, more, size); };
  const int32_t* offsets = walk.offsets.as<int32_t>();
  auto finish = [&](int64_t node, float* sums) {
    store_sums(sums, features, out, node * out.row_stride,
               is_mean ? std::max(offsets[node + 1] - offsets[node], 1) : 1);
  };
  fold_owners(walk, {size + LANES, size + LANES, piece, merge}, finish);
}

// A block of positions at a time, and within it a tile of features at a time, so that the inner loop has few branches.
template <class Term>
void store_terms(const Term& shared, const Walk& walk, Features features, const Operand& out) {
  constexpr int64_t BLOCK = 32;
  const Placed place(out, walk);
  const bool sums_outer = features.outer > 1 && !out.outer_stride;  // then each edge goes through `row`
  parallel_for(walk.count, features.size() + LANES, [&](int64_t first, int64_t stop) {
    const Term term = shared;
    const int64_t last = walk.count - 1, step = sums_outer ? 1 : BLOCK;
    auto row = scratch<float>(sums_outer ? features.size() : 0);
    const Placed to =
        sums_outer ? Placed({{row.get(), Dtype::float32}, walk.count, -1, 0, features.inner, 1}, walk) : place;
    for (int64_t begin = first; begin < stop; begin += step) {
      const int64_t end = std::min(stop, begin + step);
      for (int64_t position = begin; to.ids && position < end; ++position) to.prefetch(position, 0, 0, 1);
      for (int64_t outer = 0; outer < features.outer; ++outer) {
        double sums[BLOCK];
        if (!to.inner_stride) std::fill_n(sums, BLOCK, 0);
        for_tiles<Term::TILE>(features.inner, [&](auto vectors, int64_t inner, auto n) ALWAYS {
          for (int64_t position = begin; position < end; ++position) {
            term.prefetch(std::min(position + AHEAD, last), outer, inner, vectors * LANES);
            Vec tile[vectors];
            UNROLL for (int v = 0; v < vectors.value; ++v)
              tile[v] = term.load(position, outer, inner + v * LANES, n);
            if (to.inner_stride) {
              const int64_t at = to.start(position, outer) + inner;
              UNROLL for (int v = 0; v < vectors.value; ++v)
                to.floats.store(at + v * LANES, tile[v], n);
            } else {
              UNROLL for (int v = 1; v < vectors.value; ++v)
                tile[0] += tile[v];
              sums[position - begin] += sum_lanes(first_lanes(tile[0], n));
            }
          }
        });
        for (int64_t position = begin; !to.inner_stride && position < end; ++position) {
          to.floats.set(to.start(position, outer), sums[position - begin]);
        }
      }
      if (sums_outer) store_sums(row.get(), features, out, place.start(begin, 0));
    }
  });
}
