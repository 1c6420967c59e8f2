// The container: which entries make up a model, and where its weights lie.
#include "frontends/pt2.h"

#include <algorithm>
#include <map>

#include "base/overflow.h"
#include "frontends/archive.h"
#include "frontends/description.h"
#include "frontends/pt2_program.h"
#include "ir/limits.h"

namespace pumice {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kHowToExport =
    "Save the model with torch.export.save(torch.export.export(model.eval(), example_args), "
    "\"model.pt2\") in PyTorch 2.9 or later";

[[noreturn]] void refuse(std::string_view what) { fail("{}. {}", what, kHowToExport); }

Blob require_zip(const Blob& file) {
  const Bytes opening = file.peek(0, 16);
  const std::string_view text = opening.text();
  if (text.starts_with("PK")) return file;
  if (text.empty()) fail("the file is empty");
  if (text.starts_with("\x93NUMPY")) fail("this is a NumPy array, not a model");
  const std::string_view identifier = text.substr(std::min<size_t>(4, text.size()), 5);
  if (text.starts_with("\x1f\x8b")) fail("this is compressed with gzip. Unpack it first");
  if (text.starts_with("GGUF"))
    fail("this is a GGUF file, which has weights and no graph. Give it to python -m pumice.llm");
  if (identifier.ends_with('{')) refuse("this is a safetensors file, which has weights only");
  if (text.starts_with('<')) fail("this is a web page, not the model. Check how it was downloaded");
  if (text.starts_with('\x08')) refuse("this looks like an ONNX model");
  if (text.starts_with('\x80')) refuse("this is a Python pickle");
  refuse("this is not a .pt2 archive");
}

struct Contents {
  std::string folder;
  std::vector<std::string> models;
};

Contents list_contents(const Archive& archive) {
  constexpr std::string_view kMarker = "archive_format";
  const std::vector<std::string> names = archive.names();
  const auto has = [&](std::string_view part) {
    return std::ranges::any_of(
        names, [&](const std::string& name) { return name.find(part) != std::string::npos; });
  };
  const auto last_part = [](const std::string& name) { return name.substr(name.rfind('/') + 1); };
  const auto marker = std::ranges::find_if(
      names, [&](const std::string& name) { return last_part(name) == kMarker; });
  if (has("serialized_exported_program.json")) refuse("this was saved by PyTorch 2.7 or older");
  if (marker == names.end()) {
    if (has("constants.pkl")) refuse("this is a TorchScript file");
    if (has("data.pkl")) refuse("this is a torch.save file, such as a state dict, with no graph");
    if (has(".pt2") || has(".pte")) fail("this zip file has a model inside it. Unpack it first");
    refuse("this zip file is not a .pt2 archive");
  }

  Contents contents{marker->substr(0, marker->size() - kMarker.size())};
  for (const std::string& name : names) {
    if (name.starts_with(contents.folder + "models/") && name.ends_with(".json")) {
      const std::string file = last_part(name);
      contents.models.push_back(file.substr(0, file.rfind('.')));
    }
  }
  if (contents.models.empty()) {
    refuse(has("aotinductor") ? "this AOTInductor package holds compiled code and no graph"
                              : "this archive holds no model");
  }
  if (!has("_weights_config.json")) refuse("this was saved by PyTorch 2.8, with pickled weights");
  return contents;
}

Json read_json(const Archive& archive, const std::string& name) {
  if (archive.size_of(name) > limits::kDescriptionBytes)
    fail("{} is larger than the limit of {} MiB", name, limits::kDescriptionBytes >> 20);
  return parse_description(archive.entry(name).read().text());
}

class Payloads {
 public:
  Payloads(const Archive& archive, const std::string& folder, const std::string& model)
      : archive_(archive) {
    for (const std::string kind : {"weights", "constants"}) {
      const std::string path = fmt::format("{}data/{}/", folder, kind);
      configs_.emplace_back(
          path, read_json(archive, fmt::format("{}{}_{}_config.json", path, model, kind)));
    }
  }

