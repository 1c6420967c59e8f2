#include "base/os/waiting.h"

#include "base/os/windows/win32.h"

namespace pumice::os {

static_assert(sizeof(std::atomic<int>) == sizeof(int));

void sleep_while_equal(const std::atomic<int>& value, int old) {
  while (value == old)
    WaitOnAddress(const_cast<std::atomic<int>*>(&value), &old, sizeof(old), INFINITE);
}

void wake_one(std::atomic<int>& value) { WakeByAddressSingle(&value); }
void wake_all(std::atomic<int>& value) { WakeByAddressAll(&value); }

}  // namespace pumice::os
