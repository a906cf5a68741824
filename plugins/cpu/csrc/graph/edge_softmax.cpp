// edge_softmax and segment_softmax. One pass finds two numbers for each node and feature. A second goes through the
// edges in the order of their ids, so that all its writes are consecutive.

#include "common/exponential.h"
#include "common/export.h"
#include "graph/walk.h"

namespace {

struct Layout {
  static constexpr const char* FORMAT =
      "PqqqPqq"
      "PqqqPqq"
      "qq";
  Walk sorted, by_id;
  int64_t owner_at, width;  // the row of `by_id` that holds the owners
};

// The pairs that `piece` and `merge` make, turned by finish(first, second), which returns two vectors. Then
// term(element, count, first, second) for every element.
template <class Piece, class Merge, class Finish, class Term>
void in_two_passes(const Layout& layout, Piece piece, Merge merge, Finish finish, Term term) {
  const int64_t width = layout.width, half = ceil_div(width, LANES) * LANES, count = layout.sorted.count;
  const int32_t* edges = layout.sorted.ids(layout.sorted.edge_at, count);
  const int32_t* owners = layout.by_id.ids(layout.owner_at, layout.sorted.owners);
  auto table = scratch<float>(2 * layout.sorted.owners * width + LANES);
  fold_owners(
      layout.sorted,
      {2 * half, width + LANES,
       [&](int64_t begin, int64_t end, float* state) {
         for_vectors(width, [&](int64_t i, auto n) ALWAYS {
           auto element = [&](int64_t position) ALWAYS { return (edges ? edges[position] : position) * width + i; };
           auto later = [&](int64_t position) ALWAYS { return element(std::min(position + 4 * AHEAD, count - 1)); };
           auto [first, second] = piece(begin, end, element, later, n);
           store(state + i, first), store(state + half + i, second);
         });
       },
       [&](float* state, const float* more) {
         for (int64_t i = 0; i < half; i += LANES) {
           auto [first, second] = merge(load(state + i), load(state + half + i), load(more + i), load(more + half + i));
           store(state + i, first), store(state + half + i, second);
         }
       }},
      [&](int64_t node, float* state) {
        for_vectors(width, [&](int64_t i, auto n) ALWAYS {
          auto [first, second] = finish(load(state + i), load(state + half + i));
          store(&table[2 * node * width + i], first, n), store(&table[(2 * node + 1) * width + i], second, n);
        });
      });
  parallel_for(count, width + LANES, [&, width](int64_t begin, int64_t end) {
    const float* pairs = table.get();
    for (int64_t edge = begin; edge < end; ++edge) {
      __builtin_prefetch(pairs + 2 * width * owners[std::min(edge + 2 * AHEAD, end - 1)]);
      const float* own = pairs + 2 * width * owners[edge];
      for_vectors(width,
                  [&](int64_t i, auto n) ALWAYS { term(edge * width + i, n, load(own + i), load(own + width + i)); });
    }
  });
}

struct Two {
  Vec first, second;
};

// The pair is the maximum, and the sum of exponentials below it.
void softmax(Array logits, Array out, Layout layout) {
  with_float(logits, [&](auto type) {
    using T = decltype(type);
    const T* in = logits.as<T>();
    T* to = out.as<T>();
    in_two_passes(
        layout,
        [=](int64_t begin, int64_t end, auto element, auto later, auto n) ALWAYS {
          Vec values[PIECE], top = splat(LOWEST), total{};
          for (int64_t position = begin; position < end; ++position) {
            __builtin_prefetch(in + later(position));
            top = larger(values[position - begin] = load(in + element(position), n), top);
          }
          for (int64_t i = 0; i < end - begin; ++i) total += exp(values[i] - top);
          return Two{top, total};
        },
        [](Vec top, Vec total, Vec other_top, Vec other_total) {
          Vec highest = larger(top, other_top);
          return Two{highest, total * exp(top - highest) + other_total * exp(other_top - highest)};
        },
        [](Vec top, Vec total) { return Two{top, 1 / total}; },
        [=](int64_t at, auto n, Vec top, Vec scale) ALWAYS { store(to + at, exp(load(in + at, n) - top) * scale, n); });
  });
}

// The pair is the weighted sum of the gradient, and the sum of the weights, which is 1 only before they are rounded.
void softmax_backward(Array grad_out, Array out, Array grad_logits, Layout layout) {
  with_float(out, [&](auto type) {
    using T = decltype(type);
    const T *grads = grad_out.as<T>(), *weights = out.as<T>();
    T* to = grad_logits.as<T>();
    in_two_passes(
        layout,
        [=](int64_t begin, int64_t end, auto element, auto later, auto n) ALWAYS {
          Vec weighted{}, total{};
          for (int64_t position = begin; position < end; ++position) {
            __builtin_prefetch(grads + later(position)), __builtin_prefetch(weights + later(position));
            Vec weight = load(weights + element(position), n);
            weighted += weight * load(grads + element(position), n), total += weight;
          }
          return Two{weighted, total};
        },
        [](Vec weighted, Vec total, Vec more_weighted, Vec more) {
          return Two{weighted + more_weighted, total + more};
        },
        [](Vec weighted, Vec total) { return Two{weighted / (total == 0 ? splat(1) : total), total}; },
        [=](int64_t at, auto n, Vec mean, Vec)
            ALWAYS { store(to + at, load(weights + at, n) * (load(grads + at, n) - mean), n); });
  });
}

}  // namespace

EXPORT(softmax)
EXPORT(softmax_backward)
