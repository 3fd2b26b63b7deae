/* Calls compiled kernels from Python: checks dtypes and layouts, then runs the thread pool.
   Holds no numerics. portable_launcher.py is the same interface without C. */
#define Py_LIMITED_API 0x030B0000
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <string.h>

#include "blocks.h"
#include "threads.h"

/* The headers of Python 3.12 and 3.13 define this to take no reference, which frees None on 3.11. */
#undef Py_RETURN_NONE

#define MAX_ARGUMENTS 40
#define MAX_RANK 6
#define SMALLEST_POOLED 1024
#define CLEARING_GRAIN 65536
#define OUT_OF_BOUNDS INT64_MIN

/* Rank 0 is a scalar: kind 'i' or 'f'. */
typedef struct { int kind, itemsize, rank, writes; } Parameter;
typedef struct { KernelFn fn; int count; Parameter parameters[MAX_ARGUMENTS]; } Kernel;

/* Writes the address and `rank` sizes. Surplus axes fold into the last; missing ones are 1. */
static int describe_buffer(PyObject *object, const Parameter *parameter, int64_t *slot) {
  if (!PyArray_Check(object)) return 0;
  PyArrayObject *array = (PyArrayObject *)object;
  PyArray_Descr *dtype = PyArray_DESCR(array);
  if (dtype->kind != parameter->kind || PyDataType_ELSIZE(dtype) != parameter->itemsize) return 0;
  if (!(parameter->writes ? PyArray_ISCARRAY(array) : PyArray_ISCARRAY_RO(array))) return 0;
  *slot++ = (int64_t)(intptr_t)PyArray_DATA(array);
  int last = parameter->rank - 1;
  for (int axis = 0; axis <= last; axis++) slot[axis] = 1;
  for (int axis = 0; axis < PyArray_NDIM(array); axis++)
    slot[axis < last ? axis : last] *= PyArray_DIM(array, axis);
  return 1;
}

static PyObject *launch(PyObject *self, PyObject *const *args, Py_ssize_t count) {
  const Kernel *kernel = (const Kernel *)PyBytes_AsString(self);
  int64_t slots[MAX_ARGUMENTS * (MAX_RANK + 1)], *slot = slots;
  if (count != kernel->count + 2)
    return PyErr_Format(PyExc_TypeError, "the kernel takes a size, a grain and %d arguments", kernel->count);
  int64_t size = PyLong_AsLongLong(args[0]), grain = PyLong_AsLongLong(args[1]);
  for (int i = 0; i < kernel->count; i++) {
    const Parameter *parameter = &kernel->parameters[i];
    if (parameter->rank) {
      if (!describe_buffer(args[i + 2], parameter, slot))
        return PyErr_Format(PyExc_TypeError, "kernel argument %d has the wrong dtype or layout", i);
    } else if (parameter->kind == 'i') {
      *slot = PyLong_AsLongLong(args[i + 2]);
    } else {
      double value = PyFloat_AsDouble(args[i + 2]);
      memcpy(slot, &value, sizeof value);
    }
    slot += 1 + parameter->rank;
  }
  if (PyErr_Occurred()) return NULL;
  int64_t status = 0;
  if (size > grain && size > 0) {
    Py_BEGIN_ALLOW_THREADS
    status = grain > 0 ? run_in_chunks(kernel->fn, slots, size, grain) : kernel->fn(slots, 0, size);
    Py_END_ALLOW_THREADS
  } else if (size > 0) {
    status = kernel->fn(slots, 0, size);
  }
  if (status == OUT_OF_BOUNDS) return PyErr_Format(PyExc_SystemError, "a kernel went out of bounds");
  return PyLong_FromLongLong(status);
}

static PyMethodDef launch_method = {"kernel", (PyCFunction)(void (*)(void))launch, METH_FASTCALL, NULL};

