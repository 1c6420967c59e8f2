// docs/devices.md says where the figures come from. Where chips of one architecture differ, a row
// has the smaller core, since a tile that spills costs more than one that could have been larger.
#include "device/architectures.h"

#include <algorithm>

namespace pumice {
namespace {

constexpr int kKiB = 1024;

// clang-format off
constexpr auto kArchitectures = std::to_array<Architecture>({
    //              registers of a         shared   subgroup       multiplies   bytes from
    //              core  thread threads   memory       size  GHz plain matrix shared cache
    {"unknown",    {32768,  128, 1024,  32 * kKiB},    32, {1.75, 128, 1024,  128,  64}},
    {"hopper",     {65536,  255, 2048, 128 * kKiB},    32, {1.75, 128, 1024,  128,  64}},
    {"pre-turing", {65536,  255, 2048,  96 * kKiB},    32, {1.7,  128,  128,  128,  64}},
    {"turing",     {65536,  255, 1024,  64 * kKiB},    32, {1.7,   64,  256,   64,  64}},
    {"ampere",     {65536,  255, 1536, 100 * kKiB},    32, {1.7,  128,  256,  128,  64}},
    {"ada",        {65536,  255, 1536, 100 * kKiB},    32, {2.5,  128,  256,  128,  64}},
    {"blackwell",  {65536,  255, 1536, 100 * kKiB},    32, {2.5,  128,  256,  128,  64}},
    {"gcn",        {65536,  256, 2560,  64 * kKiB},    64, {1.3,   64,   64,  128,  64}},
    {"rdna1",      {65536,  256, 1280,  64 * kKiB},    32, {1.9,   64,   64,  128, 128}},
    {"rdna2",      {65536,  256, 1024,  64 * kKiB},    32, {2.3,   64,   64,  128, 128}},
    {"rdna3",      {65536,  256, 1024,  64 * kKiB},    32, {2.5,  128,  256,  128, 128}},
    {"rdna4",      {98304,  256, 1024,  64 * kKiB},    32, {2.9,  128,  512,  128, 128}},
    // An Intel subgroup's threads share its registers, so the narrowest gives each the most.
    {"gen9",       {57344,  128,  448,  64 * kKiB},     8, {1.1,   64,   64,   64,  64}},
    {"xe",         {114688, 128,  896, 128 * kKiB},     8, {1.7,  128, 1024,  128, 128}},
    {"xe2",        {131072, 128, 1024, 128 * kKiB},    16, {2.4,  128, 1024,  128, 128}},
    // A thread could have 192, but that leaves two waves to hide each other's waits.
    {"adreno",     {32768,   96, 2048,  32 * kKiB},    64, {0.8,  256,  256,   64,  64}},
    {"apple",      {53248,  128, 1024,  60 * kKiB},    32, {1.3,  128,  128,   64,  64}},
    {"mali",       {65536,   64, 2048,  32 * kKiB},    16, {0.85,  64,   64,   32,  32}},
    // A software driver has no registers to run out of, so any tile may be tested on it.
    {"llvmpipe",   {65536,  255, 2048, 128 * kKiB},    32, {1.75, 128, 1024,  128,  64}},
    {"swiftshader", {65536, 255, 2048, 128 * kKiB},    32, {1.75, 128, 1024,  128,  64}},
});
// clang-format on

using Rate = double Architecture::Rates::*;

// The costs of work that keeps a part of the core busy. Those that count registers, bytes or
// factors are the same everywhere, and the rest are waits, which take as many cycles.
constexpr auto kBusyCosts = std::to_array<std::pair<std::string_view, Rate>>({
    {"matmul.scalar.multiply", &Architecture::Rates::multiplies},
    {"matmul.scalar.accumulator", &Architecture::Rates::multiplies},
    {"matmul.scalar.gather", &Architecture::Rates::multiplies},
    {"matmul.scalar.shared_read", &Architecture::Rates::shared_bytes},
    {"matmul.scalar.load", &Architecture::Rates::cached_bytes},
    {"matmul.cooperative.multiply", &Architecture::Rates::matrix_multiplies},
    {"matmul.cooperative.accumulator", &Architecture::Rates::multiplies},
    {"matmul.cooperative.gather", &Architecture::Rates::multiplies},
    {"matmul.cooperative.shared_read", &Architecture::Rates::shared_bytes},
    {"matmul.cooperative.load", &Architecture::Rates::cached_bytes},
    {"matmul.fragments.multiply", &Architecture::Rates::matrix_multiplies},
    {"matmul.sharing.multiply", &Architecture::Rates::matrix_multiplies},
    {"attention.long.multiply", &Architecture::Rates::matrix_multiplies},
    {"attention.staged.element", &Architecture::Rates::cached_bytes},
    {"attention.staged.scalar_row", &Architecture::Rates::shared_bytes},
    {"attention.staged.scalar_multiply", &Architecture::Rates::multiplies},
    {"attention.staged.cooperative_row", &Architecture::Rates::matrix_multiplies},
});

bool is_in_microseconds(std::string_view cost) {
  return (cost.starts_with("matmul.") || cost.starts_with("attention.fragments.") ||
          cost.starts_with("attention.long.")) &&
         !cost.ends_with("_factor") && !cost.ends_with("_registers");
}

}  // namespace

const Architecture& find_architecture(std::string_view name) {
  const auto found = std::ranges::find(kArchitectures, name, &Architecture::name);
  return found == kArchitectures.end() ? kArchitectures[0] : *found;
}

Costs costs_of(const Architecture& architecture) {
  const Architecture::Rates& fitted = find_architecture("hopper").rates;
  const Architecture::Rates& own = architecture.rates;
  Costs costs = default_costs();
  for (auto& [name, cost] : costs) {
    if (is_in_microseconds(name)) cost *= fitted.gigahertz / own.gigahertz;
  }
  for (const auto& [name, rate] : kBusyCosts)
    costs.at(std::string(name)) *= fitted.*rate / own.*rate;
  return costs;
}

}  // namespace pumice
