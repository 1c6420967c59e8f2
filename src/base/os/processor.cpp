#include "base/os/processor.h"

#include <array>

#ifdef _M_X64
#include <intrin.h>
#endif

namespace pumice::os {

#if defined(__x86_64__) || defined(_M_X64)
namespace {

enum Register : uint8_t { kEax, kEbx, kEcx, kEdx };

std::array<int, 4> identification(int leaf) {
  std::array<int, 4> words{};
#ifdef _MSC_VER
  __cpuidex(words.data(), leaf, 0);
#else
  __asm__("cpuid"
          : "=a"(words[kEax]), "=b"(words[kEbx]), "=c"(words[kEcx]), "=d"(words[kEdx])
          : "a"(leaf), "c"(0));
#endif
  return words;
}

int saved_registers() {
#ifdef _MSC_VER
  return static_cast<int>(_xgetbv(0));
#else
  int low = 0;
  __asm__ volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
#endif
}

bool has_bits(int word, auto... bits) { return ((word >> bits & 1) && ...); }

}  // namespace

// A compiler may use all of these once it is allowed the one that names the set.
VectorInstructions vector_instructions() {
  constexpr int kFma = 12, kSaves = 27, kAvx = 28, kF16c = 29;
  constexpr int kBmi1 = 3, kAvx2 = 5, kBmi2 = 8, kF = 16, kDq = 17, kCd = 28, kBw = 30, kVl = 31;
  constexpr int kXmm = 1, kYmm = 2, kMasks = 5, kZmmHalves = 6, kMoreZmm = 7;
  if (identification(0)[kEax] < 7 || !has_bits(identification(1)[kEcx], kFma, kSaves, kAvx, kF16c))
    return VectorInstructions::Baseline;
  const int features = identification(7)[kEbx];
  const int saved = saved_registers();
  if (!has_bits(features, kBmi1, kAvx2, kBmi2) || !has_bits(saved, kXmm, kYmm))
    return VectorInstructions::Baseline;
  return has_bits(features, kF, kDq, kCd, kBw, kVl) && has_bits(saved, kMasks, kZmmHalves, kMoreZmm)
             ? VectorInstructions::Avx512
             : VectorInstructions::Avx2;
}
#else
VectorInstructions vector_instructions() { return VectorInstructions::Baseline; }
#endif

}  // namespace pumice::os
