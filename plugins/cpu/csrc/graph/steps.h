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

template <class Term>
void store_terms(const Term& shared, const Walk& walk, Features features, const Operand& out) {
  const Placed place(out, walk);
  const bool sums_outer = features.outer > 1 && !out.outer_stride;
  parallel_for(walk.count, features.size() + LANES, [&](int64_t begin, int64_t end) {
    const Term term = shared;
    const Placed to = place;
    const auto [outers, inners] = features;
    const int64_t last = walk.count - 1, ahead = inners * outers > 32 ? AHEAD / 2 : 2 * AHEAD;
    auto row = scratch<float>(sums_outer ? features.size() + LANES : 0);
    for (int64_t position = begin; position < end; ++position) {
      const int64_t later = std::min(position + ahead, last);
      to.prefetch(later, 0, 0, 1);
      for (int64_t outer = 0; outer < outers; ++outer) {
        term.prefetch(later, outer, 0, std::min(inners, MOST_PREFETCHED));
        auto value = [&](int64_t i, auto n) ALWAYS { return term.load(position, outer, i, n); };
        const int64_t at = to.start(position, outer);
        if (sums_outer) {
          for_vectors(inners, [&](int64_t i, auto n) ALWAYS { store(&row[outer * inners + i], value(i, n)); });
        } else if (to.inner_stride) {
          for_vectors(inners, [&](int64_t i, auto n) ALWAYS { to.floats.store(at + i, value(i, n), n); });
        } else {
          to.floats.set(at, sum_over(inners, value));
        }
      }
      if (sums_outer) store_sums(row.get(), features, out, to.start(position, 0));
    }
  });
}
