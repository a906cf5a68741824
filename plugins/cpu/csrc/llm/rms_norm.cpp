// rms_norm, fused_add_rms_norm and gated_rms_norm. A thread takes whole rows, and reads each from memory once.

#include <cmath>

#include "common/exponential.h"
#include "common/export.h"
#include "common/fold.h"

namespace {

struct Norm {
  static constexpr const char* FORMAT = "qddqq";
  int64_t width;
  double eps, offset;
  int64_t rounds;   // Llama's casting
  int64_t is_silu;  // the gate's activation, or else a sigmoid
};

// The weight in fp32 with its offset, and the roundings around it.
template <class T>
class Weighting {
 public:
  Weighting(Array weight, Norm norm)
      : scales_(scratch<float>(norm.width + LANES)),
        rounds_normed_(norm.rounds && weight),
        rounds_weighted_(norm.rounds && weight.dtype == dtype_of<T>) {
    Floats from(weight);
    for_vectors(norm.width, [&](int64_t i, auto count) ALWAYS {
      store(&scales_[i], weight ? from.load(i, count) + float(norm.offset) : splat(1));
    });
  }

  INLINE Vec scale(int64_t i) const { return load(&scales_[i]); }
  INLINE Vec cast(Vec normed) const { return rounds_normed_ ? rounded<T>(normed) : normed; }

  INLINE Vec before_gate(Vec normed, int64_t i) const {
    Vec weighted = cast(normed) * scale(i);
    return rounds_weighted_ ? rounded<T>(weighted) : weighted;
  }

 private:
  std::unique_ptr<float[]> scales_;
  bool rounds_normed_, rounds_weighted_;
};

// With a residual it writes `total` too. With a gate, y is multiplied by its activation.
void rms_norm(Rows x, Rows residual, Rows gate, Array weight, Array y, Array total, Array rstd, int64_t rows,
              Norm norm) {
  const int64_t width = norm.width;
  float* rstds = rstd.as<float>();
  with_float(x.array, [&](auto type) {
    using T = decltype(type);
    const Weighting<T> weighting(weight, norm);
    parallel_for(rows, width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const T* in = x.row<T>(row);
        T* out = y.as<T>() + row * width;
        if (total) {
          const T* added = residual.row<T>(row);
          T* sum = total.as<T>() + row * width;
          for_vectors(width,
                      [&](int64_t i, auto n) ALWAYS { store(sum + i, load(in + i, n) + load(added + i, n), n); });
          in = sum;
        }
        float squares = sum_over(width, [&](int64_t i, auto n) ALWAYS {
          Vec v = load(in + i, n);
          return v * v;
        });
        const float r = 1 / std::sqrt(squares / width + float(norm.eps));
        if (rstds) rstds[row] = r;
        if (gate.array) {
          const T* gates = gate.row<T>(row);
          for_vectors(width, [&](int64_t i, auto n) ALWAYS {
            Vec a = load(gates + i, n), activated = Sigmoid(a).value;
            activated = norm.is_silu ? a * activated : activated;
            store(out + i, weighting.before_gate(load(in + i, n) * r, i) * activated, n);
          });
        } else {
          for_vectors(width, [&](int64_t i, auto n) ALWAYS {
            store(out + i, weighting.cast(load(in + i, n) * r) * weighting.scale(i), n);
          });
        }
      }
    });
  });
}

// x is what was normalised. `grad_total` is added to its gradient.
void rms_norm_backward(Rows grad_y, Rows grad_total, Rows x, Rows gate, Array weight, Array rstd, Array grad_x,
                       Array grad_gate, Array grad_weight, int64_t rows, Norm norm) {
  const int64_t width = norm.width, columns = grad_weight ? ceil_div(width, LANES) * LANES : 0;
  const float* rstds = rstd.as<float>();
  with_float(x.array, [&](auto type) {
    using T = decltype(type);
    const Weighting<T> weighting(weight, norm);

    // `grads` is the gradient of the weighted row.
    auto through_norm = [&](int64_t row, const auto* grads, float* sums) ALWAYS {
      const T* in = x.row<T>(row);
      const float r = rstds[row];
      const float mean = sum_over(width,
                                  [&](int64_t i, auto n) ALWAYS {
                                    Vec grad = load(grads + i, n), normed = load(in + i, n) * r;
                                    if (columns) store(sums + i, load(sums + i) + grad * weighting.cast(normed));
                                    return grad * weighting.scale(i) * normed;
                                  }) /
                         width;
      if (!grad_x) return;
      const T* more = grad_total.array ? grad_total.row<T>(row) : nullptr;
      T* out = grad_x.as<T>() + row * width;
      for_vectors(width, [&](int64_t i, auto n) ALWAYS {
        Vec grad = (load(grads + i, n) * weighting.scale(i) - load(in + i, n) * r * mean) * r;
        store(out + i, more ? grad + load(more + i, n) : grad, n);
      });
    };

    auto through_gate = [&](int64_t row, float* grads) ALWAYS {
      const T *in = x.row<T>(row), *gates = gate.row<T>(row), *incoming = grad_y.row<T>(row);
      T* out = grad_gate ? grad_gate.as<T>() + row * width : nullptr;
      for_vectors(width, [&](int64_t i, auto n) ALWAYS {
        Vec a = load(gates + i, n), grad = load(incoming + i, n);
        Sigmoid sigmoid(a);
        Vec activated = sigmoid.value, slope = sigmoid.value * sigmoid.complement;
        if (norm.is_silu) slope = activated + a * slope, activated *= a;
        store(grads + i, grad * activated);
        if (out) store(out + i, grad * weighting.before_gate(load(in + i, n) * rstds[row], i) * slope, n);
      });
    };

    auto piece = [&](int64_t begin, int64_t end, float* sums) {
      std::fill_n(sums, columns, 0.f);
      if (gate.array) {
        auto grads = scratch<float>(width + LANES);
        for (int64_t row = begin; row < end; ++row)
          through_gate(row, grads.get()), through_norm(row, grads.get(), sums);
      } else {
        for (int64_t row = begin; row < end; ++row) through_norm(row, grad_y.row<T>(row), sums);
      }
    };
    auto merge = [&](float* sums, const float* more) { add_row(sums, more, columns); };
    auto sums = Fold{columns, width, piece, merge}.run_in_parallel(0, rows);
    if (grad_weight) Floats(grad_weight).store_row(0, sums.get(), width);
  });
}

}  // namespace

EXPORT(rms_norm)
EXPORT(rms_norm_backward)
