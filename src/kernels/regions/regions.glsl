// One channel of one bin of a region.
// Generated: load_0 gives a pixel, load_1 and load_2 a field of a bin's span along each axis, and
// load_3 a region's picture.

struct Span {
  float first, count, origin, side, samples;
};

#define SPAN(load, bin)                                                                         \
  Span(load(region, bin, 0), load(region, bin, 1), load(region, bin, 2), load(region, bin, 3), \
       load(region, bin, 4))

// The two pixels around a step, and the weight of the second. False if it is outside.
bool locate(Span span, int step, int size, out ivec2 pixels, out float weight) {
  float place = span.first + float(step);
  if (SAMPLES) place = span.origin + (place + 0.5) * span.side / span.samples;
  float inside = clamp(place, 0.0, float(size - 1));
  pixels = clamp(int(inside) + ivec2(0, 1), 0, size - 1);
  weight = inside - float(pixels.x);
  return place >= -1.0 && place <= float(size);
}

void main() {
  int element = GROUP * THREADS + THREAD;
  int column = DIVIDE_REST(element, COLUMNS), row = DIVIDE_REST(DIVIDE(element, COLUMNS), ROWS);
  int region = DIVIDE(DIVIDE(element, COLUMNS), ROWS);
  if (region >= REGIONS) return;
  int picture = load_3(region, 0, 0), channel = BY_POSITION ? column * ROWS + row : column;
  Span down = SPAN(load_1, DIVIDE(row, BINS_IN_ROW));
  Span across = SPAN(load_2, DIVIDE_REST(row, BINS_IN_ROW));
#define PIXEL(y, x) load_0(picture, (y) * WIDTH + (x), channel)
  float result = TAKES_MAX ? -3.402823466e38 : 0.0;
  for (int i = 0; i < int(down.count); ++i) {
    ivec2 y, x;
    float lower, right;
    if (!locate(down, i, HEIGHT, y, lower)) continue;
    for (int j = 0; j < int(across.count); ++j) {
      if (!locate(across, j, WIDTH, x, right)) continue;
      float value = PIXEL(y[0], x[0]);
      if (SAMPLES) {
        value = (1.0 - lower) * ((1.0 - right) * value + right * PIXEL(y[0], x[1])) +
                lower * ((1.0 - right) * PIXEL(y[1], x[0]) + right * PIXEL(y[1], x[1]));
      }
      result = TAKES_MAX ? (op_less(result, value) ? value : result) : result + value;
    }
  }
  finish(region, row, column, float[1](result));
}
