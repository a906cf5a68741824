// The edges in some order, and tensors with a row for each. Every id is checked here, before a kernel can use it.
#pragma once

#include "common/fold.h"

constexpr int64_t AHEAD = 8;  // edges between a row's prefetch and its use

struct Walk {
  static constexpr const char* FORMAT = "PqqqPqq";
  Array table;  // [any, count] of int32: for each position, its nodes and its edge id
  int64_t count, edge_at;
  Array offsets;  // if the positions are sorted by their owner, the first position of each, and then `count`
  int64_t owners;

  // The table's row `at`, whose ids must be below `limit`. Null for an `at` of -1: the positions themselves.
  const int32_t* ids(int64_t at, int64_t limit) const;

  // For a sorted walk, to compare with: they are not checked. Null for segments.
  const int32_t* edge_ids() const { return edge_at < 0 ? nullptr : table.as<int32_t>() + edge_at * count; }
};

// A contiguous tensor [rows, outer, inner]. Along a dimension that it broadcasts, its stride is 0.
struct Operand {
  static constexpr const char* FORMAT = "Pqqqqqq";
  Array array;
  int64_t rows, at, row_stride, outer_stride, inner_stride;
};

struct Features {
  static constexpr const char* FORMAT = "qq";
  int64_t outer, inner;

  int64_t size() const { return outer * inner; }
};

// The row of an operand that each position reads or writes.
struct Placed {
  Floats floats;
  const int32_t* ids;
  int64_t row_stride, outer_stride, inner_stride;

  Placed(Operand operand, const Walk& walk)
      : floats(operand.array),
        ids(operand.array ? walk.ids(operand.at, operand.rows) : nullptr),
        row_stride(operand.row_stride),
        outer_stride(operand.outer_stride),
        inner_stride(operand.inner_stride) {}

  INLINE int64_t start(int64_t position, int64_t outer) const {
    return (ids ? ids[position] : position) * row_stride + outer * outer_stride;
  }

  template <class T>
  INLINE T* row(int64_t position, int64_t outer) const {
    return reinterpret_cast<T*>(floats.data) + start(position, outer);
  }

  template <class Count>
  INLINE Vec load(int64_t position, int64_t outer, int64_t inner, Count count) const {
    int64_t at = start(position, outer);
    return inner_stride ? floats.load(at + inner, count) : splat(floats[at]);
  }

  INLINE void prefetch(int64_t position, int64_t outer, int64_t inner, int64_t count) const {
    if (!ids) return;
    inner_stride ? floats.prefetch(start(position, outer) + inner, count) : floats.prefetch(start(position, outer), 1);
  }
};

// finish(owner, state) for each owner, with the fold of its positions.
//
// Tasks are cut to equal numbers of owners and positions together. A hub is left out of them, and then shared by all
// threads.
void fold_owners(const Walk& walk, const Fold& fold, const std::function<void(int64_t owner, float* state)>& finish);
