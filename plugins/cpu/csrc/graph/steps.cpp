#include "graph/steps.h"

#include "common/export.h"
#include "graph/terms.h"

namespace {

void node_sums(Formula formula, Walk walk, Features features, Operand out, int64_t is_mean) {
  with_term(formula, walk, [&](const auto& term) { sum_terms(term, walk, features, out, is_mean); });
}

void edge_terms(Formula formula, Walk walk, Features features, Operand out) {
  with_term(formula, walk, [&](const auto& term) { store_terms(term, walk, features, out); });
}

}  // namespace

void store_sums(float* sums, Features features, const Operand& out, int64_t at, float divisor) {
  const Floats to(out.array);
  if (!out.outer_stride) {
    for (int64_t step = 1; step < features.outer; step *= 2) {
      for (int64_t i = 0; i + step < features.outer; i += 2 * step) {
        add_row(sums + i * features.inner, sums + (i + step) * features.inner, features.inner);
      }
    }
    features.outer = 1;
  }
  if (out.inner_stride) return to.store_row(at, sums, features.size(), divisor);
  for (int64_t outer = 0; outer < features.outer; ++outer, sums += features.inner) {
    to.set(at + outer, sum_over(features.inner, [&](int64_t i, auto n) ALWAYS { return load(sums + i, n); }) / divisor);
  }
}

EXPORT(node_sums)
EXPORT(edge_terms)