  StoredArray read(const std::string& name) {
    for (const auto& [path, config] : configs_) {
      if (config.at("config").contains(name)) return read(name, path, config.at("config").at(name));
    }
    fail("the archive lacks the tensor {}", name);
  }

 private:
  StoredArray read(const std::string& name, const std::string& path, const Json& entry) {
    if (entry.at("use_pickle").get<bool>()) {
      fail(
          "{} is a tensor subclass, saved as a pickle, which is never loaded. Call "
          "run_decompositions() on the exported program before saving it",
          name);
    }
    const Json& meta = entry.at("tensor_meta");
    auto [dtype, shape, strides, stand_in] = pt2_tensor(name, meta);
    if (!dtype) fail("{} has an 8-bit float, wide unsigned or complex32 dtype", name);
    const std::string blob_name = path + entry.at("path_name").get<std::string>();
    if (!blobs_.contains(blob_name)) blobs_[blob_name] = archive_.entry(blob_name);
    const Blob& blob = blobs_[blob_name];

    if (strides.size() != shape.size()) fail("the strides of {} are damaged", name);
    const bool is_empty = element_count(shape) == 0;
    // A stride that is never taken may be anything, and would overflow later sums.
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] == 1 || is_empty) strides[axis] = row_major_strides(shape)[axis];
    }
    if (is_empty) return {*dtype, shape, strides, blob};
    if (blob.size() == 0) {
      refuse(fmt::format("{} has no data: the model was built on the meta device", name));
    }
    const int64_t offset = read_integer(meta.at("storage_offset").at("as_int"));
    // How many elements follow the furthest one, while that is not negative.
    int64_t spare =
        offset < 0 ? -1 : static_cast<int64_t>(blob.size() / size_of(*dtype)) - 1 - offset;
    for (size_t axis = 0; axis < shape.size() && spare >= 0; ++axis) {
      const std::optional<int64_t> reach = exact_product(shape[axis] - 1, strides[axis]);
      spare = reach && strides[axis] >= 0 ? spare - *reach : -1;
    }
    if (spare < 0) {
      fail("{} reaches outside its {} bytes of data", name, blob.size());
    }
    return {*dtype, shape, strides, blob.part(offset * size_of(*dtype), 0)};
  }

  const Archive& archive_;
  std::vector<std::pair<std::string, Json>> configs_;
  std::map<std::string, Blob> blobs_;  // so that tied tensors stay tied
};

}  // namespace

std::vector<std::string> pt2_model_names(const Blob& file) {
  return list_contents(Archive(require_zip(file))).models;
}

SourceProgram read_pt2(const Blob& file, const std::string& name) {
  const Archive archive(require_zip(file));
  const auto [folder, models] = list_contents(archive);
  std::string model = name.empty() && models.size() == 1 ? models[0] : name;
  for (const char* usual : {"model", "forward"}) {
    if (model.empty() && std::ranges::count(models, usual) != 0) model = usual;
  }
  if (std::ranges::count(models, model) == 0) {
    fail("the archive holds the models {}; choose one as the method", fmt::join(models, ", "));
  }
  if (archive.entry(folder + "byteorder").peek(0, 16).text() != "little")
    fail("its weights are big-endian");
  try {
    const Json document = read_json(archive, folder + "models/" + model + ".json");
    Payloads payloads(archive, folder, model);
    SourceProgram program = read_pt2_program(
        document, [&](const std::string& tensor) { return payloads.read(tensor); });
    program.name = model;
    return program;
  } catch (const Json::exception& error) {
    fail("its description of the model is damaged: {:.300}", error.what());
  }
}

SourceProgram read_pt2_description(std::string_view description,
                                   const std::map<std::string, StoredArray>& weights) try {
  const Json document = parse_description(description);
  SourceProgram program = read_pt2_program(document, [&](const auto& name) {
    if (!weights.contains(name)) fail("it was given no weight {}", name);
    return weights.at(name);
  });
  program.favours_example = document.value("favours_example", false);
  program.payload_names.clear();
  program.unused_payloads.clear();
  return program;
} catch (const Json::exception& error) {
  fail("its description of the model is damaged: {:.300}", error.what());
}

}  // namespace pumice
