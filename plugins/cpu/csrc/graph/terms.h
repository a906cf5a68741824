// What each edge computes in spmm, sddmm and the segment ops: its message, or an operand's gradient.
//
// A term has load(position, outer, inner, count), and a prefetch to match. `AnyTerm` does everything, with branches.
// The others are the usual cases, without them.
#pragma once

#include "graph/walk.h"

enum class Op : int64_t { copy, add, sub, mul, div };  // as in terms.py
enum class Wanted : int64_t { message, lhs_gradient, rhs_gradient };

struct Formula {
  static constexpr const char* FORMAT =
      "qq"
      "Pqqqqqq"
      "Pqqqqqq"
      "Pqqqqqq"
      "Pqqqqqq"
      "Pqqqqqq";
  Op op;
  Wanted wanted;
  Operand lhs, rhs, grad;
  Operand winners, extremes;  // one of them, if only the messages that gave a maximum or minimum get a gradient
};

template <class T>
struct Copy {
  static constexpr int TILE = 8;
  Placed rows;

  template <class Count>
  INLINE Vec load(int64_t position, int64_t outer, int64_t inner, Count count) const {
    return ::load(rows.row<T>(position, outer) + inner, count);
  }

  INLINE void prefetch(int64_t position, int64_t outer, int64_t inner, int64_t count) const {
    ::prefetch(rows.row<T>(position, outer) + inner, count * sizeof(T));
  }
};

// A row times one factor for each outer feature.
template <class T>
struct Scaled : Copy<T> {
  Placed factors;

  template <class Count>
  INLINE Vec load(int64_t position, int64_t outer, int64_t inner, Count count) const {
    return Copy<T>::load(position, outer, inner, count) * factors.floats[factors.start(position, outer)];
  }

  INLINE void prefetch(int64_t position, int64_t outer, int64_t inner, int64_t count) const {
    Copy<T>::prefetch(position, outer, inner, count);
    factors.floats.prefetch(factors.start(position, outer), 1);
  }
};

template <class T, class Combine>
struct Pair {
  static constexpr int TILE = 8;
  Copy<T> lhs, rhs;

  template <class Count>
  INLINE Vec load(int64_t position, int64_t outer, int64_t inner, Count count) const {
    return Combine{}(lhs.load(position, outer, inner, count), rhs.load(position, outer, inner, count));
  }

  INLINE void prefetch(int64_t position, int64_t outer, int64_t inner, int64_t count) const {
    lhs.prefetch(position, outer, inner, count), rhs.prefetch(position, outer, inner, count);
  }
};

class AnyTerm {
 public:
  static constexpr int TILE = 2;

  AnyTerm(const Formula& f, const Walk& walk)
      : op_(f.op),
        wanted_(f.wanted),
        lhs_(f.lhs, walk),
        rhs_(f.rhs, walk),
        grad_(f.grad, walk),
        best_(f.winners.array ? as_floats(f.winners) : f.extremes, walk),
        has_winners_(f.winners.array),
        edge_ids_(walk.edge_ids()) {}

  template <class Count>
  INLINE Vec load(int64_t position, int64_t outer, int64_t inner, Count count) const {
    auto read = [&](const Placed& operand)
                    ALWAYS { return operand.floats.data ? operand.load(position, outer, inner, count) : Vec{}; };
    Vec lhs = read(lhs_), rhs = read(rhs_);
    if (wanted_ == Wanted::message) return message(lhs, rhs);
    Vec grad = gradient(read(grad_), lhs, rhs);
    if (!best_.floats.data) return grad;
    Vec best = read(best_);
    if (has_winners_) return Ints(best) == int32_t(edge_ids_ ? edge_ids_[position] : position) ? grad : Vec{};
    Vec own = message(lhs, rhs);
    return ((own == best) | (own != own)) ? grad : Vec{};  // a NaN always wins
  }

  INLINE void prefetch(int64_t position, int64_t outer, int64_t inner, int64_t count) const {
    lhs_.prefetch(position, outer, inner, count), rhs_.prefetch(position, outer, inner, count);
    grad_.prefetch(position, outer, inner, count), best_.prefetch(position, outer, inner, count);
  }

 private:
  static Operand as_floats(Operand ints) {
    ints.array = {ints.array.as<int32_t>(), Dtype::float32};
    return ints;
  }

  INLINE Vec message(Vec lhs, Vec rhs) const {
    return op_ == Op::copy  ? lhs
           : op_ == Op::add ? lhs + rhs
           : op_ == Op::sub ? lhs - rhs
           : op_ == Op::mul ? lhs * rhs
                            : lhs / rhs;
  }

  INLINE Vec gradient(Vec grad, Vec lhs, Vec rhs) const {
    if (wanted_ == Wanted::lhs_gradient) return op_ == Op::mul ? grad * rhs : op_ == Op::div ? grad / rhs : grad;
    return op_ == Op::mul ? grad * lhs : op_ == Op::div ? -grad * (lhs / rhs / rhs) : op_ == Op::sub ? -grad : grad;
  }

  Op op_;
  Wanted wanted_;
  Placed lhs_, rhs_, grad_, best_;
  bool has_winners_;
  const int32_t* edge_ids_;
};

// body(term), with the quickest term that computes the formula.
template <class Body>
void with_term(const Formula& f, const Walk& walk, Body body) {
  Operand rows = f.lhs, other = f.rhs;
  if (f.op == Op::mul && !rows.inner_stride) std::swap(rows, other);
  if (f.wanted != Wanted::message || !rows.inner_stride) return body(AnyTerm(f, walk));
  with_float(rows.array, [&](auto type) {
    using T = decltype(type);
    const bool is_pair = other.inner_stride && other.array.dtype == rows.array.dtype;
    if (f.op == Op::copy) return body(Copy<T>{{rows, walk}});
    if (f.op == Op::mul && !other.inner_stride) return body(Scaled<T>{{{rows, walk}}, {other, walk}});
    if (f.op == Op::mul && is_pair) return body(Pair<T, std::multiplies<>>{{{rows, walk}}, {{other, walk}}});
    if (f.op == Op::add && is_pair) return body(Pair<T, std::plus<>>{{{rows, walk}}, {{other, walk}}});
    body(AnyTerm(f, walk));
  });
}
