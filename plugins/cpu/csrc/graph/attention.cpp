// GAT's, GATv2's and dot-product attention.
//
// Forward reads each edge's rows once: a piece of a node's edges is scored, weighted and summed relative to its own
// largest score, and pieces are rescaled as they merge. Backward scores again and leaves two numbers for each edge and
// head. Each operand's gradient is then one of the steps that spmm and sddmm use.

#include <cmath>

#include "common/exponential.h"
#include "common/export.h"
#include "graph/steps.h"

namespace {

enum class Kind : int64_t { gat, gatv2, dot };  // as in attention.py

struct Scoring {  // for dot: the keys, the queries and the edges' keys
  static constexpr const char* FORMAT =
      "qqqd"
      "Pqqqqqq"
      "Pqqqqqq"
      "Pqqqqqq"
      "Pq";
  Kind kind;
  Features features;
  double option;  // the negative slope, or the scale
  Operand src, dst, edge;
  Array att;
};

struct Values {
  static constexpr const char* FORMAT =
      "q"
      "Pqqqqqq"
      "Pqqqqqq"
      "Pqd";
  int64_t width;
  Operand src, edge;
  Array keep;
  double kept_factor;
};

constexpr int64_t MOST_PREFETCHED = 256;  // elements of a row. The hardware follows a longer one by itself

// Every operand with a width has the type T. GAT's scores, which have none, may be of either.
template <class T, class Count>
INLINE Vec load_row(const Placed& rows, int64_t position, int64_t head, int64_t i, Count n) {
  return load(rows.row<T>(position, head) + i, n);
}

template <class T>
class Scores {
 public:
  Scores(const Scoring& s, const Walk& walk)
      : kind(s.kind),
        width(s.features.inner),
        option(s.option),
        src(s.src, walk),
        dst(s.dst, walk),
        edge(s.edge, walk),
        att(s.att.as<float>()) {}

  // What the leaky ReLU is applied to.
  template <class Count>
  INLINE Vec sum(int64_t position, int64_t head, int64_t i, Count n) const {
    Vec ends = load_row<T>(src, position, head, i, n) + load_row<T>(dst, position, head, i, n);
    return edge.floats.data ? ends + load_row<T>(edge, position, head, i, n) : ends;
  }

  INLINE float scalar_sum(int64_t position, int64_t head) const {
    float ends = src.floats[src.start(position, head)] + dst.floats[dst.start(position, head)];
    return edge.floats.data ? ends + edge.floats[edge.start(position, head)] : ends;
  }

  INLINE Vec slope(Vec sums) const { return sums > 0 ? splat(1) : splat(option); }

  INLINE void prefetch(int64_t position, int64_t head, int64_t i, int64_t count) const {
    src.prefetch(position, head, i, count), edge.prefetch(position, head, i, count);
  }

  // The scores of a piece, followed by -inf up to a whole vector. Returns the largest.
  float of_piece(int64_t begin, int64_t end, int64_t last, int64_t head, float* out) const {
    const Scores self = *this;
    auto each = [&](auto score) ALWAYS {
      for (int64_t position = begin; position < end; ++position) {
        self.prefetch(std::min(position + AHEAD, last), head, 0, std::min(width, MOST_PREFETCHED));
        out[position - begin] = score(position);
      }
    };
    if (kind == Kind::gat) {
      each([&](int64_t position) ALWAYS { return self.scalar_sum(position, head); });
    } else if (kind == Kind::gatv2) {
      each([&](int64_t position) ALWAYS {
        return sum_over(self.width, [&](int64_t i, auto n) ALWAYS {
          Vec sums = self.sum(position, head, i, n);
          return sums * self.slope(sums) * load(self.att + head * self.width + i, n);
        });
      });
    } else {
      each([&](int64_t position) ALWAYS {
        return self.option * sum_over(self.width, [&](int64_t i, auto n) ALWAYS {
                 Vec key = load_row<T>(self.src, position, head, i, n);
                 if (self.edge.floats.data) key += load_row<T>(self.edge, position, head, i, n);
                 return key * load_row<T>(self.dst, position, head, i, n);
               });
      });
    }
    Vec tops = splat(LOWEST);
    for_vectors(end - begin, [&](int64_t i, auto n) ALWAYS {
      Vec v = load(out + i, n);
      v = first_lanes(kind == Kind::gat ? v * slope(v) : v, n, -INF);
      store(out + i, v), tops = larger(v, tops);
    });
    return max_lanes(tops);
  }

  Kind kind;
  int64_t width;
  float option;
  Placed src, dst, edge;
  const float* att;
};

template <class T>
struct Value {
  static constexpr int TILE = 8;
  Placed src, edge;

  template <class Count>
  INLINE Vec load(int64_t position, int64_t head, int64_t i, Count n) const {
    Vec value = load_row<T>(src, position, head, i, n);
    return edge.floats.data ? value + load_row<T>(edge, position, head, i, n) : value;
  }

