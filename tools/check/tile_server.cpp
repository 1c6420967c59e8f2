#include "tools/check/tile_server.h"

#include <istream>
#include <nlohmann/json.hpp>
#include <ostream>

#include "base/threads.h"

namespace pumice::reports {
namespace {

// Costs change the order of a problem's tiles, and never which they are.
struct NumberedTiles {
  Problem problem;
  std::vector<int> kernels;
  std::vector<Tile> tiles;
  std::map<Tile, size_t> numbers;

  std::vector<size_t> first_under(const DeviceProfile& profile, size_t most,
                                  const nlohmann::json& among) const {
    std::vector<bool> is_wanted(tiles.size(), among.is_null());
    for (const nlohmann::json& number : among) is_wanted.at(number.get<size_t>()) = true;
    std::vector<size_t> first;
    if (among.is_array() && among.empty()) return first;
    for (const Tile& tile : problem.kind->tiles(problem, profile)) {
      if (first.size() == most) break;
      if (const size_t number = numbers.at(tile); is_wanted[number]) first.push_back(number);
    }
    return first;
  }
};

class TileServer {
 public:
  TileServer(const Executable& executable, const Sizes& sizes, TileTimer* timer)
      : profile_(executable.profile), timer_(timer) {
    for (const auto& [problem, kernels] : kernels_by_problem(executable, sizes)) {
      NumberedTiles each{problem, kernels, problem.kind->tiles(problem, profile_)};
      for (size_t i = 0; i < each.tiles.size(); ++i) each.numbers[each.tiles[i]] = i;
      problems_.push_back(std::move(each));
    }
    // Problems compare by their templates' addresses, which differ between builds.
    std::ranges::sort(problems_, {}, [](const auto& each) { return name_of(each.problem); });
  }

  void serve(std::istream& requests, std::ostream& replies) {
    replies << greeting() << '\n' << std::flush;
    for (std::string line; std::getline(requests, line);) {
      const auto request = nlohmann::json::parse(line);
      replies << (request.contains("time") ? time(request.at("time")) : rank(request)) << '\n'
              << std::flush;
    }
  }

 private:
  nlohmann::json greeting() const {
    nlohmann::json problems = nlohmann::json::array();
    for (const NumberedTiles& each : problems_)
      problems.push_back({{"name", name_of(each.problem)}, {"tiles", each.tiles.size()}});
    return {{"format_version", 1},
            {"profile", nlohmann::json::parse(devices_json({profile_})).at("devices").at(0)},
            {"problems", problems}};
  }

  nlohmann::json rank(const nlohmann::json& request) const {
    DeviceProfile profile = profile_;
    profile.costs = request.at("costs").get<Costs>();
    std::vector<std::vector<size_t>> rankings(problems_.size());
    parallel_for(std::ssize(problems_), 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        rankings[i] = problems_[i].first_under(profile, request.at("most").get<size_t>(),
                                               request.at("among").at(i));
      }
    });
    return rankings;
  }

  nlohmann::json time(const nlohmann::json& numbers) {
    if (!timer_) fail("a target alone cannot be timed. Name a device too, with --device");
    std::vector<Tile> tiles = timer_->initial_tiles();
    for (size_t i = 0; i < problems_.size(); ++i) {
      if (numbers.at(i).is_null()) continue;
      for (const int kernel : problems_[i].kernels)
        tiles[kernel] = problems_[i].tiles.at(numbers[i].get<size_t>());
    }
    const std::optional<KernelTimes> times = timer_->measure(tiles, vulkan::Timing::Kernels);
    if (!times) return nullptr;
    std::vector<double> totals;
    for (const NumberedTiles& each : problems_) totals.push_back(total_time(*times, each.kernels));
    return totals;
  }

  DeviceProfile profile_;
  TileTimer* timer_;
  std::vector<NumberedTiles> problems_;
};

}  // namespace

void serve_tiles(TileTimer& timer, std::istream& requests, std::ostream& replies) {
  TileServer(timer.executable(), timer.sizes(), &timer).serve(requests, replies);
}

void serve_tiles(const Executable& executable, std::istream& requests, std::ostream& replies) {
  TileServer(executable, executable.example_sizes(), nullptr).serve(requests, replies);
}

}  // namespace pumice::reports
