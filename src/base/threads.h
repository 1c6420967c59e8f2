#pragma once

#include <cstdint>
#include <functional>

namespace pumice {

/// How many threads share a `parallel_for`: the processors that this process may use.
int thread_count();

/// Calls `work(begin, end)` on disjoint ranges that cover [0, count), each a multiple of `grain`
/// long but for the last. Rethrows the first exception.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& work);

}  // namespace pumice
