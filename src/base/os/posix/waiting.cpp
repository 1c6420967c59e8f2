#include "base/os/waiting.h"

namespace pumice::os {

void sleep_while_equal(const std::atomic<int>& value, int old) { value.wait(old); }
void wake_one(std::atomic<int>& value) { value.notify_one(); }
void wake_all(std::atomic<int>& value) { value.notify_all(); }

}  // namespace pumice::os
