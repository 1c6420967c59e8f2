#include "base/progress.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <utility>

#include "base/os/system.h"

namespace pumice {
namespace {

thread_local const Watcher::Callbacks* watching = nullptr;

}  // namespace

Watcher::Watcher(Callbacks callbacks)
    : callbacks_(std::move(callbacks)), outer_(std::exchange(watching, &callbacks_)) {}

Watcher::~Watcher() { watching = outer_; }

void checkpoint() {
  if (watching && watching->on_checkpoint) watching->on_checkpoint();
}

void confirm() {
  if (watching && watching->on_confirm) watching->on_confirm();
}

// The start is told too, since other threads may do all of the work.
Progress::Progress(std::string_view step, int64_t total) : step(step), total(total) {
  if (total > 0 && watching && watching->on_progress) watching->on_progress(this);
}

Progress::~Progress() {
  if (watching && watching->on_progress) watching->on_progress(nullptr);
}

void Progress::advance(int64_t amount) {
  done_ += amount;
  if (watching && watching->on_progress) watching->on_progress(this);
  checkpoint();
}

std::function<void(const Progress*)> progress_line() {
  using namespace std::chrono_literals;
  using Clock = std::chrono::steady_clock;
  return [due = Clock::now() + 1s, is_shown = false](const Progress* progress) mutable {
    if (!progress && std::exchange(is_shown, false)) std::fputs("\r\x1b[K", stderr);
    if (!progress || Clock::now() < due || !os::is_terminal(stderr)) return;
    due = Clock::now() + 100ms;
    is_shown = true;
    std::fprintf(stderr, "\rpumice: %.*s, %d%%\x1b[K", static_cast<int>(progress->step.size()),
                 progress->step.data(),
                 static_cast<int>(100 * progress->done() / std::max<int64_t>(progress->total, 1)));
  };
}

}  // namespace pumice
