#include "watching.h"

#include <frameobject.h>

#include <unordered_map>

namespace nb = nanobind;

namespace pumice {
namespace {

// A container is a dict, a list, a set, a class, a cell, a function (for its code and defaults), or
// a pair of a dict and some of its keys. `visit` gets null for a gap.
void visit_contents(PyObject* container, const auto& visit) {
  if (PyDict_Check(container)) {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(container, &at, &key, &value) != 0;) {
      visit(key);
      visit(value);
    }
  } else if (PyList_Check(container)) {
    for (const nb::handle item : nb::borrow<nb::list>(container)) visit(item.ptr());
  } else if (PySet_Check(container)) {
    if (PySet_GET_SIZE(container) == 0) return;
    for (const nb::handle item : nb::handle(container)) visit(item.ptr());
  } else if (PyType_Check(container)) {
    visit_contents(reinterpret_cast<PyTypeObject*>(container)->tp_dict, visit);
  } else if (PyCell_Check(container)) {
    visit(PyCell_GET(container));
  } else if (PyFunction_Check(container)) {
    visit(PyFunction_GET_CODE(container));
    visit(PyFunction_GET_DEFAULTS(container));
    if (PyObject* defaults = PyFunction_GET_KW_DEFAULTS(container)) visit_contents(defaults, visit);
  } else {
    const auto pair = nb::cast<nb::tuple>(nb::handle(container));
    for (const nb::handle key : nb::cast<nb::tuple>(pair[1]))
      visit(PyDict_GetItem(pair[0].ptr(), key.ptr()));
  }
}

// The list itself stands for gaps and for the end of each container, since none of them holds it.
void visit_all(const nb::list& containers, const auto& visit) {
  for (const nb::handle container : containers) {
    visit_contents(container.ptr(), [&](PyObject* item) { visit(item ? item : containers.ptr()); });
    visit(containers.ptr());
  }
}

nb::tuple contents_of_all(const nb::list& containers) {
  nb::list all;
  visit_all(containers, [&](PyObject* item) { all.append(nb::handle(item)); });
  return nb::tuple(all);
}

bool still_hold(const nb::list& containers, const nb::tuple& contents) {
  const auto count = static_cast<Py_ssize_t>(contents.size());
  Py_ssize_t at = 0;
  bool is_same = true;
  visit_all(containers, [&](PyObject* item) {
    is_same &= at < count && PyTuple_GET_ITEM(contents.ptr(), at) == item;
    ++at;
  });
  return is_same && at == count;
}

struct CallWatcher {
  nb::object on_call;
  std::unordered_map<PyObject*, nb::object> settled;  // code, which keeps its address while held
};

int on_event(PyObject* capsule, PyFrameObject* frame, int event, PyObject*) try {
  if (event != PyTrace_CALL) return 0;
  auto& watcher = *static_cast<CallWatcher*>(PyCapsule_GetPointer(capsule, nullptr));
  const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  if (watcher.settled.contains(code.ptr())) return 0;
  if (nb::cast<bool>(watcher.on_call(nb::handle(reinterpret_cast<PyObject*>(frame)))))
    watcher.settled.emplace(code.ptr(), code);
  return 0;
} catch (nb::python_error& error) {
  error.restore();
  return -1;
}

// As `sys.setprofile` does, but `on_call` hears of a function only until it has returned true.
void watch_calls(const nb::object& on_call) {
  const auto destroy = [](void* watcher) noexcept { delete static_cast<CallWatcher*>(watcher); };
  PyEval_SetProfile(on_event, nb::capsule(new CallWatcher{on_call}, destroy).ptr());
}

}  // namespace

void define_watching(nb::module_& module) {
  module.def("contents_of", contents_of_all);
  module.def("still_hold", still_hold);
  module.def("watch_calls", watch_calls);
}

}  // namespace pumice
