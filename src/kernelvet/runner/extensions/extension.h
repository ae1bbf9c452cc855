// Stands in for torch/extension.h, with just enough of pybind11 for the module that `load_inline` writes.
// It passes tensors, numbers, vectors and tuples of them, and optional arguments. Other types do not compile.
#include <torch/csrc/python_headers.h>
#include <torch/cuda.h>
#include <torch/types.h>

namespace torch {
using NoGradGuard = at::NoGradGuard;
}

#ifndef __CUDACC__
#include <kernelvet/warnings.h>

// These are defined in libtorch_python.
namespace pybind11 {
struct handle {
  PyObject* object;
};
enum class return_value_policy : uint8_t { automatic };
namespace detail {
template <class, class = void>
struct type_caster;
template <>
struct type_caster<at::Tensor> {
  at::Tensor value;
  bool load(handle, bool);
  static handle cast(const at::Tensor&, return_value_policy, handle);
};
}  // namespace detail
}  // namespace pybind11
namespace torch {
void translate_exception_to_python(const std::exception_ptr&);
}

namespace kernelvet_binding {

template <class T, class... Among>
constexpr bool is_any = (std::is_same_v<T, Among> || ...);
template <class T>
using if_number = std::enable_if_t<is_any<T, float, double, int, long, long long, unsigned, unsigned long>, int>;

static bool take(PyObject* given, at::Tensor& value) {
  pybind11::detail::type_caster<at::Tensor> caster;
  if (!caster.load({given}, true)) return false;
  value = std::move(caster.value);
  return true;
}

static bool take(PyObject* given, bool& value) {
  PyNumberMethods* number = Py_TYPE(given)->tp_as_number;
  int truth = given == Py_None ? 0 : number && number->nb_bool ? number->nb_bool(given) : -1;
  value = truth == 1;
  return truth >= 0;
}

template <class T, if_number<T> = 0>
static bool take(PyObject* given, T& value) {
  constexpr bool real = std::is_floating_point_v<T>;
  if (!PyNumber_Check(given) || (!real && PyFloat_Check(given))) return false;
  PyObject* number = real ? PyNumber_Float(given) : PyNumber_Long(given);
  if (!number) return false;
  bool in_range = true;
  if constexpr (real) {
    value = static_cast<T>(PyFloat_AsDouble(number));
  } else if constexpr (std::is_signed_v<T>) {
    long wide = PyLong_AsLong(number);
    in_range = (value = static_cast<T>(wide)) == wide;
  } else {
    unsigned long wide = PyLong_AsUnsignedLong(number);
    in_range = (value = static_cast<T>(wide)) == wide;
  }
  Py_DECREF(number);
  return in_range && !PyErr_Occurred();
}

using Owned = std::unique_ptr<PyObject, void (*)(PyObject*)>;

template <class T>
static bool take(PyObject*, std::vector<T>&);
template <class T>
static bool take(PyObject*, std::optional<T>&);

template <class... T>
static bool take(PyObject* given, std::tuple<T...>& values) {
  Owned items(PySequence_Check(given) ? PySequence_Tuple(given) : nullptr, Py_DecRef);
  if (!items || PyTuple_Size(items.get()) != sizeof...(T)) return false;
  Py_ssize_t i = 0;
  return std::apply([&](T&... value) { return (take(PyTuple_GetItem(items.get(), i++), value) && ...); }, values);
}

template <class T>
static bool take(PyObject* given, std::vector<T>& values) {
  bool listable = PySequence_Check(given) || PyGen_Check(given) || PyAnySet_Check(given);
  for (const char* name : {"map", "zip", "dict_keys", "dict_values", "dict_items"}) {
    listable |= !strcmp(Py_TYPE(given)->tp_name, name);
  }
  if (!listable || PyUnicode_Check(given) || PyBytes_Check(given)) return false;
  Owned items(PySequence_Tuple(given), Py_DecRef);
  for (Py_ssize_t i = 0; items && i < PyTuple_Size(items.get()); ++i) {
    if (!take(PyTuple_GetItem(items.get(), i), values.emplace_back())) return false;
  }
  return bool(items);
}

template <class T>
static bool take(PyObject* given, std::optional<T>& value) {
  return given == Py_None || take(given, value.emplace());
}

static PyObject* give(const at::Tensor& value) {
  return pybind11::detail::type_caster<at::Tensor>::cast(value, {}, {}).object;
}

template <class T, std::enable_if_t<std::is_same_v<T, bool>, int> = 0>
static PyObject* give(T value) {
  return PyBool_FromLong(value);
}

template <class T, if_number<T> = 0>
static PyObject* give(T value) {
  if constexpr (std::is_floating_point_v<T>) return PyFloat_FromDouble(value);
  return std::is_signed_v<T> ? PyLong_FromLong(value) : PyLong_FromUnsignedLong(value);
}

template <class T>
static PyObject* give(const std::vector<T>& values) {
  PyObject* list = PyList_New(values.size());
  for (size_t i = 0; list && i < values.size(); ++i) {
    if (PyObject* item = give(values[i])) {
      PyList_SetItem(list, i, item);
    } else {
      Py_CLEAR(list);
    }
  }
  return list;
}

template <class... T>
static PyObject* give(const std::tuple<T...>& values) {
  static const char format[] = {'(', (sizeof(T), 'N')..., ')', '\0'};
  return std::apply([](const T&... value) { return Py_BuildValue(format, give(value)...); }, values);
}

template <class Function>
struct Bound;

template <class Result, class... Argument>
struct Bound<Result(Argument...)> {
  Result (*function)(Argument...);
  PyMethodDef method;