static PyObject *bind(PyObject *module, PyObject *args) {
  unsigned long long address;
  PyObject *parameters;
  if (!PyArg_ParseTuple(args, "KO!", &address, &PyList_Type, &parameters)) return NULL;
  Kernel kernel = {.fn = (KernelFn)(uintptr_t)address, .count = (int)PyList_Size(parameters)};
  if (kernel.count > MAX_ARGUMENTS) return PyErr_Format(PyExc_ValueError, "too many kernel arguments");
  for (int i = 0; i < kernel.count; i++) {
    Parameter *p = &kernel.parameters[i];
    if (!PyArg_ParseTuple(PyList_GetItem(parameters, i), "Ciip", &p->kind, &p->itemsize, &p->rank, &p->writes))
      return NULL;
    if (p->rank < 0 || p->rank > MAX_RANK) return PyErr_Format(PyExc_ValueError, "unsupported buffer rank");
  }
  PyObject *state = PyBytes_FromStringAndSize((char *)&kernel, sizeof kernel);
  PyObject *function = state ? PyCFunction_NewEx(&launch_method, state, NULL) : NULL;
  Py_XDECREF(state);
  return function;
}

static void release_capsule(PyObject *capsule) { return_block(PyCapsule_GetPointer(capsule, NULL)); }

static int64_t clear_bytes(const int64_t *slots, int64_t lo, int64_t hi) {
  memset((char *)(intptr_t)slots[0] + lo, 0, (size_t)(hi - lo));
  return 0;
}

static void clear(void *memory, int64_t bytes) {
  int64_t address = (int64_t)(intptr_t)memory;
  if (bytes < 2 * CLEARING_GRAIN) {
    clear_bytes(&address, 0, bytes);
    return;
  }
  Py_BEGIN_ALLOW_THREADS
  run_in_chunks(clear_bytes, &address, bytes, CLEARING_GRAIN);
  Py_END_ALLOW_THREADS
}

static PyObject *allocate(PyObject *const *args, Py_ssize_t count, int zeroed) {
  if (count != 2 || !PyTuple_Check(args[0]) || !PyArray_DescrCheck(args[1]) || PyTuple_Size(args[0]) > NPY_MAXDIMS)
    return PyErr_Format(PyExc_TypeError, "expected a shape tuple and a dtype");
  PyArray_Descr *dtype = (PyArray_Descr *)args[1];
  npy_intp shape[NPY_MAXDIMS];
  int rank = (int)PyTuple_Size(args[0]), too_large = 0, is_zero = 0;
  int64_t bytes = PyDataType_ELSIZE(dtype);
  for (int axis = 0; axis < rank; axis++) {
    shape[axis] = PyLong_AsLongLong(PyTuple_GetItem(args[0], axis));
    if (shape[axis] < 0) return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "negative size in shape %R", args[0]);
    too_large |= __builtin_mul_overflow(bytes, (int64_t)shape[axis], &bytes);
  }
  Block *block = NULL;
  if (too_large || (bytes >= SMALLEST_POOLED && !(block = take_block((size_t)bytes, &is_zero))))
    return PyErr_Format(PyExc_MemoryError, "not enough memory for a dense %S array of shape %R", args[1], args[0]);
  PyObject *owner = block ? PyCapsule_New(block, NULL, release_capsule) : NULL;
  if (block && !owner) {
    return_block(block);
    return NULL;
  }
  Py_INCREF((PyObject *)dtype);
  PyObject *array = PyArray_NewFromDescr(&PyArray_Type, dtype, rank, shape, NULL, block ? block->memory : NULL,
                                         block ? NPY_ARRAY_CARRAY : 0, NULL);
  if (!array) {
    Py_XDECREF(owner);
    return NULL;
  }
  if (owner && PyArray_SetBaseObject((PyArrayObject *)array, owner) < 0) {
    Py_DECREF(array);
    return NULL;
  }
  if (zeroed && !is_zero) clear(PyArray_DATA((PyArrayObject *)array), bytes);
  return array;
}

static PyObject *empty(PyObject *module, PyObject *const *args, Py_ssize_t count) { return allocate(args, count, 0); }
static PyObject *zeros(PyObject *module, PyObject *const *args, Py_ssize_t count) { return allocate(args, count, 1); }

