#pragma once

#include <atomic>
#include <thread>

#include "base/os/system.h"
#include "base/os/waiting.h"

namespace pumice {

/// A lock that refuses where a mutex would hang.
class Turns {
 public:
  enum class Answer : uint8_t {
    Taken,
    /// This thread has the turn already, as in a signal's handler.
    Nested,
    /// The process is a fork, made while a thread that it lacks had the turn.
    Abandoned,
    /// Another thread has the turn, and this one would not wait.
    Busy,
  };

  /// Waits for the turn, and has it until the end of the scope.
  class Turn {
   public:
    explicit Turn(Turns& turns, bool waits = true) : turns_(turns), answer_(turns.take(waits)) {}
    ~Turn() {
      if (answer_ == Answer::Taken) turns_.give_up();
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    Answer answer() const { return answer_; }

   private:
    Turns& turns_;
    Answer answer_;
  };

  bool is_abandoned() const {
    const int depth = held_at_depth_;
    return depth != kFree && depth != os::fork_depth();
  }

 private:
  static constexpr int kFree = -1;

  Answer take(bool waits) {
    for (int seen = kFree; !held_at_depth_.compare_exchange_strong(seen, os::fork_depth());
         seen = kFree) {
      if (seen != os::fork_depth()) return Answer::Abandoned;
      if (holder_ == std::this_thread::get_id()) return Answer::Nested;
      if (!waits) return Answer::Busy;
      os::sleep_while_equal(held_at_depth_, seen);
    }
    holder_ = std::this_thread::get_id();
    return Answer::Taken;
  }

  void give_up() {
    holder_ = std::thread::id();
    held_at_depth_ = kFree;
    os::wake_one(held_at_depth_);
  }

  std::atomic<int> held_at_depth_ = kFree;
  std::atomic<std::thread::id> holder_;
};

}  // namespace pumice
