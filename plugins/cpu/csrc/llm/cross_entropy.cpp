// The cross-entropy of rows of logits, and its gradient. A thread takes whole rows.
//
// A row's loss is hard * (L - z[target]) + soft * sum(w * (L - z)) + square * L^2, where L is logsumexp(z).

#include <cmath>

#include "common/exponential.h"
#include "common/export.h"

namespace {

struct Objective {
  static constexpr const char* FORMAT = "qqqdddd";
  int64_t classes, ignore_index, is_mean;
  double smoothing, softcap, z_loss, scale;  // a softcap of 0 is none

  INLINE Vec capped(Vec logits) const {
    return softcap ? float(softcap) * tanh(logits * float(scale / softcap)) : logits * float(scale);
  }
};

struct Factors {
  float hard, soft, square, all_soft;  // the last is soft * sum(w)
};

// Checks the targets, and gives each row its Factors, which hold the divisors of a mean.
void loss_factors(Array target, Array class_weight, Array factors, int64_t rows, Objective objective) {
  const float* weights = class_weight.as<float>();
  double kept = 0, mass = 0, all_weights = objective.classes;
  for (int64_t row = 0; row < rows; ++row) {
    int64_t id = target.integer(row);
    if (id == objective.ignore_index) continue;
    require_index(id >= 0 && id < objective.classes);
    kept += 1, mass += weights ? weights[id] : 1;
  }
  if (!objective.is_mean) kept = mass = 1;
  if (weights) all_weights = sum_over(objective.classes, [&](int64_t i, auto n) { return load(weights + i, n); });
  const double soft = objective.smoothing ? objective.smoothing / objective.classes / mass : 0;
  auto* out = reinterpret_cast<Factors*>(factors.as<float>());
  for (int64_t row = 0; row < rows; ++row) {
    int64_t id = target.integer(row);
    if (id == objective.ignore_index) continue;
    double hard = (1 - objective.smoothing) * (weights ? weights[id] : 1) / mass;
    out[row] = {float(hard), float(soft), float(objective.z_loss / kept), soft ? float(soft * all_weights) : 0};
  }
}

struct Summary {
  float top, log_total;
  double below;  // sum(w * (top - z)), under label smoothing
};

// One pass over the row: each block is summed, relative to the maximum so far, while it is in the nearest cache.
template <class T>
Summary summarise(const T* logits, const float* weights, const Objective objective) {
  constexpr int64_t BLOCK = 1024;
  alignas(64) float z[BLOCK];
  float top = LOWEST;
  double total = 0, below = 0, mass = 0;
  for (int64_t start = 0; start < objective.classes; start += BLOCK) {
    const int64_t size = std::min(BLOCK, objective.classes - start);
    Vec tops = splat(top);
    for_vectors(size, [&](int64_t i, auto n) ALWAYS {
      Vec v = first_lanes(objective.capped(load(logits + start + i, n)), n, -INF);
      store(z + i, v), tops = larger(v, tops);
    });
    if (float higher = max_lanes(tops); higher > top) {
      total *= std::exp(double(top) - higher), below += mass * (double(higher) - top), top = higher;
    }
    total += sum_over(size, [&](int64_t i, auto) ALWAYS {
      __builtin_prefetch(logits + start + BLOCK + i);
      return exp(load(z + i) - top);
    });
    if (objective.smoothing) {
      auto weight = [&](int64_t i, auto n) ALWAYS { return weights ? load(weights + start + i, n) : splat(1); };
      below += sum_over(size, [&](int64_t i, auto n) ALWAYS { return weight(i, n) * (top - load(z + i)); });
      mass += sum_over(size, weight);
    }
  }
  if (!(total > 0)) return {top == INF ? INF : total == 0 ? -INF : NAN, NAN, NAN};
  return {top, float(std::log(total)), below};
}

// `out` may be `logits`.
template <class T>
void differentiate(const T* logits, const float* weights, int64_t target, const float* stats, Factors factors,
                   float upstream, const Objective objective, T* out) {
  const float top = stats[0], log_total = stats[1], outer = upstream * objective.scale;
  const float mass = factors.hard + factors.all_soft + (factors.square ? 2 * factors.square * (top + log_total) : 0);
  const float per_cap = objective.softcap ? 1 / objective.softcap : 0;
  for_vectors(objective.classes, [&](int64_t i, auto n) ALWAYS {
    Vec z = objective.capped(load(logits + i, n)), grad = exp(z - top - log_total) * mass;
    if (uint64_t(target - i) < LANES) grad = lane_numbers() == int32_t(target - i) ? grad - factors.hard : grad;
    if (factors.soft) grad -= factors.soft * (weights ? load(weights + i, n) : splat(1));
    if (per_cap) grad *= 1 - (z * per_cap) * (z * per_cap);
    store(out + i, grad * outer, n);
  });
}

// With `losses` it finds each row's statistics, and without, it reads them. With `grad`, which may be the logits, it
// writes their gradient. `upstream` has one element for each row or one for all, or is None for 1.
void cross_entropy(Rows logits, Array target, Array class_weight, Array factors, Array losses, Array stats,
                   Rows upstream, Rows grad, int64_t rows, Objective objective) {
  const float* weights = class_weight.as<float>();
  with_float(logits.array, [&](auto type) {
    using T = decltype(type);
    parallel_for(rows, objective.classes, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const T* in = logits.row<T>(row);
        const int64_t id = target.integer(row);
        float unsaved[2], *saved = stats ? stats.as<float>() + 2 * row : unsaved;
        if (id == objective.ignore_index) {
          if (losses) losses.as<float>()[row] = saved[0] = saved[1] = 0;
          if (grad.array) std::fill_n(grad.row<T>(row), objective.classes, T{});
          continue;
        }
        require_index(id >= 0 && id < objective.classes);
        const Factors own = reinterpret_cast<const Factors*>(factors.as<float>())[row];
        if (losses) {
          auto [top, log_total, below] = summarise(in, weights, objective);
          float z[1];
          store(z, objective.capped(splat(widen(in[id]))), int64_t{1});
          double loss = own.hard * (double(top) - z[0] + log_total);
          if (objective.smoothing) loss += own.soft * below + double(own.all_soft) * log_total;
          if (objective.z_loss) loss += own.square * std::pow(double(top) + log_total, 2);
          losses.as<float>()[row] = loss, saved[0] = top, saved[1] = log_total;
        }
        if (grad.array) {
          float outer = upstream.array ? *upstream.row<float>(row) : 1;
          differentiate(in, weights, id, saved, own, outer, objective, grad.row<T>(row));
        }
      }
    });
  });
}

}  // namespace

EXPORT(loss_factors)
EXPORT(cross_entropy)
