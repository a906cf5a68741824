// swiglu and geglu. Both activations are a * sigmoid(u(a)).

#include "common/exponential.h"
#include "common/export.h"

namespace {

struct Silu {
  static INLINE Vec u(Vec a) { return a; }
  static INLINE Vec slope(Vec) { return splat(1); }
};

struct Gelu {
  static constexpr float SCALE = 1.5957691216f, CUBIC = 0.044715f;  // the first is 2 sqrt(2 / pi)
  static INLINE Vec u(Vec a) { return SCALE * a * (1 + CUBIC * a * a); }
  static INLINE Vec slope(Vec a) { return SCALE * (1 + 3 * CUBIC * a * a); }
};

// body(T{}, activation, row, first column, columns), for runs that cover all the elements.
template <class Body>
void for_runs(Array array, bool is_gelu, int64_t rows, int64_t width, Body body) {
  with_float(array, [&](auto type) {
    parallel_for(rows * width, 2, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin / width, column = begin % width; begin < end; ++row, column = 0) {
        int64_t size = std::min(width - column, end - begin);
        is_gelu ? body(type, Gelu{}, row, column, size) : body(type, Silu{}, row, column, size);
        begin += size;
      }
    });
  });
}

void glu(Rows gate, Rows up, Array out, int64_t rows, int64_t width, int64_t is_gelu) {
  for_runs(out, is_gelu, rows, width, [&](auto type, auto activation, int64_t row, int64_t column, int64_t size) {
    using T = decltype(type);
    const T *gates = gate.row<T>(row) + column, *ups = up.row<T>(row) + column;
    T* to = out.as<T>() + row * width + column;
    for_vectors(size, [&](int64_t i, auto n) ALWAYS {
      Vec a = load(gates + i, n);
      store(to + i, rounded<T>(a * Sigmoid(activation.u(a)).value) * load(ups + i, n), n);
    });
  });
}

void glu_backward(Rows grad_out, Rows gate, Rows up, Array grad_gate, Array grad_up, int64_t rows, int64_t width,
                  int64_t is_gelu) {
  for_runs(up.array, is_gelu, rows, width, [&](auto type, auto activation, int64_t row, int64_t column, int64_t size) {
    using T = decltype(type);
    const T *grads = grad_out.row<T>(row) + column, *gates = gate.row<T>(row) + column, *ups = up.row<T>(row) + column;
    T* to_gate = grad_gate ? grad_gate.as<T>() + row * width + column : nullptr;
    T* to_up = grad_up ? grad_up.as<T>() + row * width + column : nullptr;
    for_vectors(size, [&](int64_t i, auto n) ALWAYS {
      Vec a = load(gates + i, n), grad = load(grads + i, n);
      Sigmoid sigmoid(activation.u(a));
      Vec activated = a * sigmoid.value, slope = sigmoid.value + activated * sigmoid.complement * activation.slope(a);
      if (to_gate) store(to_gate + i, grad * load(ups + i, n) * slope, n);
      if (to_up) store(to_up + i, grad * activated, n);
    });
  });
}

}  // namespace

EXPORT(glu)
EXPORT(glu_backward)
