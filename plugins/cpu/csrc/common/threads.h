// Runs tasks on threads. Work is cut by its sizes alone, so the number of threads changes no bit of a result.
#pragma once

#include <functional>

#include "common/array.h"

constexpr int64_t GRAIN = 1 << 15;  // elements in a task: about ten microseconds, which pays for waking a thread

extern thread_local int64_t thread_count;  // torch's, for the present call

// task(i) for each i below `tasks`. Neighbours tend to share a thread. An exception reaches the caller.
void run_tasks(int64_t tasks, const std::function<void(int64_t)>& task);

// body(begin, end) over `count` items of `cost` elements each.
void parallel_for(int64_t count, int64_t cost, const std::function<void(int64_t begin, int64_t end)>& body);
