#include "files.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <optional>

#include "base/cache.h"
#include "base/fail.h"
#include "base/os/output_file.h"
#include "frontends/source.h"

namespace nb = nanobind;

namespace pumice {
namespace {

using Path = std::filesystem::path;
using Contents = std::vector<std::pair<Path, nb::bytes>>;

// Bytes never change, so they are shared and not copied.
Blob borrow(const nb::bytes& bytes) {
  const auto let_go = [](PyObject* object) {
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire locked;
    Py_DECREF(object);
  };
  auto* data = const_cast<std::byte*>(static_cast<const std::byte*>(bytes.data()));
  return Blob({{data, bytes.size()}, std::shared_ptr<void>(bytes.inc_ref().ptr(), let_go)});
}

Source source_of(const Contents& contents) {
  std::vector<Source::File> files;
  for (const auto& [name, bytes] : contents) files.push_back({name, borrow(bytes)});
  return Source(std::move(files));
}

// A part at a time, so that no third copy is made.
nb::bytes copy_of(const Blob& blob) {
  constexpr uint64_t kPart = 16 << 20;
  auto copy = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, Py_ssize_t(blob.size())));
  if (!copy) throw nb::python_error();
  char* out = PyBytes_AsString(copy.ptr());
  for (uint64_t offset = 0; offset < blob.size(); offset += kPart)
    std::ranges::copy(blob.peek(offset, kPart).text(), out + offset);
  return copy;
}

Contents contents_of(const Source& source) {
  Contents contents;
  for (const auto& [path, bytes] : source.files())
    contents.emplace_back(path.filename(), copy_of(bytes));
  return contents;
}

// Python cannot say when an object is destroyed.
struct Output {
  std::optional<os::OutputFile> file;
};

}  // namespace

void define_files(nb::module_& module) {
  module.def("cache_folder", cache_folder);
  module.def("prepare_cache_folder", prepare_cache_folder);
  module.def("is_pipe_or_device", os::is_pipe_or_device);

  nb::class_<Source>(module, "Source")
      .def_static("at", [](const Path& path) { return Source(path); })
      .def_static("of", source_of)
      .def_static("open_as",
                  [](os::Descriptor::Number descriptor, const Path& name) {
                    return Source({{name, Blob(os::InputFile(descriptor, name))}});
                  })
      .def("name", [](const Source& self) { return self.model().path; })
      .def("contents", contents_of);

  nb::class_<Output>(module, "OutputFile")
      .def("__init__",
           [](Output* self, const Path& path, bool is_cached) {
             new (self) Output{std::make_optional<os::OutputFile>(
                 path, is_cached ? os::Purpose::Cache : os::Purpose::UserFile)};
           })
      .def("duplicate",
           [](const Output& self) {
             os::Descriptor copy = os::Descriptor::duplicate(self.file.value().descriptor());
             if (!copy) fail("cannot open another file: {}", os::last_error());
             return copy.release();
           })
      .def(
          "commit", [](Output& self) { self.file.value().commit(); },
          nb::call_guard<nb::gil_scoped_release>())
      .def("close", [](Output& self) { self.file.reset(); });
}

}  // namespace pumice
