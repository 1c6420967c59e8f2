// The flat interface that the Python package wraps.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <thread>

#include "backends/cpu/blocks.h"
#include "base/os/system.h"
#include "base/progress.h"
#include "base/threads.h"
#include "files.h"
#include "frontends/program_file.h"
#include "ops/table.h"
#include "reports/plan.h"
#include "runtime/option_names.h"

namespace nb = nanobind;

namespace pumice {
namespace {

using HostArray = nb::ndarray<nb::ro, nb::device::cpu>;
using OptionTexts = std::map<std::string, std::vector<std::string>>;
using Clock = std::chrono::steady_clock;

/// Lets other threads run until the end of the scope, while Ctrl-C still works.
class Engine {
 public:
  Engine() = default;
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() { take_lock(); }

  /// For the rest of the scope.
  void take_lock() {
    try {
      if (thread_) PyEval_RestoreThread(std::exchange(thread_, nullptr));
    } catch (...) {
      // At exit, Python unwinds its daemon threads from here, which would abort the process.
      for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  }

 private:
  void check_signals() {
    if (Clock::now() < due_) return;
    due_ = Clock::now() + kInterval;
    if (!os::is_main_thread()) return;  // Only the main thread handles them.
    const nb::gil_scoped_acquire locked;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }

  static constexpr std::chrono::milliseconds kInterval{50};
  PyThreadState* thread_ = PyEval_SaveThread();
  Clock::time_point due_ = Clock::now() + kInterval;
  Watcher watcher_{{[this] { check_signals(); }, progress_line()}};
};
using Unlocked = nb::call_guard<Engine>;

// A message may quote bytes of a file or of its name, which need not be UTF-8.
nb::str readable(const std::string& text) {
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

template <typename Failure>
nb::handle define_error(nb::module_& module, const char* name, const char* doc, nb::handle base) {
  PyObject* type =
      PyErr_NewExceptionWithDoc(fmt::format("pumice.{}", name).c_str(), doc, base.ptr(), nullptr);
  module.attr(name) = nb::handle(type);
  const auto translate = [](const std::exception_ptr& thrown, void* as) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Failure& error) {
      PyErr_SetObject(static_cast<PyObject*>(as), readable(error.what()).ptr());
    }
  };
  nb::register_exception_translator(translate, type);
  return type;
}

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

// Makes a call, and gives what `finish` makes of its results. If the call changes anything, all
// that can raise comes before its commit: `finish`, and the handlers of signals that have arrived.
template <typename Results>
nb::object finished(const Session& session, const auto& call, const auto& finish) {
  nb::object result;
  Engine engine;
  const auto deliver = [&](const Results& results) {
    engine.take_lock();
    result = finish(results);
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  };
  if (session.has_effects()) {
    call(deliver);
  } else {
    deliver(call(Delivery<Results>()));
  }
  return result;
}

nb::object run(Session& session, const std::vector<HostArray>& inputs, nb::handle finish) {
  std::vector<Array> arrays;
  for (const HostArray& input : inputs) arrays.push_back(borrow(input));
  const auto call = [&](const auto& deliver) { return session.run(arrays, {}, {}, deliver); };
  return finished<std::vector<Tensor>>(session, call, [&](const std::vector<Tensor>& outputs) {
    nb::list results;
    for (const Tensor& output : outputs) results.append(to_numpy(output));
    return finish(results);
  });
}

struct Kept {
  std::shared_ptr<const DeviceArray> array;
};

// `finish` gets Kept results if `keeps_results`, and otherwise NumPy arrays.
nb::object run_resident(Session& session, const nb::list& inputs, bool keeps_results,
                        nb::handle finish) {
  std::vector<HostArray> borrowed;
  DeviceArrays arrays;
  for (const nb::handle input : inputs) {
    if (nb::isinstance<Kept>(input)) {
      arrays.push_back(nb::cast<Kept>(input).array);
    } else {
      borrowed.push_back(nb::cast<HostArray>(input));
      arrays.push_back(std::make_shared<DeviceArray>(borrow(borrowed.back()), false));
    }
  }
  const auto call = [&](const auto& deliver) {
    return session.run_resident(arrays, keeps_results, deliver);
  };
  return finished<DeviceArrays>(session, call, [&](const DeviceArrays& outputs) {
    nb::list results;
    for (const auto& array : outputs) {
      const Array& own = array->outline();
      results.append(keeps_results
                         ? nb::cast(Kept{array})
                         : nb::cast(to_numpy({own.dtype, own.shape, own.data, own.owner})));
    }
    return finish(results);
  });
}

// Its source, the names of its methods and its states.
nb::tuple save(const Session& session, bool with_states) {
  const Session::Saved saved = [&] {
    const Engine unlocked;
    return session.save(with_states);
  }();
  nb::list states;
  for (const Array& state : saved.states)
    states.append(nb::bytes(cpu::dense(state).data, state.nbytes()));
  return nb::make_tuple(Source(saved.source), saved.methods, states);
}

void restore(Session& session, const std::vector<nb::bytes>& saved, int format_version) {
  std::vector<std::string_view> bytes;
  for (const nb::bytes& state : saved) bytes.emplace_back(state.c_str(), state.size());
  const Engine unlocked;
  session.restore(bytes, format_version);
}

// The name, operator and reason of each op that cannot run, in order.
auto unsupported_ops(const Source& source) {
  const SourceProgram program = read_program(source, "");
  std::vector<std::tuple<std::string, std::string, std::string>> all;
  for (const auto& [position, reason] : ops::lower(program).unsupported)
    all.emplace_back(program.ops[position].name, program.ops[position].target, reason);
  return all;
}

size_t checksum(const nb::ndarray<nb::ro, uint8_t, nb::c_contig, nb::device::cpu>& bytes) {
  constexpr int64_t kPart = 1 << 18;
  const std::string_view all(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  std::atomic<size_t> sum = 0;
  parallel_for(ceil_div(std::ssize(all), kPart), 1, [&](int64_t part, int64_t end) {
    for (; part < end; ++part)
      sum += hash_combine(part, std::hash<std::string_view>()(all.substr(part * kPart, kPart)));
  });
  return sum;
}

void define_module(nb::module_& module) {
  nb::set_leak_warnings(false);  // A daemon thread may still hold a model at exit.
  const nb::handle error =
      define_error<Error>(module, "Error", "A bad file, input or option, or an op that cannot run.",
                          PyExc_RuntimeError);
  define_error<DeviceError>(module, "DeviceError", "The device failed or is missing.", error);
  module.attr("__version__") = PUMICE_VERSION;
  module.def("take_notes", [] {
    nb::list all;
    for (const std::string& note : std::exchange(notes, {})) all.append(readable(note));
    return all;
  });
  module.def("option_names", [] {
    std::vector<std::tuple<std::string, std::string>> all;
    for (const OptionName& option : option_names()) all.emplace_back(option.name, option.help);
    return all;
  });
  module.def("check_options", [](const OptionTexts& texts) { options_from(texts); });
  define_files(module);
  module.def("was_forked", vulkan::was_forked);
  module.def("checksum", checksum, Unlocked());
  module.def("has_operator", [](const std::string& target) {
    return ops::Table::instance().find(target) != nullptr;
  });
  module.def("unsupported_ops", unsupported_ops, Unlocked());
  module.def("operators", [] {
    std::vector<std::string> targets;
    for (const auto& [target, _] : ops::Table::instance().definitions()) targets.push_back(target);
    return targets;
  });
  module.def("devices_json", [] { return devices_json(); }, Unlocked());
  module.def(
      "plan_json",
      [](const Source& source, const OptionTexts& options) {
        return reports::plan_file(source, options_from(options)).plan.json();
      },
      Unlocked());
  module.def("plan_text", reports::plan_text);
  module.def("plan_html", reports::plan_page);

  nb::class_<Kept>(module, "Kept")
      .def("shape", [](const Kept& self) { return self.array->outline().shape; })
      .def("download", [](const Kept& self) {
        return to_numpy([&] {
          const Engine unlocked;
          return self.array->copy_to_host();
        }());
      });

  nb::class_<Session>(module, "Session")
      .def("__init__",
           [](Session* self, const Source& source, const OptionTexts& options) {
             const Engine unlocked;
             new (self) Session(source, options_from(options));
           })
      .def("run", run)
      .def("run_resident", run_resident)
      .def("instance", &Session::instance, Unlocked())
      .def("method", &Session::method, Unlocked())
      .def("methods",
           [](const Session& self) { return methods_in(*self.executable().program->source); })
      .def("save", save)
      .def("restore", restore)
      .def("is_stranded", &Session::is_stranded)
      .def("reset", &Session::reset, Unlocked())
      .def(
          "plan_json", [](const Session& self) { return reports::plan_of(self).json(); },
          Unlocked())
      .def("device", [](const Session& self) { return self.executable().device_name(); })
      .def("inputs", [](const Session& self) { return described(self.executable().inputs()); })
      .def("outputs", [](const Session& self) { return described(self.executable().outputs()); })
      .def("mutated_inputs",
           [](const Session& self) { return self.executable().lowered->mutated_inputs; })
      .def("calling_convention",
           [](const Session& self) { return self.executable().program->calling_convention; });
}

}  // namespace
}  // namespace pumice

NB_MODULE(_core, module) { pumice::define_module(module); }
