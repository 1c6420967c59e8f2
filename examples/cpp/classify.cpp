// Draws a 1 and has the digits model read it: classify examples/digits.pt2 [DEVICE]
#include <pumice/pumice.h>

#include <algorithm>
#include <iostream>

int main(int argc, char** argv) {
  if (argc < 2) return 2;
  try {
    pumice::Options options;
    if (argc > 2) options.device = argv[2];
    pumice::Model model(argv[1], options);

    std::vector<float> image(64);
    for (int row = 0; row < 8; ++row) image[row * 8 + 3] = image[row * 8 + 4] = 1;
    const pumice::Tensor input(pumice::DType::Float32, {1, 1, 8, 8}, image.data());

    const pumice::Tensor output = model.run({input}).at(0);
    const float* scores = output.data<float>();
    const auto digit = std::max_element(scores, scores + output.size()) - scores;
    std::cout << "a " << digit << ", says " << model.device() << '\n';
  } catch (const pumice::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
