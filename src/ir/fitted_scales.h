// The 16 bits that a fitted format keeps for a group. The top ten are the step, as six of exponent
// and four of fraction. The other six say which code stands for 0, in 64ths of the number of codes.
#pragma once

namespace pumice::fitted {

constexpr int kZeroBits = 6;
/// The bits of the step as a float32 are `kLeastStep` plus those ten, moved up by `kStepShift`.
constexpr int kLeastStep = (127 - 40) << 23;
constexpr int kStepShift = 19;
constexpr int kLargestStep = kLeastStep + (1023 << kStepShift);

}  // namespace pumice::fitted
