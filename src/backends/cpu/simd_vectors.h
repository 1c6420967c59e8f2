// Vectors of the instruction set that is being compiled for. All of this has internal linkage, so
// that the copies for different sets stay apart.
#pragma once

#include <Eigen/Core>
#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace pumice::cpu {
namespace {  // NOLINT(misc-anonymous-namespace-in-header,cert-dcl59-cpp)

#ifdef __AVX2__
#ifdef __AVX512F__
#define PUMICE_INTRINSIC(name) _mm512_##name
#define PUMICE_WHOLE(name) _mm512_##name##si512
using Floats = __m512;
using Words = __m512i;
inline __m256i load_halves(const uint16_t* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}
#else
#define PUMICE_INTRINSIC(name) _mm256_##name
#define PUMICE_WHOLE(name) _mm256_##name##si256
using Floats = __m256;
using Words = __m256i;
inline __m128i load_halves(const uint16_t* from) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
}
#endif

inline Floats splat(float x) { return PUMICE_INTRINSIC(set1_ps)(x); }
inline Floats plus(Floats a, Floats b) { return PUMICE_INTRINSIC(add_ps)(a, b); }
inline Floats times_plus(Floats a, Floats b, Floats c) {
  return PUMICE_INTRINSIC(fmadd_ps)(a, b, c);
}
inline Words masked(Words x, int mask) {
  return PUMICE_WHOLE(and_)(x, PUMICE_INTRINSIC(set1_epi32)(mask));
}
inline Words either(Words a, Words b) { return PUMICE_WHOLE(or_)(a, b); }
inline Words down(Words x, int bits) { return PUMICE_INTRINSIC(srli_epi32)(x, bits); }
inline Words up(Words x, int bits) { return PUMICE_INTRINSIC(slli_epi32)(x, bits); }
inline Floats to_floats(Words x) { return PUMICE_INTRINSIC(cvtepi32_ps)(x); }
inline Floats load_float16(const uint16_t* from) {
  return PUMICE_INTRINSIC(cvtph_ps)(load_halves(from));
}
inline Words load_widened(const uint16_t* from) {
  return PUMICE_INTRINSIC(cvtepu16_epi32)(load_halves(from));
}

#else
// Compilers make vector instructions of these loops.
template <typename T>
struct Four {
  T lanes[4];  // NOLINT(modernize-avoid-c-arrays)
};
using Floats = Four<float>;
using Words = Four<uint32_t>;

template <typename T = float>
Four<T> each_lane(const auto& function) {
  Four<T> result;
  for (int i = 0; i < 4; ++i) result.lanes[i] = static_cast<T>(function(i));
  return result;
}
inline Words each_word(const auto& function) { return each_lane<uint32_t>(function); }

inline Floats splat(float x) { return {{x, x, x, x}}; }
inline Floats plus(Floats a, Floats b) {
  return each_lane([&](int i) { return a.lanes[i] + b.lanes[i]; });
}
inline Floats times_plus(Floats a, Floats b, Floats c) {
  return each_lane([&](int i) { return a.lanes[i] * b.lanes[i] + c.lanes[i]; });
}
inline Words masked(Words x, int mask) {
  return each_word([&](int i) { return x.lanes[i] & mask; });
}
inline Words either(Words a, Words b) {
  return each_word([&](int i) { return a.lanes[i] | b.lanes[i]; });
}
inline Words down(Words x, int bits) {
  return each_word([&](int i) { return x.lanes[i] >> bits; });
}
inline Words up(Words x, int bits) {
  return each_word([&](int i) { return x.lanes[i] << bits; });
}
inline Floats to_floats(Words x) {
  return each_lane([&](int i) { return static_cast<int32_t>(x.lanes[i]); });
}
inline Floats load_float16(const uint16_t* from) {
  return each_lane([&](int i) { return Eigen::numext::bit_cast<Eigen::half>(from[i]); });
}
inline Words load_widened(const uint16_t* from) {
  return each_word([&](int i) { return from[i]; });
}
#endif

inline constexpr int kLanes = sizeof(Floats) / sizeof(float);

template <typename T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

/// Asks for the memory some way after `place`. The processor's own guesses stop at each page.
inline void prefetch(const void* place) {
  constexpr uintptr_t kAhead = 2048;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie beyond the array
  Eigen::internal::prefetch(
      reinterpret_cast<const float*>(reinterpret_cast<uintptr_t>(place) + kAhead));
}

inline void store(Floats x, float* to) { std::memcpy(to, &x, sizeof(x)); }

inline Floats load_bfloat16(const uint16_t* from) {
  const Words bits = up(load_widened(from), 16);
  return load<Floats>(&bits);
}

}  // namespace
}  // namespace pumice::cpu