  template <size_t... I>
  PyObject* call(PyObject* args, PyObject* kwargs, std::index_sequence<I...>) {
    std::tuple<std::decay_t<Argument>...> values;
    if ((kwargs && PyDict_Size(kwargs)) || !take(args, values)) {
      PyErr_Clear();
      return PyErr_Format(PyExc_TypeError,
                          "%s(): incompatible function arguments. The following argument types are supported:\n"
                          "    1. those of its C++ declaration",
                          method.ml_name);
    }
    auto run = [&] {
      torch::PyWarningHandler warnings;
      try {
        return function(static_cast<Argument&&>(std::get<I>(values))...);
      } catch (...) {
        warnings.set_in_exception();
        throw;
      }
    };
    if constexpr (std::is_void_v<Result>) {
      run();
      Py_RETURN_NONE;
    } else {
      return give(run());
    }
  }

  static PyObject* enter(PyObject* capsule, PyObject* args, PyObject* kwargs) {
    try {
      auto* self = static_cast<Bound*>(PyCapsule_GetPointer(capsule, nullptr));
      return self->call(args, kwargs, std::index_sequence_for<Argument...>());
    } catch (const std::exception&) {
      torch::translate_exception_to_python(std::current_exception());
    } catch (...) {
      PyErr_SetString(PyExc_RuntimeError, "Caught an unknown exception!");
    }
    return nullptr;
  }
};

struct Module {
  PyObject* object;

  template <class Function>
  void def(const char* name, Function* function, const char* doc) {
    auto enter = reinterpret_cast<PyCFunction>(Bound<Function>::enter);
    auto* bound = new Bound<Function>{function, {name, enter, METH_VARARGS | METH_KEYWORDS, doc}};
    PyObject* capsule = PyCapsule_New(bound, nullptr, nullptr);
    if (capsule) PyModule_AddObject(object, name, PyCFunction_New(&bound->method, capsule));
  }
};

template <void (*define)(Module)>
static int execute(PyObject* module) {
  define({module});
  return PyErr_Occurred() ? -1 : 0;
}

template <void (*define)(Module)>
static PyObject* initialise(const char* name) {
  static PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(execute<define>)}, {0, nullptr}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, name, nullptr, 0, nullptr, slots};
  return PyModuleDef_Init(&definition);
}

}  // namespace kernelvet_binding

namespace torch {
template <class Function>
static Function* wrap_pybind_function(Function& function) {
  return function;
}
}  // namespace torch

#define PYBIND11_MODULE(name, module)                                                \
  static void kernelvet_define(kernelvet_binding::Module);                           \
  PyMODINIT_FUNC C10_CONCATENATE(PyInit_, name)() {                                  \
    return kernelvet_binding::initialise<kernelvet_define>(C10_STRINGIZE(name));     \
  }                                                                                  \
  static void kernelvet_define(kernelvet_binding::Module module)
#endif
