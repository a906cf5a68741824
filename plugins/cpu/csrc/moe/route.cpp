// route, sort and histogram: a stable counting sort. Each thread counts a part of the keys, and then places it.

#include <utility>
#include <vector>

#include "common/export.h"

namespace {

// key(i) is below `buckets`. place(i, key, position) puts an item where it belongs. Returns each bucket's end.
template <class Key, class Place>
std::vector<int64_t> counting_sort(int64_t count, int64_t buckets, Key key, Place place) {
  const int64_t parts = std::clamp(count / std::max(buckets, GRAIN), int64_t{1}, thread_count);
  std::vector<std::vector<int64_t>> next(parts);
  run_tasks(parts, [&](int64_t part) {
    std::vector<int64_t> counts(buckets);
    for (int64_t i = count * part / parts, end = count * (part + 1) / parts; i < end; ++i) ++counts[key(i)];
    next[part] = std::move(counts);
  });
  for (int64_t bucket = 0, position = 0; bucket < buckets; ++bucket) {
    for (auto& own : next) position += std::exchange(own[bucket], position);
  }
  run_tasks(parts, [&](int64_t part) {
    int64_t* own = next[part].data();
    for (int64_t i = count * part / parts, end = count * (part + 1) / parts; i < end; ++i) {
      int64_t bucket = key(i);
      place(i, bucket, own[bucket]++);
    }
  });
  return std::move(next.back());
}

void route(Array expert_ids, Array indices, Array bin_ids, Array counts, Array bins, int64_t count, int64_t experts) {
  with_integer(expert_ids, [&](auto type) {
    const auto* ids = expert_ids.as<decltype(type)>();
    int32_t *sorted = indices.as<int32_t>(), *owners = bin_ids.as<int32_t>();
    auto key = [=](int64_t i) { return int64_t(std::min(uint64_t(int64_t(ids[i])), uint64_t(experts))); };
    auto ends = counting_sort(count, experts + 1, key, [=](int64_t i, int64_t, int64_t to) { sorted[to] = i; });
    int32_t *sizes = counts.as<int32_t>(), *offsets = bins.as<int32_t>();
    for (int64_t expert = 0, start = 0; expert <= experts; start = ends[expert++]) {
      std::fill(owners + start, owners + ends[expert], expert);
      if (expert < experts) sizes[expert] = ends[expert] - start, offsets[expert] = ends[expert];
    }
  });
}

// By the low `bits` of each value, or with all its bits by the signed value. One pass for each digit that varies.
void sort(Array x, Array values, Array indices, int64_t count, int64_t bits) {
  constexpr int64_t DIGIT = 11;
  with_integer(x, [&](auto type) {
    using T = decltype(type);
    const uint64_t mask = bits == 64 ? ~uint64_t{0} : (uint64_t{1} << bits) - 1;
    const uint64_t sign = bits == 8 * sizeof(T) ? uint64_t{1} << (bits - 1) : 0;
    const T *from = x.as<T>(), *order = nullptr;
    uint64_t varying = 0;
    for (int64_t i = 0; i < count; ++i) varying |= uint64_t(from[i] ^ from[0]) & mask;
    std::vector<int64_t> shifts;
    for (int64_t shift = 0; shift == 0 || shift < bits; shift += DIGIT) {
      if (shift == 0 || (varying >> shift) % (1 << DIGIT)) shifts.push_back(shift);
    }
    auto spare = scratch<T>(shifts.size() > 1 ? 2 * count : 0);
    for (size_t pass = 0; pass < shifts.size(); ++pass) {
      const bool into_results = (shifts.size() - pass) % 2;
      T *to = into_results ? values.as<T>() : &spare[0], *to_order = into_results ? indices.as<T>() : &spare[count];
      auto key = [=, shift = shifts[pass]](int64_t i) { return (((from[i] & mask) ^ sign) >> shift) % (1 << DIGIT); };
      counting_sort(count, 1 << DIGIT, key, [=](int64_t i, int64_t, int64_t position) {
        to[position] = from[i], to_order[position] = order ? order[i] : T(i);
      });
      from = to, order = to_order;
    }
  });
}

void histogram(Array x, Array counts, int64_t rows, int64_t length, int64_t buckets) {
  with_integer(x, [&](auto type) {
    parallel_for(rows, length + buckets, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const auto* values = x.as<decltype(type)>() + row * length;
        int32_t* out = counts.as<int32_t>() + row * buckets;
        std::fill_n(out, buckets, 0);
        for (int64_t i = 0; i < length; ++i) {
          if (values[i] >= 0 && values[i] < buckets) ++out[values[i]];
        }
      }
    });
  });
}

}  // namespace

EXPORT(route)
EXPORT(sort)
EXPORT(histogram)
