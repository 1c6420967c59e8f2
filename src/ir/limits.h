// What a model file may ask for. docs/embedding.md sets these beside what real models need.
#pragma once

#include <cstdint>

namespace pumice::limits {

/// Of one description of a program or its weights, which is parsed whole.
constexpr int64_t kDescriptionBytes = int64_t{128} << 20;
constexpr int64_t kDescriptionValues = 10'000'000;
constexpr int kDescriptionDepth = 256;
/// Of graphs in graphs, lists in lists, and the arguments and results of a model.
constexpr int kNesting = 32;
constexpr int64_t kOps = 100'000;
constexpr int64_t kSymbols = 256;
/// Of a tensor that the file names: a weight, an input or an op's result.
constexpr int64_t kTensorBytes = int64_t{64} << 30;
/// An archive's entries may add up to this, plus `kInflationRatio` times its own size.
constexpr int64_t kInflatedBytes = int64_t{256} << 20;
constexpr int64_t kInflationRatio = 16;
/// The same for the files in a packed one, with the weights that were left out of them.
constexpr int64_t kUnpackedRatio = 64;

/// Of the graph that ops are lowered to, in which one op may become many nodes.
constexpr int64_t kPrimitives = 500'000;
/// Of one such node. Views of windows, and products before they are summed, are never stored.
constexpr int64_t kElements = int64_t{1} << 44;
/// The operations in one size, and in one position that is computed from sizes.
constexpr int64_t kSizeOperations = 256;
constexpr int64_t kIndexOperations = 8192;

}  // namespace pumice::limits
