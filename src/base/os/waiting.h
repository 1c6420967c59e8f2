// Waits on an atomic. Its own `wait` will not do: MinGW's misses a wake-up that comes just as the
// thread falls asleep.
#pragma once

#include <atomic>

namespace pumice::os {

void sleep_while_equal(const std::atomic<int>& value, int old);
void wake_one(std::atomic<int>& value);
void wake_all(std::atomic<int>& value);

}  // namespace pumice::os
