// The flat interface that the Python package wraps.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <thread>

#include "arrays.h"
#include "backends/cpu/blocks.h"
#include "base/bytes.h"
#include "base/os/system.h"
#include "base/progress.h"
#include "base/threads.h"
#include "files.h"
#include "frontends/program_file.h"
#include "frontends/pt2.h"
#include "ops/table.h"
#include "reports/plan.h"
#include "runtime/devices.h"
#include "runtime/option_names.h"
#include "runtime/pack.h"
#include "watching.h"

namespace nb = nanobind;

namespace pumice {
namespace {

using OptionTexts = std::map<std::string, std::vector<std::string>>;
using Clock = std::chrono::steady_clock;

/// Lets other threads run until the end of the scope, while Ctrl-C still works.
class Engine {
 public:
  /// `on_confirm` is called with the lock, at most once, where the watcher's would be.
  explicit Engine(nb::handle on_confirm = Py_None) : on_confirm_(on_confirm) {}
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

  void ask_to_confirm() {
    if (on_confirm_.is_none()) return;
    const nb::gil_scoped_acquire locked;
    std::exchange(on_confirm_, nb::handle(Py_None))();
  }

  static constexpr std::chrono::milliseconds kInterval{50};
  nb::handle on_confirm_;
  PyThreadState* thread_ = PyEval_SaveThread();
  Clock::time_point due_ = Clock::now() + kInterval;
  Watcher watcher_{{[this] { check_signals(); }, progress_line(), [this] { ask_to_confirm(); }}};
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

// Notes are collected, to become warnings once the interpreter's lock is held again.
// A plain pointer, since MinGW destroys a thread's objects after it has freed their memory.
thread_local std::vector<std::string>* notes = nullptr;

Options options_from(const OptionTexts& texts) {
  Options options;
  for (const auto& [name, values] : texts) set_option(options, name, values);
  options.on_note = [](const std::string& message) {
    if (!notes) notes = new std::vector<std::string>;
    notes->push_back(message);
  };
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
nb::object finished(const Session& session, nb::handle on_confirm, const auto& call,
                    const auto& finish) {
  nb::object result;
  Engine engine(on_confirm);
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

nb::object run(Session& session, const std::vector<HostArray>& inputs, nb::handle finish,
               nb::handle on_confirm) {
  std::vector<Array> arrays;
  for (const HostArray& input : inputs) arrays.push_back(borrow(input));
  const auto call = [&](const auto& deliver) { return session.run(arrays, {}, {}, deliver); };
  const auto hand_over = [&](const std::vector<Tensor>& outputs) {
    nb::list results;
    for (const Tensor& output : outputs) results.append(to_numpy(Array::of(output)));
    return finish(results);
  };
  return finished<std::vector<Tensor>>(session, on_confirm, call, hand_over);
}

// `targets` has nothing or, for each result, None or spare rows for it. `finish` gets None for
// those that had rows, Kept results if `keeps_results`, and otherwise NumPy arrays.
nb::object run_resident(Session& session, const nb::list& inputs, bool keeps_results,
                        const nb::list& targets, nb::handle finish, nb::handle on_confirm) {
  Borrowed borrowed;
  ResidentCall::Request request{.keeps_results = keeps_results, .are_targets_spare = true};
  for (const nb::handle input : inputs) request.inputs.push_back(borrowed.add(input));
  for (const nb::handle target : targets)
    request.targets.push_back(target.is_none() ? nullptr : nb::cast<Kept>(target).array);
  const auto call = [&](const auto& deliver) { return session.run_resident(request, deliver); };
  return finished<DeviceArrays>(session, on_confirm, call, [&](const DeviceArrays& outputs) {
    nb::list results;
    for (const auto& array : outputs) {
      if (!request.targets.empty() && request.targets[results.size()]) {
        results.append(nb::none());
      } else {
        results.append(keeps_results ? nb::cast(Kept{array})
                                     : nb::cast(to_numpy(array->outline())));
      }
    }
    return finish(results);
  });
}

// Gives `work` the arrays, while other threads run.
void with_arrays(const nb::dict& values, const auto& work) {
  Borrowed borrowed;
  const NamedArrays arrays = borrowed.add_all(values);
  const Engine unlocked;
  work(arrays);
}

// Each with the name of its dtype.
nb::dict named_states(const Session& session) {
  const NamedArrays states = [&] {
    const Engine unlocked;
    return session.named_states();
  }();
  nb::dict all;
  for (const auto& [name, array] : states)
    all[readable(name)] = nb::make_tuple(to_numpy(array), std::string(name_of(array.dtype)));
  return all;
}

// Its source, the names of its methods, its states, and the weights that were given to it.
nb::tuple save(const Session& session, bool with_states) {
  const Session::Saved saved = [&] {
    const Engine unlocked;
    return session.save(with_states);
  }();
  nb::list states;
  for (const Array& state : saved.states)
    states.append(nb::bytes(cpu::dense(state).data, state.nbytes()));
  nb::list weights;
  for (const NamedWeights& of_method : saved.weights) {
    nb::dict own;
    for (const auto& [name, weight] : of_method) own[name.c_str()] = pickled(weight.read());
    weights.append(own);
  }
  return nb::make_tuple(Source(saved.source), saved.methods, states, weights);
}

void restore(Session& session, const std::vector<nb::bytes>& saved, int format_version,
             const std::vector<std::string>& methods) {
  std::vector<std::string_view> bytes;
  for (const nb::bytes& state : saved) bytes.emplace_back(state.c_str(), state.size());
  const Engine unlocked;
  session.restore(bytes, format_version, methods);
}

// The name, operator and reason of each op that cannot run, in order.
auto unsupported_in(const SourceProgram& program) {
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
      sum += hash_combine(part, checksum_of(all.substr(part * kPart, kPart)));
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
    if (const std::unique_ptr<std::vector<std::string>> taken(std::exchange(notes, nullptr));
        taken) {
      for (const std::string& note : *taken) all.append(readable(note));
    }
    return all;
  });
  module.def("option_names", [] {
    std::vector<std::tuple<std::string, std::string>> all;
    for (const OptionName& option : option_names()) all.emplace_back(option.name, option.help);
    return all;
  });
  module.def("check_options", [](const OptionTexts& texts) { options_from(texts); });
  define_files(module);
  define_watching(module);
  module.def("was_forked", vulkan::was_forked);
  module.def("processor_name", [] { return readable(os::processor_name()); });
  module.def("checksum", checksum, Unlocked());
  module.def("has_operator", [](const std::string& target) {
    return ops::Table::instance().find(target) != nullptr;
  });
  module.def(
      "unsupported_ops",
      [](const Source& source) { return unsupported_in(read_program(source, "")); }, Unlocked());
  module.def(
      "unsupported_ops",
      [](const std::string& description, const NamedWeights& weights) {
        return unsupported_in(read_pt2_description(description, weights));
      },
      Unlocked());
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
  module.def(
      "pack",
      [](const Source& source, const OptionTexts& options, const std::filesystem::path& path,
         bool is_cached) {
        pack(source, options_from(options), path,
             is_cached ? os::Purpose::Cache : os::Purpose::UserFile);
      },
      Unlocked());
  module.def("plan_text", reports::plan_text);
  module.def("plan_html", reports::plan_page);

  nb::class_<StoredArray>(module, "Weight").def(nb::new_(&lent_weight));

  nb::class_<Kept>(module, "Kept")
      .def("rows",
           [](const Kept& self, int64_t first, int64_t count) {
             return Kept{std::make_shared<DeviceArray>(*self.array, first, count)};
           })
      .def("dtype",
           [](const Kept& self) { return std::string(name_of(self.array->outline().dtype)); })
      .def("shape", [](const Kept& self) { return self.array->outline().shape; })
      .def("download", [](const Kept& self) {
        return to_numpy([&] {
          const Engine unlocked;
          return Array::of(self.array->copy_to_host());
        }());
      });

  nb::class_<Session>(module, "Session")
      .def("__init__",
           [](Session* self, const Source& source, const OptionTexts& options,
              const nb::dict& weights) {
             with_arrays(weights, [&](const NamedArrays& arrays) {
               new (self) Session(source, options_from(options), as_weights(arrays, Holding::Copy));
             });
           })
      .def_static(
          "of_graph",
          [](const std::string& name, const std::string& description, const NamedWeights& weights,
             const OptionTexts& texts) {
            const Options options = options_from(texts);
            const vulkan::Adapter* adapter = choose_adapter(options);
            return Session(name, read_pt2_description(description, weights), options, adapter,
                           adapter ? std::optional(profile_for(*adapter, options)) : std::nullopt);
          },
          Unlocked())
      .def(
          "add_graph",
          [](const Session& self, const std::string& description, const NamedWeights& weights) {
            return self.add_method(read_pt2_description(description, weights));
          },
          Unlocked())
      .def(
          "replace_weights",
          [](Session& self, const std::vector<std::pair<StoredArray, StoredArray>>& pairs) {
            Replacements replacements;
            for (const auto& [original, next] : pairs) replacements.add(original, next);
            self.set_weights(replacements);
          },
          Unlocked())
      .def("run", run, nb::arg(), nb::arg(), nb::arg().none())
      .def("run_resident", run_resident, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none())
      .def("instance", &Session::instance, Unlocked())
      .def("method", &Session::method, Unlocked())
      .def("methods", &Session::methods)
      .def("to_device",
           [](Session& self, nb::handle value) {
             Borrowed borrowed;
             const std::shared_ptr<const DeviceArray> array = borrowed.add(value);
             const Engine unlocked;
             return Kept{self.to_device(array->on_host())};
           })
      .def("with_room",
           [](Session& self, nb::handle value, int64_t rows) {
             Borrowed borrowed;
             const std::shared_ptr<const DeviceArray> array = borrowed.add(value);
             const Engine unlocked;
             return Kept{self.with_room(*array, rows)};
           })
      .def(
          "weights", [](const Session& self) { return described(self.weights()); }, Unlocked())
      .def("set_weights",
           [](Session& self, const nb::dict& weights) {
             with_arrays(weights, [&](const NamedArrays& arrays) {
               self.set_weights(as_weights(arrays, Holding::Copy));
             });
           })
      .def("state", named_states)
      .def("set_state",
           [](Session& self, const nb::dict& state) {
             with_arrays(state, [&](const NamedArrays& arrays) { self.set_states(arrays); });
           })
      .def("save", save)
      .def("restore", restore)
      .def("is_stranded", &Session::is_stranded)
      .def("draws", [](const Session& self) { return self.executable().lowered->draws(); })
      .def("reseed", &Session::reseed, Unlocked())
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
