// Each node takes the maximum or minimum of its messages, and notes which won.

#include "common/export.h"
#include "graph/terms.h"

namespace {

// The largest message, and either the first edge that gave it or how many did. A NaN beats any number.
struct Leader {
  Vec best;
  Ints tally;

  INLINE void take(Vec later, Ints its_tally, bool counts) {
    Ints wins = ~(later <= best) & (best == best);
    if (counts) tally += ((later == best) | (later != later)) ? its_tally : Ints{};
    tally = wins ? its_tally : tally, best = wins ? later : best;
  }
};

// A minimum is the maximum of the negated messages.
template <class Term>
void find_extremes(const Term& shared, const Walk& walk, Features features, Floats out, int32_t* winners,
                   float* extremes, float sign) {
  const int64_t size = features.size(), half = size + LANES;  // a state is the maxima, and then the tallies
  const bool counts = extremes;
  auto piece = [&](int64_t begin, int64_t end, float* state) {
    const Term term = shared;
    const int32_t* edge_ids = walk.edge_ids();
    const int64_t last = walk.count - 1;
    auto tally_of = [&](int64_t position) ALWAYS {
      return splat_int(counts ? 1 : edge_ids ? edge_ids[position] : position);
    };
    for (int64_t outer = 0; outer < features.outer; ++outer, state += features.inner) {
      for_tiles<std::min(Term::TILE, 4)>(features.inner, [&](auto vectors, int64_t inner, auto n) ALWAYS {
        Leader tile[vectors];
        const Leader start = begin == end ? Leader{Vec{} * sign, splat_int(counts - 1)}
                                          : Leader{splat(-INF), counts ? Ints{} : tally_of(begin)};
        UNROLL for (int v = 0; v < vectors.value; ++v)
          tile[v] = start;
        for (int64_t position = begin; position < end; ++position) {
          term.prefetch(std::min(position + AHEAD, last), outer, inner, vectors * LANES);
          UNROLL for (int v = 0; v < vectors.value; ++v) {
            tile[v].take(term.load(position, outer, inner + v * LANES, n) * sign, tally_of(position), counts);
          }
        }
        UNROLL for (int v = 0; v < vectors.value; ++v) {
          store(state + inner + v * LANES, tile[v].best), store(state + half + inner + v * LANES, Vec(tile[v].tally));
        }
      });
    }
  };
  auto merge = [&](float* state, const float* later) {
    for_vectors(size, [&](int64_t i, auto n) ALWAYS {
      Leader leader{load(state + i, n), Ints(load(state + half + i, n))};
      leader.take(load(later + i, n), Ints(load(later + half + i, n)), counts);
      store(state + i, leader.best), store(state + half + i, Vec(leader.tally));
    });
  };
  auto finish = [&](int64_t node, float* state) {
    out.store_row(node * size, state, size, sign);
    if (winners) std::memcpy(winners + node * size, state + half, size * sizeof(int32_t));
    if (extremes) Floats({extremes, Dtype::float32}).store_row(node * size, state, size, sign);
  };
  fold_owners(walk, {2 * half, half, piece, merge}, finish);
}

// With `extremes`, `winners` counts the ties.
void node_extremes(Formula formula, Walk walk, Features features, Array out, Array winners, Array extremes,
                   int64_t is_min) {
  auto run = [&](const auto& term) {
    find_extremes(term, walk, features, Floats(out), winners.as<int32_t>(), extremes.as<float>(), is_min ? -1 : 1);
  };
  if (formula.op != Op::copy || !formula.lhs.inner_stride) return run(AnyTerm(formula, walk));
  with_float(formula.lhs.array, [&](auto type) { run(Copy<decltype(type)>{{formula.lhs, walk}}); });
}

}  // namespace

EXPORT(node_extremes)
