// Stands in for libFuzzer: runs a target on noise, and on damaged copies of the files given.
#include <random>
#include <vector>

#include "base/bytes.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

int main(int argc, char** argv) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): the inputs are meant to repeat
  std::mt19937 random(0);
  for (int round = 0; round < 3000; ++round) {
    std::vector<uint8_t> input(random() % 100);
    for (uint8_t& byte : input) byte = random();
    LLVMFuzzerTestOneInput(input.data(), input.size());
  }
  for (int i = 1; i < argc; ++i) {
    const pumice::Bytes file = pumice::read_file(argv[i]);
    for (int round = 0; round < 200; ++round) {
      std::vector<uint8_t> input(file.text().begin(), file.text().end());
      input[random() % input.size()] ^= 1 << random() % 8;
      LLVMFuzzerTestOneInput(input.data(), input.size());
    }
  }
}
