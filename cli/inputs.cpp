#include "runtime/inputs.h"

#include <algorithm>

#include "commands.h"
#include "formats/npy.h"
#include "runtime/devices.h"

namespace pumice::cli {
namespace {

Array read_as(const std::string& path, const std::function<Array(const Bytes&)>& read) {
  const Bytes file = read_file(path);
  try {
    return read(file);
  } catch (const Error& error) {
    fail("{}: {}", path, error.what());
  }
}

// The file for each input. Those given by name are placed first, and the rest fill the gaps.
std::vector<std::string> match_files(const std::vector<std::string>& given,
                                     const std::vector<UserInput>& inputs) {
  std::vector<std::string> described;
  for (const UserInput& input : inputs) described.push_back(describe(input));
  const std::string expected =
      fmt::format("the model takes {} input{} ({})", inputs.size(), inputs.size() == 1 ? "" : "s",
                  fmt::join(described, "; "));
  if (given.size() != inputs.size())
    fail("{}, but got {}. Give each with -i FILE", expected, given.size());

  std::vector<std::string> files(inputs.size());
  std::vector<std::string> unnamed;
  for (const std::string& text : given) {
    const size_t equals = text.find('=');
    const auto input = std::ranges::find(inputs, text.substr(0, equals), &UserInput::name);
    if (equals == std::string::npos || (input == inputs.end() && std::filesystem::exists(text))) {
      unnamed.push_back(text);
    } else if (input == inputs.end()) {
      fail("there is no input called {}: {}", text.substr(0, equals), expected);
    } else if (!std::exchange(files[input - inputs.begin()], text.substr(equals + 1)).empty()) {
      fail("the input {} is given twice", input->name);
    }
  }
  for (const std::string& path : unnamed) *std::ranges::find(files, "") = path;
  return files;
}

}  // namespace

Array read_npy_file(const std::string& path) { return read_as(path, read_npy); }

std::vector<Array> read_inputs(const Arguments& arguments, const Blueprint& blueprint) {
  const std::vector<UserInput>& inputs = blueprint.program().inputs;
  std::vector<Array> arrays;
  for (const std::string& path : match_files(arguments.inputs, inputs)) {
    arrays.push_back(read_as(path, [&](const Bytes& file) {
      if (is_image(file)) return read_image(file, inputs[arrays.size()], arguments.preprocessing);
      if (file.text().starts_with("PK"))
        fail("it is a zip archive, such as .npz or .pt. Save each input with numpy.save");
      if (!is_npy(file)) fail("it is not a .npy file, a JPEG or a PNG");
      return read_npy(file);
    }));
  }
  return arrays;
}

std::vector<Array> read_or_invent_inputs(const Arguments& arguments, const Blueprint& blueprint) {
  if (!arguments.inputs.empty() || blueprint.program().inputs.empty())
    return read_inputs(arguments, blueprint);
  note(arguments.options,
       "no inputs were given, so seeded random ones are used, at the example's sizes");
  return random_inputs(blueprint.program(), blueprint.lowered().graph);
}

}  // namespace pumice::cli
