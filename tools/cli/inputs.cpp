#include "runtime/inputs.h"

#include <algorithm>
#include <map>

#include "base/os/paths.h"
#include "frontends/npy.h"
#include "runtime/devices.h"
#include "tools/cli/commands.h"

namespace pumice::cli {
namespace {

auto naming_file(const std::string& path, const auto& work) {
  try {
    return work();
  } catch (const Error& error) {
    fail("{}: {}", path, error.what());
  }
}

Array read_as(const std::string& path, const std::function<Array(const Bytes&)>& read) {
  const Bytes file = read_file(utf8_path(path));
  return naming_file(path, [&] { return read(file); });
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
    if (equals == std::string::npos ||
        (input == inputs.end() && std::filesystem::exists(utf8_path(text)))) {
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

// A flag that changed nothing would be taken to have worked.
void refuse_idle_flags(const Preprocessing& settings, const std::map<size_t, Picture>& pictures,
                       const std::vector<UserInput>& inputs) {
  const bool normalises = std::ranges::any_of(
      pictures, [&](const auto& entry) { return is_floating(inputs[entry.first].type.dtype); });
  for (const auto& [flag, is_given, applies] :
       {std::tuple("--resize", settings.resize > 0, !pictures.empty()),
        std::tuple("--crop", settings.crop > 0, !pictures.empty()),
        std::tuple("--mean", !settings.mean.empty(), normalises),
        std::tuple("--std", !settings.deviation.empty(), normalises)}) {
    if (!is_given || applies) continue;
    if (!pictures.empty())
      fail("{} is for a floating-point input, but this model takes its images as uint8", flag);
    fail("{} is for a JPEG or PNG image, but there is none among the inputs. Leave it out", flag);
  }
}

bool accepts(const Executable& executable, const std::vector<Array>& inputs) {
  if (executable.program->sizes_are_bounds) return false;  // Nothing says that it does.
  try {
    check_inputs(*executable.program, executable.lowered->graph, inputs);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

Array read_npy_file(const std::string& path) { return read_as(path, read_npy); }

std::vector<Array> read_inputs(const Arguments& arguments, const Executable& executable) {
  const std::vector<UserInput>& inputs = executable.program->inputs;
  const std::vector<std::string> paths = match_files(arguments.inputs, inputs);
  std::vector<Array> arrays;
  std::map<size_t, Picture> pictures;  // Their arrays have only a shape at first.
  for (size_t i = 0; i < paths.size(); ++i) {
    arrays.push_back(read_as(paths[i], [&](const Bytes& file) {
      if (is_npy(file)) return read_npy(file);
      if (file.text().starts_with("PK"))
        fail("it is a zip archive, such as .npz or .pt. Save each input with numpy.save");
      if (!is_image(file)) fail("it is not a .npy file, a JPEG or a PNG");
      const Picture& picture = pictures.emplace(i, decode_image(file)).first->second;
      return Array{inputs[i].type.dtype, own_shape(picture, inputs[i])};
    }));
  }
  refuse_idle_flags(arguments.preprocessing, pictures, inputs);

  const bool takes_own_sizes = !pictures.empty() && accepts(executable, arrays);
  for (const auto& [i, picture] : pictures) {
    const PreparedImage image = naming_file(paths[i], [&] {
      return prepare_image(picture, inputs[i], arguments.preprocessing, takes_own_sizes);
    });
    note(arguments.options, fmt::format("{}: {}", paths[i], image.description));
    arrays[i] = image.array;
  }
  return arrays;
}

std::vector<Array> read_or_invent_inputs(const Arguments& arguments, const Executable& executable) {
  if (!arguments.inputs.empty() || executable.program->inputs.empty())
    return read_inputs(arguments, executable);
  refuse_idle_flags(arguments.preprocessing, {}, {});
  note(arguments.options,
       "no inputs were given, so seeded random ones are used, at the example's sizes");
  return random_inputs(*executable.program, executable.lowered->graph);
}

}  // namespace pumice::cli
