// How long work tells whoever waits for it how far it is, and lets them stop it.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string_view>

namespace pumice {

/// A step of a load, from its start to the end of the scope.
class Progress {
 public:
  Progress(std::string_view step, int64_t total);
  ~Progress();

  /// From any thread. Throws whatever this thread's watcher does.
  void advance(int64_t amount = 1);
  int64_t done() const { return done_; }

  const std::string_view step;
  const int64_t total;

 private:
  std::atomic<int64_t> done_ = 0;
};

/// Hears of the work on its own thread until the end of the scope, in place of any earlier watcher.
class Watcher {
 public:
  struct Callbacks {
    /// Called often. An exception that is not an Error ends the work and reaches its caller.
    std::function<void()> on_checkpoint;
    /// Called with null when a step ends. It must not throw.
    std::function<void(const Progress*)> on_progress;
    /// For a caller that starts a call before it knows the call to be right. Called when there is
    /// only the device to wait for, and before any weight is read. It throws to end the call.
    std::function<void()> on_confirm;
  };
  explicit Watcher(Callbacks callbacks);
  ~Watcher();
  Watcher(const Watcher&) = delete;
  Watcher& operator=(const Watcher&) = delete;

 private:
  Callbacks callbacks_;
  const Callbacks* outer_;
};

/// A place where work may be stopped.
void checkpoint();
/// A place for `on_confirm`.
void confirm();

/// For `on_progress`: keeps one line on standard error up to date, if that is a terminal and the
/// work has taken over a second.
std::function<void(const Progress*)> progress_line();

}  // namespace pumice