  INLINE void prefetch(int64_t position, int64_t head, int64_t i, int64_t count) const {
    src.prefetch(position, head, i, count), edge.prefetch(position, head, i, count);
  }
};

// What both directions need. The walk is by destination.
template <class T>
struct Attention {
  Attention(const Scoring& scoring, const Values& values, const Walk& walk)
      : scores(scoring, walk),
        value{{values.src, walk}, {values.edge, walk}},
        edges(walk.ids(walk.edge_at, walk.count)),
        offsets(walk.offsets.as<int32_t>()),
        keep(values.keep.as<bool>()),
        kept_factor(values.kept_factor),
        heads(scoring.features.outer),
        width(values.width),
        last(walk.count - 1),
        cost(scoring.features.size() + heads * (width + LANES)) {}

  INLINE int64_t element(int64_t position, int64_t head) const { return edges[position] * heads + head; }
  INLINE float dropout(int64_t position, int64_t head) const {
    return keep ? keep[element(position, head)] * kept_factor : 1;
  }

  Scores<T> scores;
  Value<T> value;
  const int32_t *edges, *offsets;
  const bool* keep;
  float kept_factor;
  int64_t heads, width, last, cost;
};

// `weights` is fp32.
template <class T>
void attend_as(Scoring scoring, Values values, Walk walk, Array out, Array weights, Array stats) {
  const Attention<T> a(scoring, values, walk);
  const int64_t heads = a.heads, width = a.width, pairs = heads * width + LANES;  // the sums, then (top, total) by head
  float *all_weights = weights.as<float>(), *all_stats = stats.as<float>();
  auto piece = [&](int64_t begin, int64_t end, float* state) {
    const Value<T> value = a.value;
    for (int64_t head = 0; head < heads; ++head) {
      alignas(64) float powers[PIECE];
      const float top = a.scores.of_piece(begin, end, a.last, head, powers);
      for (int64_t p = begin; all_weights && p < end; ++p) all_weights[a.element(p, head)] = powers[p - begin];
      Vec totals{};
      for (int64_t i = 0; i < end - begin; i += LANES) {
        Vec power = exp(load(powers + i) - top);
        store(powers + i, power), totals += power;
      }
      for (int64_t p = begin; a.keep && p < end; ++p) powers[p - begin] *= a.dropout(p, head);
      sum_piece(value, begin, end, a.last, head, width, state + head * width,
                [&](int64_t p) { return powers[p - begin]; });
      state[pairs + 2 * head] = top, state[pairs + 2 * head + 1] = sum_lanes(totals);
    }
  };
  auto merge = [&](float* state, const float* later) {
    for (int64_t head = 0; head < heads; ++head) {
      float *pair = state + pairs + 2 * head, *sums = state + head * width;
      const float *other = later + pairs + 2 * head, *more = later + head * width;
      const float top = std::max(pair[0], other[0]), own = std::exp(pair[0] - top), its = std::exp(other[0] - top);
      for_vectors(width, [&](int64_t i, auto n)
                             ALWAYS { store(sums + i, load(sums + i, n) * own + load(more + i, n) * its, n); });
      pair[0] = top, pair[1] = pair[1] * own + other[1] * its;
    }
  };
  auto finish = [&, to = Floats(out)](int64_t node, float* state) {
    const int64_t begin = a.offsets[node], end = a.offsets[node + 1];
    for (int64_t head = 0, row = node * heads; head < heads; ++head, ++row) {
      float top = begin < end ? state[pairs + 2 * head] : 0, total = begin < end ? state[pairs + 2 * head + 1] : 1;
      if (!(total > 0)) top = top == INF ? INF : total == 0 ? -INF : NAN, total = NAN;
      to.store_row(row * width, state + head * width, width, total);
      if (all_stats) all_stats[2 * row] = top, all_stats[2 * row + 1] = std::log(total);
      for (int64_t p = begin; all_weights && p < end; ++p) {
        float& weight = all_weights[a.element(p, head)];
        weight = std::exp(weight - top) / total;
      }
    }
  };
  fold_owners(walk, {pairs + 2 * heads, a.cost, piece, merge}, finish);
}

// Writes two fp32 [edges, heads]: the weights after dropout, and the gradient of the scores. For GAT that is taken back
// through the leaky ReLU, and for dot through the scale.
template <class T>
void attend_backward_as(Scoring scoring, Values values, Walk walk, Operand grad_out, Operand stats, Array grad_weights,
                        Array kept, Array grad_scores) {
  const Attention<T> a(scoring, values, walk);
  const Placed shared_grads(grad_out, walk), saved(stats, walk);
  const Floats more(grad_weights);
  const int64_t heads = a.heads;
  float *weights = kept.as<float>(), *pulls = grad_scores.as<float>();
  auto piece = [&](int64_t begin, int64_t end, float* state) {  // by head, the sums of weight * pull and of the weights
    const Value<T> value = a.value;
    const Placed grads = shared_grads;
    for (int64_t head = 0; begin < end && head < heads; ++head) {
      alignas(64) float own[PIECE];
      a.scores.of_piece(begin, end, a.last, head, own);
      const float top = saved.floats[saved.start(begin, head)], log_total = saved.floats[saved.start(begin, head) + 1];
      for (int64_t i = 0; i < end - begin; i += LANES) store(own + i, exp(load(own + i) - top - log_total));
      double weighted = 0, total = 0;
      for (int64_t p = begin; p < end; ++p) {
        const int64_t later = std::min(p + AHEAD, a.last), at = a.element(p, head);
        value.prefetch(later, head, 0, std::min(a.width, MOST_PREFETCHED));
        __builtin_prefetch(weights + a.element(later, head), 1), __builtin_prefetch(pulls + a.element(later, head), 1);
        float pull = a.dropout(p, head) * sum_over(a.width, [&](int64_t i, auto n) ALWAYS {
                       return value.load(p, head, i, n) * load_row<T>(grads, p, head, i, n);
                     });
        if (grad_weights) pull += more[at];
        weights[at] = own[p - begin], pulls[at] = pull;
        weighted += double(weights[at]) * pull, total += weights[at];
      }
      state[2 * head] = weighted, state[2 * head + 1] = total;
    }
  };
  auto merge = [&](float* state, const float* later) { add_row(state, later, 2 * heads); };
  auto finish = [&](int64_t node, float* state) {
    const Scores<T>& scores = a.scores;
    const int64_t begin = a.offsets[node], end = a.offsets[node + 1];
    for (int64_t head = 0; begin < end && head < heads; ++head) state[2 * head] /= state[2 * head + 1];
    for (int64_t p = begin; p < end; ++p) {
      for (int64_t head = 0; head < heads; ++head) {
        const bool is_plain =
            scores.kind == Kind::gatv2 || (scores.kind == Kind::gat && scores.scalar_sum(p, head) > 0);
        const float factors[] = {scores.option, 1};  // a branch on the sign would be mispredicted half of the time
        const int64_t at = a.element(p, head);
        pulls[at] = weights[at] * (pulls[at] - state[2 * head]) * factors[is_plain];
        weights[at] *= a.dropout(p, head);
      }
    }
  };
  fold_owners(walk, {2 * heads, a.cost, piece, merge}, finish);
}

void attend(Scoring scoring, Values values, Walk walk, Array out, Array weights, Array stats) {
  with_float(values.src.array,
             [&](auto type) { attend_as<decltype(type)>(scoring, values, walk, out, weights, stats); });
}

void attend_backward(Scoring scoring, Values values, Walk walk, Operand grad_out, Operand stats, Array grad_weights,
                     Array kept, Array grad_scores) {
  with_float(values.src.array, [&](auto type) {
    attend_backward_as<decltype(type)>(scoring, values, walk, grad_out, stats, grad_weights, kept, grad_scores);
  });
}

enum class Gatv2Gradient : int64_t { src, dst, att, edge };

// An edge's share of one of GATv2's gradients. That of `src` includes what it gets as the value.
template <class T>
struct Gatv2Term {
  static constexpr int TILE = 4;
  Scores<T> scores;
  Placed grad_scores, kept, grad_out;
  Gatv2Gradient wanted;

