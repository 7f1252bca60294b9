// The kernels' Python module. setup.py builds it once for each instruction set, as MODULE.
// It needs none of Paddle's headers, so one build serves every version of Paddle.
#include <Python.h>

#include <tuple>
#include <type_traits>

#include "adamw.h"
#include "attention.h"
#include "block.h"
#include "processor.h"
#include "rounding.h"

namespace {

// Reads arguments by the type of their parameter, and keeps their memory alive.
class Arguments {
 public:
  explicit Arguments(PyObject* const* next) : next_(next) {}
  ~Arguments() {
    for (PyObject* object : held_) Py_XDECREF(object);
  }

  template <class T>
  T take() {
    if (PyErr_Occurred()) return T{};
    PyObject* object = *next_++;
    if constexpr (std::is_pointer_v<T>)
      return static_cast<T>(object == Py_None ? nullptr : memory_of(object));
    else if constexpr (std::is_floating_point_v<T>)
      return PyFloat_AsDouble(object);
    else
      return PyLong_AsLongLong(object);
  }

 private:
  // Of a tensor, or an address as it is.
  void* memory_of(PyObject* tensor) {
    if (PyLong_Check(tensor)) return PyLong_AsVoidPtr(tensor);
    static PyObject* contiguous = PyUnicode_InternFromString("contiguous");
    static PyObject* data_ptr = PyUnicode_InternFromString("data_ptr");
    PyObject* address = call(call(tensor, contiguous), data_ptr);
    return address && address != Py_None ? PyLong_AsVoidPtr(address) : nullptr;
  }
  PyObject* call(PyObject* object, PyObject* method) {
    return object ? held_.emplace_back(PyObject_CallMethodObjArgs(object, method, nullptr))
                  : object;
  }

  PyObject* const* next_;
  std::vector<PyObject*> held_;
};

template <class... Parameters>
PyObject* invoke(void (*kernel)(Parameters...), PyObject* const* objects, Py_ssize_t count) {
  if (count != sizeof...(Parameters))
    return PyErr_Format(PyExc_TypeError, "This kernel takes %zu arguments.", sizeof...(Parameters));
  Arguments arguments(objects);
  std::tuple<Parameters...> values{arguments.take<Parameters>()...};  // Braces keep the order.
  if (PyErr_Occurred()) return nullptr;
  PyThreadState* interpreter = PyEval_SaveThread();
  try {
    std::apply(kernel, values);
  } catch (const std::exception& error) {  // No memory, or no further thread.
    PyEval_RestoreThread(interpreter);
    return PyErr_Format(PyExc_MemoryError, "%s", error.what());
  }
  PyEval_RestoreThread(interpreter);
  Py_RETURN_NONE;
}

template <auto kernel>
PyObject* bound(PyObject*, PyObject* const* objects, Py_ssize_t count) {
  return invoke(kernel, objects, count);
}

#define KERNEL(name) {#name, (PyCFunction)(void (*)())bound<::name>, METH_FASTCALL, nullptr}
PyMethodDef kernels[] = {
    KERNEL(set_threads),
    KERNEL(matmul),
    KERNEL(panel_matmul),
    KERNEL(widen),
    KERNEL(attend),
    KERNEL(attend_cached),
    KERNEL(norm),
    KERNEL(norm_backward),
    KERNEL(gelu),
    KERNEL(swiglu),
    KERNEL(rotate),
    KERNEL(dropout),
    KERNEL(adamw),
    KERNEL(squared_norm),
    KERNEL(score_targets),
    KERNEL(grouped_matmul),
    KERNEL(grouped_outer),
    KERNEL(coded_matmul),
    KERNEL(int8_matmul),
    KERNEL(hadamard),
    KERNEL(round_to),
    KERNEL(transpose),
    KERNEL(decoder_blocks),
    KERNEL(encoder_block),
    KERNEL(geglu),
    KERNEL(norm_heads),
    KERNEL(norm_heads_backward),
    {},
};

}  // namespace

#define QUOTED(name) #name
#define TEXT(name) QUOTED(name)
#define JOINED(a, b) a##b
#define INITIALIZER(name) JOINED(PyInit_, name)
PyMODINIT_FUNC INITIALIZER(MODULE)() {
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, TEXT(MODULE), nullptr, -1, kernels};
  PyObject* module = PyModule_Create(&definition);
  const std::pair<const char*, Index> constants[] = {{"panel_columns", kTileColumns},
                                                     {"lanes", kLanes},
                                                     {"terms_at_once", 2 * kWordsAtOnce},
                                                     {"has_bf16", kHasBf16}};
  for (auto [name, value] : constants)
    if (module && PyModule_AddIntConstant(module, name, value)) Py_CLEAR(module);
  if (module && PyModule_AddStringConstant(module, "runnable", runnable_builds())) Py_CLEAR(module);
  return module;
}
