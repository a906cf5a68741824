#include "common/fold.h"

std::unique_ptr<float[]> Fold::states_for(int64_t items) const {
  int64_t depth = 1;
  for (; items > PIECE; items = (items + 1) / 2) ++depth;
  return scratch<float>(depth * size);
}

void Fold::run(int64_t begin, int64_t end, float* states) const {
  if (end - begin <= PIECE) return piece(begin, end, states);
  int64_t middle = begin + (end - begin) / 2;
  run(begin, middle, states);
  run(middle, end, states + size);
  merge(states, states + size);
}

std::unique_ptr<float[]> Fold::run_in_parallel(int64_t begin, int64_t end) const {
  constexpr int64_t MOST_SPANS = 256, LEAST_SPAN = 16;  // each span keeps a state
  const int64_t span = std::max({LEAST_SPAN, GRAIN / cost, ceil_div(end - begin, MOST_SPANS)});
  const int64_t spans = ceil_div(end - begin, span);
  auto results = scratch<float>(spans * size);
  auto result = [&](int64_t index) { return results.get() + index * size; };
  run_tasks(spans, [&](int64_t task) {
    auto states = states_for(span);
    run(begin + task * span, std::min(end, begin + (task + 1) * span), states.get());
    std::copy_n(states.get(), size, result(task));
  });
  for (int64_t step = 1; step < spans; step *= 2) {
    for (int64_t i = 0; i + step < spans; i += 2 * step) merge(result(i), result(i + step));
  }
  return results;
}

void add_row(float* total, const float* more, int64_t size) {
  for_vectors(size, [&](int64_t i, auto n) ALWAYS { store(total + i, load(total + i, n) + load(more + i, n), n); });
}