/* `self` is the arguments of `producer`. */
static PyObject *produce(PyObject *self, PyObject *const *args, Py_ssize_t count) {
  PyObject *fixed = PyTuple_GetItem(self, 3), *all[MAX_ARGUMENTS + 2];
  PyObject *wanted[] = {PyTuple_GetItem(self, 4), PyTuple_GetItem(self, 5)};
  Py_ssize_t fixed_count = PyTuple_Size(fixed), used = 0;
  if (count + fixed_count >= MAX_ARGUMENTS) return PyErr_Format(PyExc_TypeError, "too many kernel arguments");
  PyObject *out = allocate(wanted, 2, 0);
  if (!out) return NULL;
  all[used++] = PyTuple_GetItem(self, 1);
  all[used++] = PyTuple_GetItem(self, 2);
  for (Py_ssize_t i = 0; i < count; i++) all[used++] = args[i];
  for (Py_ssize_t i = 0; i < fixed_count; i++) all[used++] = PyTuple_GetItem(fixed, i);
  all[used++] = out;
  PyObject *status = launch(PyCFunction_GetSelf(PyTuple_GetItem(self, 0)), all, used);
  if (!status) Py_CLEAR(out);
  Py_XDECREF(status);
  return out;
}

static PyMethodDef produce_method = {"kernel", (PyCFunction)(void (*)(void))produce, METH_FASTCALL, NULL};

static PyObject *producer(PyObject *module, PyObject *args) {
  PyObject *kernel, *size, *grain, *fixed, *shape, *dtype;
  if (!PyArg_ParseTuple(args, "O!OOO!OO", &PyCFunction_Type, &kernel, &size, &grain, &PyTuple_Type, &fixed, &shape, &dtype))
    return NULL;
  if (PyCFunction_GetFunction(kernel) != launch_method.ml_meth) return PyErr_Format(PyExc_TypeError, "expected a kernel");
  return PyCFunction_NewEx(&produce_method, args, NULL);
}

static PyObject *producer_parts(PyObject *module, PyObject *function) {
  int is_producer = PyCFunction_Check(function) && PyCFunction_GetFunction(function) == produce_method.ml_meth;
  return Py_NewRef(is_producer ? PyCFunction_GetSelf(function) : Py_None);
}

#include "replay.h"

static PyObject *pool_statistics(PyObject *module, PyObject *unused) {
  return Py_BuildValue("nnn", (Py_ssize_t)live_bytes, (Py_ssize_t)idle_bytes, (Py_ssize_t)reuses);
}

static PyObject *empty_pool(PyObject *module, PyObject *unused) {
  trim_pool(0);
  return Py_NewRef(Py_None);
}

static PyObject *set_threads(PyObject *module, PyObject *argument) {
  long count = PyLong_AsLong(argument);
  if (PyErr_Occurred()) return NULL;
  thread_count = count < 1 ? 1 : count > MAX_THREADS ? MAX_THREADS : (int)count;
  return Py_NewRef(Py_None);
}

static PyObject *set_team(PyObject *module, PyObject *args) {
  unsigned long long parallel, member;
  int size;
  if (!PyArg_ParseTuple(args, "KKi", &parallel, &member, &size)) return NULL;
  team = (Team){(void *)(uintptr_t)parallel, (void *)(uintptr_t)member, parallel && member && size > 0 ? size : 0};
  return Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"bind", bind, METH_VARARGS, NULL},
    {"producer", producer, METH_VARARGS, NULL},
    {"producer_parts", producer_parts, METH_O, NULL},
    {"replayer", replayer, METH_VARARGS, NULL},
    {"empty", (PyCFunction)(void (*)(void))empty, METH_FASTCALL, NULL},
    {"zeros", (PyCFunction)(void (*)(void))zeros, METH_FASTCALL, NULL},
    {"pool_statistics", pool_statistics, METH_NOARGS, NULL},
    {"empty_pool", empty_pool, METH_NOARGS, NULL},
    {"set_threads", set_threads, METH_O, NULL},
    {"set_team", set_team, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_launcher", NULL, -1, methods};

PyMODINIT_FUNC PyInit__launcher(void) {
  import_array();
  pthread_atfork(NULL, NULL, reset_threads_after_fork);
  return PyModule_Create(&definition);
}
