#include "base/threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <mutex>
#include <thread>

#include "base/arithmetic.h"
#include "base/os/system.h"
#include "base/os/waiting.h"
#include "base/progress.h"

namespace pumice {
namespace {

// Layers follow each other within microseconds, sooner than a sleeping thread wakes.
void await_change(const std::atomic<int>& value, int old) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (value == old && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  os::sleep_while_equal(value, old);
}

// Its threads live as long as the process, so it is never destroyed.
class Pool {
 public:
  Pool() {
    for (int i = 1; i < thread_count(); ++i) std::thread([this] { serve(); }).detach();
  }

  /// Runs `job` here and on each thread that wakes in time, unless they are taken, or were left
  /// behind by a fork.
  bool try_run(const std::function<void()>& job) {
    if (os::fork_depth() != fork_depth_ || busy_.exchange(true)) return false;
    job_ = &job;
    is_open_ = true;
    ++generation_;
    os::wake_all(generation_);
    job();
    is_open_ = false;
    for (int left = working_; left != 0; left = working_) await_change(working_, left);
    busy_ = false;
    return true;
  }

 private:
  [[noreturn]] void serve() {
    for (int seen = 0;;) {
      await_change(generation_, seen);
      seen = generation_;
      ++working_;
      if (is_open_) (*job_)();
      --working_;
      os::wake_one(working_);
    }
  }

  const int fork_depth_ = os::fork_depth();
  const std::function<void()>* job_ = nullptr;
  std::atomic<bool> busy_ = false;
  std::atomic<bool> is_open_ = false;
  std::atomic<int> generation_ = 0;
  std::atomic<int> working_ = 0;
};

}  // namespace

int thread_count() {
  static const int count = os::processor_count();
  return count;
}

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& work) {
  constexpr int64_t kRangesPerThread = 8;
  if (count <= 0) return;
  if (count <= grain || thread_count() == 1) return work(0, count);

  const int64_t step = round_up(ceil_div(count, thread_count() * kRangesPerThread), grain);
  std::atomic<int64_t> next = 0;
  std::exception_ptr failure;
  std::once_flag first_failure;
  const std::function<void()> job = [&] {
    try {
      for (int64_t at = next.fetch_add(step); at < count; at = next.fetch_add(step)) {
        checkpoint();
        work(at, std::min(at + step, count));
      }
    } catch (...) {
      next = count;
      std::call_once(first_failure, [&] { failure = std::current_exception(); });
    }
  };
  static Pool& pool = *new Pool;
  if (!pool.try_run(job)) job();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace pumice