  template <class Count>
  INLINE Vec load(int64_t position, int64_t head, int64_t i, Count n) const {
    Vec sums = scores.sum(position, head, i, n), grad = *grad_scores.row<float>(position, head) * scores.slope(sums);
    if (wanted == Gatv2Gradient::att) return grad * sums;
    grad *= ::load(scores.att + head * scores.width + i, n);
    if (wanted != Gatv2Gradient::src) return grad;
    return grad + *kept.row<float>(position, head) * load_row<T>(grad_out, position, head, i, n);
  }

  INLINE void prefetch(int64_t position, int64_t head, int64_t i, int64_t count) const {
    grad_scores.prefetch(position, head, 0, 1);
    if (wanted != Gatv2Gradient::src) return scores.prefetch(position, head, i, count);
    scores.dst.prefetch(position, head, i, count), scores.edge.prefetch(position, head, i, count);
    kept.prefetch(position, head, 0, 1), grad_out.prefetch(position, head, i, count);
  }
};

void gatv2_gradient(Gatv2Gradient wanted, Scoring scoring, Walk walk, Operand grad_scores, Operand kept,
                    Operand grad_out, Operand out) {
  with_float(scoring.src.array, [&](auto type) {
    const Gatv2Term<decltype(type)> term{{scoring, walk}, {grad_scores, walk}, {kept, walk}, {grad_out, walk}, wanted};
    if (wanted == Gatv2Gradient::edge) return store_terms(term, walk, scoring.features, out);
    sum_terms(term, walk, scoring.features, out, false);
  });
}

}  // namespace

EXPORT(attend)
EXPORT(attend_backward)
EXPORT(gatv2_gradient)
