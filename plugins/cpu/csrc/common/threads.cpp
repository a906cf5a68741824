#include "common/threads.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <cstdio>
#include <exception>
#include <fstream>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

thread_local int64_t thread_count = 1;

namespace {

// Linux flags a process from its fork until its exec. That tells of a fork from before this library was loaded.
bool was_forked() {
  constexpr unsigned PF_FORKNOEXEC = 0x40;
  std::string status;
  std::getline(std::ifstream("/proc/self/stat"), status, '\0');
  unsigned flags = 0;
  std::sscanf(status.c_str() + (status.rfind(')') + 1), " %*c %*d %*d %*d %*d %*d %u", &flags);
  return flags & PF_FORKNOEXEC;
}

// The OpenMP runtime that torch has loaded. A second pool would compete with its threads, which spin between ops.
// A forked child has lost those threads, and would wait for them for ever, so it starts its own for each call.
using OpenMP = void (*)(void (*work)(void*), void* data, unsigned threads, unsigned flags);
OpenMP openmp = was_forked() ? nullptr : reinterpret_cast<OpenMP>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
[[maybe_unused]] const int watches_forks = pthread_atfork(nullptr, nullptr, [] { openmp = nullptr; });

// Each thread starts on a share of its own, as in torch's ops, whose results are then in its cache. It goes on to help
// with the others' shares.
class Job {
 public:
  Job(int64_t tasks, int64_t threads, const std::function<void(int64_t)>& task) : task_(task), shares_(threads) {
    for (int64_t i = 0; i < threads; ++i)
      shares_[i].next = tasks * i / threads, shares_[i].end = tasks * (i + 1) / threads;
  }

  void work() noexcept {
    size_t own = std::this_thread::get_id() == caller_ ? 0 : ++helpers_;
    try {
      for (size_t i = 0; i < shares_.size(); ++i) {
        Share& share = shares_[(own + i) % shares_.size()];
        for (int64_t next; share.next < share.end && (next = share.next++) < share.end;) task_(next);
      }
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  const std::function<void(int64_t)>& task_;
  std::vector<Share> shares_;
  std::thread::id caller_ = std::this_thread::get_id();
  std::atomic<size_t> helpers_{0};
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
};

void on_new_threads(Job& job, int64_t count) {
  std::vector<std::thread> threads;
  threads.reserve(count);
  try {
    while (int64_t(threads.size()) + 1 < count) threads.emplace_back(&Job::work, &job);
  } catch (const std::system_error&) {  // those that have started do it all
  }
  job.work();
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

void run_tasks(int64_t tasks, const std::function<void(int64_t)>& task) {
  if (tasks <= 1 || thread_count <= 1) {
    for (int64_t i = 0; i < tasks; ++i) task(i);
    return;
  }
  int64_t useful = std::min(tasks, thread_count);
  Job job(tasks, useful, task);
  if (openmp) {  // with all its threads, as a smaller team would make it end the others
    openmp([](void* data) { static_cast<Job*>(data)->work(); }, &job, thread_count, 0);
  } else {
    on_new_threads(job, useful);
  }
  job.rethrow();
}

void parallel_for(int64_t count, int64_t cost, const std::function<void(int64_t, int64_t)>& body) {
  constexpr int64_t MOST_TASKS = 1024;
  const int64_t step = std::max({int64_t{1}, GRAIN / std::max(cost, int64_t{1}), count / MOST_TASKS});
  run_tasks(ceil_div(count, step), [&](int64_t task) { body(task * step, std::min(count, (task + 1) * step)); });
}
