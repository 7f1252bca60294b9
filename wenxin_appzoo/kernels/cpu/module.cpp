// The kernels' Python module. setup.py builds it once for each instruction set, as MODULE.
// It needs none of Paddle's headers, so one build serves every version of Paddle.
#include <Python.h>

#include <tuple>
#include <type_traits>

#include "adamw.h"
#include "attention.h"
#include "block.h"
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
    KERNEL(decoder_block),
    KERNEL(encoder_block),
    KERNEL(geglu),
    KERNEL(norm_heads),
    KERNEL(norm_heads_backward),
    {},
};

// How many of the wider builds this processor can run: none, avx2, avx512, or also vnni.
int widest() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw")) return 1;
  return __builtin_cpu_supports("avx512vnni") ? 3 : 2;
#endif
  return 0;
}

}  // namespace

#define QUOTED(name) #name
#define TEXT(name) QUOTED(name)
#define JOINED(a, b) a##b
#define INITIALIZER(name) JOINED(PyInit_, name)
PyMODINIT_FUNC INITIALIZER(MODULE)() {
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, TEXT(MODULE), nullptr, -1, kernels};
  PyObject* module = PyModule_Create(&definition);
  if (module && PyModule_AddIntConstant(module, "widest", widest())) Py_CLEAR(module);
  if (module && PyModule_AddIntConstant(module, "panel_columns", kTileColumns)) Py_CLEAR(module);
  if (module && PyModule_AddIntConstant(module, "lanes", kLanes)) Py_CLEAR(module);
  return module;
}
