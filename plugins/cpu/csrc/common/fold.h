// Reduces a range of items in a fixed binary tree, so that rounding errors grow with the logarithm of its length.
#pragma once

#include "common/threads.h"

constexpr int64_t PIECE = 64;

struct Fold {
  int64_t size;                                                         // the floats in a state
  int64_t cost;                                                         // the elements that an item reads
  std::function<void(int64_t begin, int64_t end, float* state)> piece;  // from at most PIECE items, or from none
  std::function<void(float* state, const float* later)> merge;

  // Enough states for `run` on so many items.
  std::unique_ptr<float[]> states_for(int64_t items) const;

  // The result is the first of the states.
  void run(int64_t begin, int64_t end, float* states) const;

  // The same on all threads, for one or more items.
  std::unique_ptr<float[]> run_in_parallel(int64_t begin, int64_t end) const;
};

void add_row(float* total, const float* more, int64_t size);
