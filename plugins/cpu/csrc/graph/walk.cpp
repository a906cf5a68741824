#include "graph/walk.h"

#include <mutex>
#include <vector>

#include "common/export.h"

namespace {

// None of mistake(i, count) has its sign bit set. The ids travel as floats, which only moves their bits.
template <class Mistake>
void require_none(int64_t size, Mistake mistake) {
  parallel_for(ceil_div(size, 16), 4, [&](int64_t begin, int64_t end) {
    Bits any{};
    for_vectors(std::min(size, 16 * end) - 16 * begin,
                [&](int64_t i, auto n) ALWAYS { any |= mistake(16 * begin + i, n); });
    for (int lane = 0; lane < LANES; ++lane) require_index(any[lane] >> 31 == 0);
  });
}

template <class Count>
INLINE Bits load_ids(const int32_t* ids, Count count) {
  return Bits(load(reinterpret_cast<const float*>(ids), count));
}

// Makes segments a Walk: their offsets and, if wanted, a table with the segment of each row.
void walk_segments(Array lengths, Array offsets, Array table, int64_t segments, int64_t rows) {
  int32_t *starts = offsets.as<int32_t>(), *owners = table.as<int32_t>();
  starts[0] = 0;
  for (int64_t segment = 0; segment < segments; ++segment) {
    int64_t length = lengths.integer(segment);
    require_index(length >= 0 && length <= rows - starts[segment]);
    starts[segment + 1] = starts[segment] + length;
  }
  require_index(starts[segments] == rows);
  if (!table || !segments) return;
  parallel_for(segments, 1 + rows / segments, [&](int64_t begin, int64_t end) {
    for (int64_t segment = begin; segment < end; ++segment) {
      std::fill(owners + starts[segment], owners + starts[segment + 1], segment);
    }
  });
}

}  // namespace

const int32_t* Walk::ids(int64_t at, int64_t limit) const {
  require_index(at < 0 ? count <= limit : count == 0 || limit > 0);
  if (at < 0) return nullptr;
  const int32_t* row = table.as<int32_t>() + at * count;
  const uint32_t most = std::min<int64_t>(limit - 1, std::numeric_limits<int32_t>::max());
  require_none(count, [&](int64_t i, auto n) ALWAYS { return load_ids(row + i, n) | (most - load_ids(row + i, n)); });
  return row;
}

void fold_owners(const Walk& walk, const Fold& fold, const std::function<void(int64_t, float*)>& finish) {
  constexpr int64_t HUB = 8192;
  const int32_t* offsets = walk.offsets.as<int32_t>();
  require_index(offsets[0] == 0 && offsets[walk.owners] == walk.count);
  require_none(walk.owners, [&](int64_t i, auto n) ALWAYS {
    Bits start = load_ids(offsets + i, n), end = load_ids(offsets + i + 1, n);
    return start | (end - start);
  });
  auto first_owner_from = [&](int64_t item) {
    auto is_before = [&](const int32_t& offset) { return offset + (&offset - offsets) < item; };
    return std::partition_point(offsets, offsets + walk.owners, is_before) - offsets;
  };
  std::vector<int64_t> hubs;
  std::mutex mutex;
  parallel_for(walk.count + walk.owners, fold.cost, [&](int64_t first_item, int64_t end_item) {
    auto states = fold.states_for(std::min(HUB, walk.count));
    for (int64_t owner = first_owner_from(first_item), last = first_owner_from(end_item); owner < last; ++owner) {
      if (offsets[owner + 1] - offsets[owner] > HUB) {
        std::lock_guard lock(mutex);
        hubs.push_back(owner);
      } else {
        fold.run(offsets[owner], offsets[owner + 1], states.get());
        finish(owner, states.get());
      }
    }
  });
  for (int64_t owner : hubs) finish(owner, fold.run_in_parallel(offsets[owner], offsets[owner + 1]).get());
}

EXPORT(walk_segments)
