// Each round gives every kernel its next candidate and runs the whole model, so that one run times
// them all, with weights as cold as they are in use.
#include "tools/check/tune.h"

#include <algorithm>
#include <chrono>

#include "compiler/specialize.h"
#include "runtime/inputs.h"
#include "tools/check/effects.h"

namespace pumice::reports {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kRuns = 7;
constexpr double kLeastGain = 0.97;

// For the best tile of one problem.
struct Search {
  std::vector<int> kernels;
  std::vector<Tile> candidates;
  Tile best;
  double best_time = 0;

  double time_in(const std::map<int, double>& times) const {
    double total = 0;
    for (const int kernel : kernels) total += times.at(kernel);
    return total;
  }
};

class Tuner {
 public:
  Tuner(Session& session, std::span<const Array> inputs)
      : session_(session), inputs_(inputs), tolerance_(tolerance_of(session.executable())) {
    const Effects first =
        call_afresh();  // so that any kernel that these sizes reject is replaced first
    const Executable& executable = session.latest_executable();
    if (!session.gpu()) fail("nothing runs on a GPU, so there is nothing to tune");
    reference_ = Reference(executable, inputs).call();
    if (const Verdict verdict = judge(first); !verdict.passed())
      fail("even before tuning, {}. See `pumice check`", verdict.objections()[0]);
    const Sizes sizes = check_inputs(*executable.program, executable.lowered->graph, inputs);
    const Sizes bucket = bucket_of(executable, sizes);
    initial_ = tiles_for(executable, bucket);
    for (const int index : executable.schedule.running_order(sizes)) {
      const Kernel& kernel = executable.schedule.kernels[index];
      const Problem problem = problem_of(kernel, bucket);
      Search& search = searches_[problem];
      if (search.kernels.empty())
        search.candidates = problem.kind->tiles(problem, executable.profile);
      search.kernels.push_back(index);
      search.best = initial_[index];
      std::erase(search.candidates, search.best);
    }
  }

  TuneResult run(double seconds, const std::function<void(const TuneResult&)>& on_round) {
    const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
    const auto first = compare(vulkan::Timing::Kernels)[0];
    for (auto& [problem, search] : searches_) search.best_time = search.time_in(first);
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
  Effects call_afresh(const Instrumentation& how = {}, const Inspector& inspect = {}) {
    session_.reset();
    return call_on_copies(session_, inputs_, how, inspect);
  }

  Verdict judge(const Effects& effects) const {
    Examiner examiner(tolerance_);
    examiner.compare(effects, reference_, "the CPU's");
    return examiner.verdict();
  }

  std::vector<Tile> best_tiles() const {
    std::vector<Tile> tiles = initial_;
    for (const auto& [problem, search] : searches_) {
      for (const int kernel : search.kernels) tiles[kernel] = search.best;
    }
    return tiles;
  }

  // The initial tiles and the best, in turns and by their least times, since a GPU has slow spells.
  std::array<std::map<int, double>, 2> compare(vulkan::Timing timing) {
    std::array<std::map<int, double>, 2> least;
    for (int turn = 0; turn < 6; ++turn) {
      const auto times = measure(turn % 2 == 0 ? initial_ : best_tiles(), timing);
      if (!times) fail("the model's results vary between runs. Run `pumice check --repeat 20`");
      for (const auto& [kernel, time] : *times) {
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
    const auto times = measure(tiles, vulkan::Timing::Kernels);
    result.rounds_discarded += times ? 0 : 1;
    for (Search* search : trying) {
      if (!times || search->time_in(*times) >= search->best_time) continue;
      search->best = search->candidates[round];
      search->best_time = search->time_in(*times);
    }
    return true;
  }

  // The median time of each kernel, and under -1 of the call. Nothing if any run is wrong.
  std::optional<std::map<int, double>> measure(const std::vector<Tile>& tiles,
                                               vulkan::Timing timing) {
    constexpr auto kWarmUp =
        std::chrono::milliseconds(30);  // A GPU slows down while shaders compile.
    std::map<int, std::vector<double>> samples;
    const auto collect = [&](const Inspection& call) {
      std::map<int, double> totals;
      for (const auto& [kernel, start, end] : call.recording->times())
        totals[kernel] += end - start;
      for (const auto& [kernel, total] : totals) samples[kernel].push_back(total);
    };
    const Instrumentation how{.timing = timing, .tiles = tiles};
    try {
      call_afresh(how);
    } catch (const KernelsRejected&) {
      return std::nullopt;
    } catch (const HalfOverflow&) {
      return std::nullopt;  // The initial tiles did not, so one of these is wrong.
    }
    for (const auto end = Clock::now() + kWarmUp; Clock::now() < end;) call_afresh(how);
    for (int run = 0; run < kRuns; ++run) {
      if (!judge(call_afresh(how, collect)).passed()) return std::nullopt;
    }
    std::map<int, double> medians;
    for (auto& [kernel, times] : samples) {
      std::ranges::sort(times);
      medians[kernel] = times[times.size() / 2];
    }
    return medians;
  }

  Session& session_;
  std::span<const Array> inputs_;
  double tolerance_;
  Effects reference_;
  std::vector<Tile> initial_;
  std::map<Problem, Search> searches_;
};

}  // namespace

TuneResult tune(Session& session, std::span<const Array> inputs, double seconds,
                const std::function<void(const TuneResult&)>& on_round) {
  return Tuner(session, inputs).run(seconds, on_round);
}

}  // namespace pumice::reports
