// Fourier transforms of the windows of a signal, and the way back.
#include "ops/complex.h"
#include "ops/fourier.h"
#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

struct Framing {
  Framing(const Call& call, DType dtype)
      : size(call.size("n_fft")),
        hop(call.given("hop_length") ? call.size("hop_length") : size / 4),
        width(call.given("win_length") ? call.size("win_length") : size),
        window(call.given("window") ? cast(with_parts_axis(call, "window"), dtype)
                                    : full(call.graph, {width, 1}, 1.0, dtype)) {
    call.graph.require(less(0, hop) * less(0, width) * less(width, size + 1),
                       "a positive hop, and a window no longer than n_fft");
    require_equal(call.graph, of_rank(window, 2, "window").shape(0), width,
                  "its window and win_length");
    window = pad(window, 0, (size - width) / 2, size - width - (size - width) / 2);
  }

  Value windowed(Value frames) const {
    if (window.shape(1) == 1 || frames.shape(-1) == 1) return frames * window;
    return pairs_of(parts_of(frames) * parts_of(window));
  }

  Expr size;
  Expr hop;
  Expr width;
  Value window;  // [size, parts]
};

Value stft(const Call& call) {
  Value x = with_parts_axis(call, "self");
  const Framing framing(call, x.dtype());
  const int time = x.rank() - 2;
  if (call.flag("center") || call.flag("align_to_window")) {
    const Expr margin = (call.flag("center") ? framing.size : framing.size - framing.width) / 2;
    const Bound side{Scalar{DType::Int64, margin}};
    const Bound mode = call.given("pad_mode") ? call["pad_mode"] : Bound{std::string("constant")};
    x = invoke(call.graph, "pad",
               {{x}, {Bound::List{{int64_t{0}}, {int64_t{0}}, side, side}}, mode})[0];
  }
  call.graph.require(less(framing.size, x.shape(time) + 1), "a signal no shorter than n_fft");
  x = framing.windowed(transposed(unfolded(x, time, framing.size, framing.hop)));
  const bool is_onesided = call.given("onesided") ? call.flag("onesided") : x.shape(-1) == 1;
  x = is_onesided ? half_spectrum(x, framing.size)
                  : fourier_transform(x, {framing.size, -1, framing.size});
  if (call.flag("normalized")) x = x * rsqrt(size_like(x, framing.size));
  return transpose(x, time, time + 1);  // which are also its result if that is not complex
}

Value istft(const Call& call) {
  Value x = with_parts_axis(call, "self");
  const Framing framing(call, x.dtype());
  const Expr& size = framing.size;
  if (x.rank() < 3) fail("its input must have axes of frequency and of time");
  const int time = x.rank() - 3;
  x = transpose(x, time, time + 1);
  const Expr frames = x.shape(time);
  x = call.flag("return_complex") ? fourier_transform(x, {size, 1, size})
                                  : from_half_spectrum(x, size);
  const Value scale = size_like(x, size);
  x = framing.windowed(x * (call.flag("normalized") ? rsqrt(scale) : 1 / scale));
  if (framing.window.shape(1) != 1) fail("its window must be real");

  const Expr whole = size + framing.hop * (frames - 1);
  const Expr start = call.flag("center") ? size / 2 : 0;
  const Expr length = call.given("length") ? call.size("length") : whole - 2 * start;
  const Expr covered = min(length, whole - start);
  const auto added_up = [&](Value windows, int axis) {
    return slice(overlap_add(transposed(windows), axis, framing.hop, whole), axis, start, covered);
  };
  const Value envelope =
      added_up(broadcast_to(framing.window * framing.window, {frames, size, 1}), 0);
  assert_all(envelope >= 1e-11,
             "its windows leave a gap: their squares must add up to more than 0 everywhere");
  x = pad(added_up(x, time) / envelope, time, 0, length - covered);
  return call.flag("return_complex") ? x : squeeze(x, {time + 1});
}

}  // namespace

void define_spectrograms(Table& table) {
  constexpr std::string_view kFrames = "self n_fft hop_length=None win_length=None window=None";
  constexpr std::string_view kResult =
      "normalized=False onesided=None return_complex=None align_to_window=None";
  table.define_complex("stft", fmt::format("{} {}", kFrames, kResult), stft);
  table.define_complex("stft.center",
                       fmt::format("{} center=True pad_mode='reflect' {}", kFrames, kResult), stft);
  table.define_complex(
      "istft",
      fmt::format("{} center=True normalized=False onesided=None length=None return_complex=False",
                  kFrames),
      istft);
}

}  // namespace pumice::ops
