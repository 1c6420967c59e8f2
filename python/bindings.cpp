// The flat interface that the Python package wraps.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "ops/table.h"
#include "reports/plan.h"
#include "runtime/option_names.h"

namespace nb = nanobind;

namespace pumice {
namespace {

using HostArray = nb::ndarray<nb::ro, nb::device::cpu>;
using OptionTexts = std::map<std::string, std::vector<std::string>>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

nb::dlpack::dtype dlpack_type(DType dtype) {
  using Code = nb::dlpack::dtype_code;
  Code code = is_floating(dtype) ? Code::Float : Code::Int;
  if (dtype == DType::Bool) code = Code::Bool;
  if (dtype == DType::UInt8) code = Code::UInt;
  if (dtype == DType::BFloat16) code = Code::Bfloat;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

Array borrow(const HostArray& array) {
  for (int code = 0; code <= static_cast<int>(DType::Float64); ++code) {
    if (dlpack_type(static_cast<DType>(code)) != array.dtype()) continue;
    return {static_cast<DType>(code), Extents(array.shape_ptr(), array.shape_ptr() + array.ndim()),
            Extents(array.stride_ptr(), array.stride_ptr() + array.ndim()),
            const_cast<std::byte*>(static_cast<const std::byte*>(array.data()))};
  }
  fail(
      "an input has a dtype that is not supported; accepted are bool, uint8, signed integers and "
      "floats");
}

// NumPy has no bfloat16, so those come as their bits.
nb::ndarray<nb::numpy> to_numpy(const Tensor& tensor) {
  const nb::capsule owner(new Tensor(tensor),
                          [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  const std::vector<size_t> shape(tensor.shape().begin(), tensor.shape().end());
  return {tensor.data(),
          shape.size(),
          shape.data(),
          owner,
          nullptr,
          dlpack_type(tensor.dtype() == DType::BFloat16 ? DType::Int16 : tensor.dtype())};
}

// Notes are collected, to become warnings once the interpreter's lock is held again.
thread_local std::vector<std::string> notes;

Options options_from(const OptionTexts& texts) {
  Options options;
  for (const auto& [name, values] : texts) set_option(options, name, values);
  options.on_note = [](const std::string& message) { notes.push_back(message); };
  return options;
}

auto described(const std::vector<TensorInfo>& tensors) {
  std::vector<std::tuple<std::string, std::string, std::vector<int64_t>>> all;
  for (const TensorInfo& info : tensors)
    all.emplace_back(info.name, name_of(info.dtype), info.shape);
  return all;
}

std::vector<nb::ndarray<nb::numpy>> run(Session& session, const std::vector<HostArray>& inputs) {
  std::vector<Array> arrays;
  for (const HostArray& input : inputs) arrays.push_back(borrow(input));
  std::vector<Tensor> outputs;
  {
    const nb::gil_scoped_release unlocked;
    outputs = session.run(arrays);
  }
  std::vector<nb::ndarray<nb::numpy>> results;
  for (const Tensor& output : outputs) results.push_back(to_numpy(output));
  return results;
}

void define_module(nb::module_& module) {
  const nb::exception<Error> error(module, "Error", PyExc_RuntimeError);
  const nb::exception<DeviceError> device_error(module, "DeviceError", error);
  module.attr("__version__") = PUMICE_VERSION;
  module.def("take_notes", [] { return std::exchange(notes, {}); });
  module.def("operators", [] {
    std::vector<std::string> targets;
    for (const auto& [target, _] : ops::Table::instance().definitions()) targets.push_back(target);
    return targets;
  });
  module.def("devices_json", [] { return devices_json(); }, Unlocked());
  module.def(
      "plan_json",
      [](const std::filesystem::path& path, const OptionTexts& options) {
        return plan(path, options_from(options)).json();
      },
      Unlocked());
  module.def("plan_text", [](const std::string& json, bool fallbacks, bool ops) {
    return Plan(json).text(fallbacks, ops);
  });
  module.def("plan_html", [](const std::string& json) { return Plan(json).html(); });

  nb::class_<Session>(module, "Session")
      .def("__init__",
           [](Session* self, const std::filesystem::path& path, const OptionTexts& options) {
             const nb::gil_scoped_release unlocked;
             new (self) Session(path, options_from(options));
           })
      .def("run", run)
      .def("reset", &Session::reset, Unlocked())
      .def(
          "plan_json", [](const Session& self) { return reports::plan_of(self).json(); },
          Unlocked())
      .def("device", [](const Session& self) { return self.blueprint().device_name(); })
      .def("inputs", [](const Session& self) { return described(self.blueprint().inputs()); })
      .def("outputs", [](const Session& self) { return described(self.blueprint().outputs()); })
      .def("mutated_inputs",
           [](const Session& self) { return self.blueprint().lowered().mutated_inputs; })
      .def("calling_convention",
           [](const Session& self) { return self.blueprint().program().calling_convention; });
}

}  // namespace
}  // namespace pumice

NB_MODULE(_core, module) { pumice::define_module(module); }
