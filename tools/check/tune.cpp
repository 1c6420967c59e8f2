// Each round gives every kernel its next candidate, and times them all in one run.
#include "tools/check/tune.h"

#include <algorithm>
#include <chrono>

#include "tools/check/tile_timer.h"

namespace pumice::reports {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kLeastGain = 0.97;

// For the best tile of one problem.
struct Search {
  std::vector<int> kernels;
  std::vector<Tile> candidates;
  Tile best;

  double time_in(const KernelTimes& times) const { return total_time(times, kernels); }
};

class Tuner {
 public:
  Tuner(Session& session, std::span<const Array> inputs)
      : timer_(session, inputs), initial_(timer_.initial_tiles()) {
    const Executable& executable = timer_.executable();
    for (const auto& [problem, kernels] : kernels_by_problem(executable, timer_.sizes())) {
      Search& search = searches_[problem] = {
          kernels, problem.kind->tiles(problem, executable.profile), initial_[kernels.back()]};
      std::erase(search.candidates, search.best);
    }
  }

  TuneResult run(double seconds, const std::function<void(const TuneResult&)>& on_round) {
    const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
    TuneResult result;
    for (size_t round = 0; Clock::now() < deadline && try_round(round, result); ++round)
      on_round(result);

    // The least of many times is biased low, so the winners must win once more.
    const auto [before, after] = compare(vulkan::Timing::Kernels);
    for (auto& [problem, search] : searches_) {
      const Tile& initial = initial_[search.kernels[0]];
      if (search.time_in(after) > kLeastGain * search.time_in(before)) search.best = initial;
      if (search.best != initial) result.winners[name_of(problem)] = search.best;
    }
    const auto whole = compare(vulkan::Timing::Stages);
    result.microseconds_before = whole[0].at(-1);
    result.microseconds_after = whole[1].at(-1);
    return result;
  }

 private:
  std::vector<Tile> best_tiles() const {
    std::vector<Tile> tiles = initial_;
    for (const auto& [problem, search] : searches_) {
      for (const int kernel : search.kernels) tiles[kernel] = search.best;
    }
    return tiles;
  }

  // Tiles that have given right results before.
  KernelTimes measure_known(const std::vector<Tile>& tiles, vulkan::Timing timing) {
    std::optional<KernelTimes> times = timer_.measure(tiles, timing);
    if (!times) fail("the model's results vary between runs. Run `pumice check --repeat 20`");
    return std::move(*times);
  }

  // The initial tiles and the best, in turns and by their least times, since a GPU has slow spells.
  std::array<KernelTimes, 2> compare(vulkan::Timing timing) {
    std::array<KernelTimes, 2> least;
    for (int turn = 0; turn < 6; ++turn) {
      for (const auto& [kernel, time] :
           measure_known(turn % 2 == 0 ? initial_ : best_tiles(), timing)) {
        double& entry = least.at(turn % 2).try_emplace(kernel, time).first->second;
        entry = std::min(entry, time);
      }
    }
    return least;
  }

  bool try_round(size_t round, TuneResult& result) {
    std::vector<Tile> tiles = best_tiles();
    std::vector<Search*> trying;
    for (auto& [problem, search] : searches_) {
      if (round >= search.candidates.size()) continue;
      trying.push_back(&search);
      for (const int kernel : search.kernels) tiles[kernel] = search.candidates[round];
    }
    if (trying.empty()) return false;
    result.tried += static_cast<int>(trying.size());
    const auto times = timer_.measure(tiles, vulkan::Timing::Kernels);
    result.rounds_discarded += times ? 0 : 1;
    if (!times) return true;
    // Timed anew, since a card that mostly waits for the compiler slows down by more than half.
    const KernelTimes to_beat = measure_known(best_tiles(), vulkan::Timing::Kernels);
    for (Search* search : trying) {
      if (search->time_in(*times) < search->time_in(to_beat))
        search->best = search->candidates[round];
    }
    return true;
  }

  TileTimer timer_;
  std::vector<Tile> initial_;
  std::map<Problem, Search> searches_;
};

}  // namespace

TuneResult tune(Session& session, std::span<const Array> inputs, double seconds,
                const std::function<void(const TuneResult&)>& on_round) {
  return Tuner(session, inputs).run(seconds, on_round);
}

}  // namespace pumice::reports
