// Wakes threads at the moment when they fall asleep, again and again. If a wake-up is lost, it
// never ends. It is a program of its own so that the build for Windows can run it.
#include <atomic>
#include <chrono>
#include <thread>

#include "base/threads.h"
#include "base/turns.h"

namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

void spin(std::chrono::nanoseconds time) {
  for (const auto end = Clock::now() + time; Clock::now() < end;) continue;
}

// Steps through the times below `limit`, since the moment that matters depends on the machine.
std::chrono::nanoseconds next_delay(std::chrono::nanoseconds limit) {
  static auto delay = 0ns;
  delay = (delay + 997ns) % limit;
  return delay;
}

// The pool's other thread ends its share just as this one stops spinning for it.
bool the_pool_does_all_work() {
  const std::thread::id caller = std::this_thread::get_id();
  for (const auto end = Clock::now() + 2s; Clock::now() < end;) {
    const auto share = 200us + next_delay(100us);
    std::atomic<int> done = 0;
    pumice::parallel_for(2, 1, [&](int64_t begin, int64_t stop) {
      spin(std::this_thread::get_id() == caller ? 10us : share);
      done += static_cast<int>(stop - begin);
    });
    if (done != 2) return false;
  }
  return true;
}

// This thread gives up the turn just as another starts to wait for it.
bool every_turn_is_taken() {
  using pumice::Turns;
  Turns turns;
  std::atomic<bool> is_asked = false;
  std::atomic<bool> is_over = false;
  bool were_taken = true;
  std::thread other([&] {
    for (; !is_over; std::this_thread::yield()) {
      if (!is_asked) continue;
      were_taken &= Turns::Turn(turns).answer() == Turns::Answer::Taken;
      is_asked = false;
    }
  });
  for (const auto end = Clock::now() + 2s; Clock::now() < end;) {
    {
      const Turns::Turn turn(turns);
      is_asked = true;
      spin(next_delay(20us));
    }
    while (is_asked) std::this_thread::yield();
  }
  is_over = true;
  other.join();
  return were_taken;
}

}  // namespace

int main() { return the_pool_does_all_work() && every_turn_is_taken() ? 0 : 1; }
