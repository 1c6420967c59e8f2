// Continues the token ids on standard input greedily, with a file from pumice.llm.export:
//   echo 464 3139 286 4881 318 | generate gpt2.pt2 COUNT [DEVICE]
#include <pumice/pumice.h>

#include <algorithm>
#include <iostream>
#include <iterator>
#include <numeric>
#include <span>

namespace {

// Puts `tokens` in the model's cache from position `start` on, and gives the likeliest next one.
int64_t next_token(pumice::Model& model, std::vector<int64_t>& tokens, int64_t start) {
  const int64_t count = std::ssize(tokens);
  std::vector<int64_t> positions(count);
  std::iota(positions.begin(), positions.end(), start);
  const pumice::Tensor input_ids(pumice::DType::Int64, {1, count}, tokens.data());
  const pumice::Tensor cache_position(pumice::DType::Int64, {count}, positions.data());

  const pumice::Tensor logits = model.run({input_ids, cache_position}).at(0);
  if (logits.dtype() != pumice::DType::Float32) throw pumice::Error("the logits must be float32");
  const auto last = std::span(logits.data<float>(), logits.size()).last(logits.shape().back());
  return std::ranges::max_element(last) - last.begin();
}

}  // namespace

int main(int argc, char** argv) {
  std::vector<int64_t> unread;
  if (argc > 2) unread.assign(std::istream_iterator<int64_t>(std::cin), {});
  if (unread.empty() || !std::cin.eof()) {
    std::cerr << "usage: generate MODEL COUNT [DEVICE] < TOKEN_IDS\n";
    return 2;
  }
  try {
    pumice::Options options;
    if (argc > 3) options.device = argv[3];
    pumice::Model model(argv[1], options);

    // The first call reads the whole prompt, and each later one the token before it.
    int64_t position = 0;
    for (int remaining = std::stoi(argv[2]); remaining > 0; --remaining) {
      const int64_t token = next_token(model, unread, position);
      std::cout << token << ' ' << std::flush;
      position += std::ssize(unread);
      unread = {token};
    }
    std::cout << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
