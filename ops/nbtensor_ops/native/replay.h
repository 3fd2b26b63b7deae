/* Runs a recorded sequence of kernel launches without the GIL. portable_replay.py describes the tables. */
#define ARENA_ALIGNMENT 128

typedef struct { int64_t inputs, temporaries, outputs, launches, words, patches, sizing_patches; } Counts;
typedef struct { int64_t argument, kind, itemsize, writes, size; } Input;
typedef struct { int64_t address, first_word, last_patch, may_fail; } Launch;
typedef struct { int64_t word, source, factor; } Patch;

enum { TABLES, ATTRIBUTES, OUTPUTS, ON_FAILURE };

static void apply_patches(const Patch *patch, const Patch *end, const int64_t *registers, int64_t *words) {
  for (; patch < end; patch++) {
    if (patch->source < 0) words[patch->word] = *(const int64_t *)(intptr_t)words[patch->word];
    else words[patch->word] += patch->factor * registers[patch->source];
  }
}

/* Returns the status that stopped it, else 0. */
static int64_t run_launches(const Counts *counts, const Launch *launches, const Patch *patches,
                            const int64_t *registers, int64_t *words) {
  int64_t done = counts->sizing_patches;
  for (const Launch *launch = launches; launch < launches + counts->launches; done = launch++->last_patch) {
    apply_patches(patches + done, patches + launch->last_patch, registers, words);
    KernelFn fn = (KernelFn)(intptr_t)launch->address;
    const int64_t *own = words + launch->first_word, size = own[0], grain = own[1];
    if (size <= 0) continue;
    int64_t status = grain > 0 && size > grain ? run_in_chunks(fn, own + 2, size, grain) : fn(own + 2, 0, size);
    if (status == OUT_OF_BOUNDS || (status && launch->may_fail)) return status;
  }
  return 0;
}

/* Fills two registers for each input, and `held` with a reference to it. */
static int read_inputs(const Input *inputs, PyObject *attributes, PyObject *const *args, Py_ssize_t count,
                       PyObject *held, int64_t *registers) {
  for (Py_ssize_t i = 0, total = PyTuple_Size(attributes); i < total; i++) {
    if (inputs[i].argument >= count) {
      PyErr_Format(PyExc_TypeError, "the replay needs more than %zd arguments", count);
      return 0;
    }
    PyObject *name = PyTuple_GetItem(attributes, i), *argument = args[inputs[i].argument];
    PyObject *array = name == Py_None ? Py_NewRef(argument) : PyObject_GetAttr(argument, name);
    if (!array) return 0;
    PyTuple_SetItem(held, i, array);
    Parameter wanted = {(int)inputs[i].kind, (int)inputs[i].itemsize, 1, (int)inputs[i].writes};
    if (!describe_buffer(array, &wanted, registers + 2 * i) ||
        (inputs[i].size >= 0 && inputs[i].size != registers[2 * i + 1])) {
      PyErr_Format(PyExc_TypeError, "replay argument %d has the wrong dtype, layout or size", (int)inputs[i].argument);
      return 0;
    }
  }
  return 1;
}

static int make_outputs(PyObject *wanted, PyObject *outputs, int64_t *registers) {
  for (Py_ssize_t i = 0, total = PyTuple_Size(outputs); i < total; i++) {
    PyObject *arguments[] = {PyTuple_GetItem(wanted, 2 * i), PyTuple_GetItem(wanted, 2 * i + 1)};
    PyObject *array = allocate(arguments, 2, 0);
    if (!array) return 0;
    PyTuple_SetItem(outputs, i, array);
    registers[i] = (int64_t)(intptr_t)PyArray_DATA((PyArrayObject *)array);
  }
  return 1;
}

/* One block holds all temporaries, so that each running thread has its own, and idle replays have none. */
static Block *make_arena(int64_t count, const int64_t *sizes, int64_t *registers) {
  int64_t total = 0;
  int is_zero;
  for (int64_t i = 0; i < count; i++) {
    registers[i] = total;
    total += (sizes[i] + ARENA_ALIGNMENT - 1) / ARENA_ALIGNMENT * ARENA_ALIGNMENT;
  }
  Block *arena = take_block((size_t)total + ARENA_ALIGNMENT, &is_zero);
  if (!arena) PyErr_Format(PyExc_MemoryError, "not enough memory for %lld bytes of temporaries", (long long)total);
  for (int64_t i = 0; arena && i < count; i++) registers[i] += (int64_t)(intptr_t)arena->memory;
  return arena;
}

static PyObject *call_on_failure(PyObject *self, PyObject *const *args, Py_ssize_t count) {
  PyObject *arguments = PyTuple_New(count);
  if (!arguments) return NULL;
  for (Py_ssize_t i = 0; i < count; i++) PyTuple_SetItem(arguments, i, Py_NewRef(args[i]));
  PyObject *result = PyObject_Call(PyTuple_GetItem(self, ON_FAILURE), arguments, NULL);
  Py_DECREF(arguments);
  return result;
}

static PyObject *replay(PyObject *self, PyObject *const *args, Py_ssize_t count) {
  const Counts *counts = (const Counts *)PyBytes_AsString(PyTuple_GetItem(self, TABLES));
  const Input *inputs = (const Input *)(counts + 1);
  const Launch *launches = (const Launch *)(inputs + counts->inputs);
  const Patch *patches = (const Patch *)(launches + counts->launches);
  int64_t register_count = 2 * counts->inputs + counts->temporaries + counts->outputs, status = 0;
  int64_t *registers = malloc((size_t)(register_count + counts->words + 1) * sizeof *registers);
  if (!registers) return PyErr_NoMemory();
  int64_t *temporaries = registers + 2 * counts->inputs, *words = registers + register_count;
  memcpy(words, patches + counts->patches, (size_t)counts->words * sizeof *words);
  PyObject *held = PyTuple_New(counts->inputs), *outputs = PyTuple_New(counts->outputs);
  Block *arena = NULL;
  if (held && outputs && read_inputs(inputs, PyTuple_GetItem(self, ATTRIBUTES), args, count, held, registers) &&
      make_outputs(PyTuple_GetItem(self, OUTPUTS), outputs, temporaries + counts->temporaries)) {
    apply_patches(patches, patches + counts->sizing_patches, registers, words);
    arena = make_arena(counts->temporaries, words, temporaries);
  }
  if (arena) {
    Py_BEGIN_ALLOW_THREADS
    status = run_launches(counts, launches, patches, registers, words);
    Py_END_ALLOW_THREADS
    return_block(arena);
  }
  free(registers);
  Py_XDECREF(held);
  if (arena && !status) return outputs;
  Py_XDECREF(outputs);
  if (status == OUT_OF_BOUNDS) return PyErr_Format(PyExc_SystemError, "a kernel went out of bounds");
  return arena ? call_on_failure(self, args, count) : NULL;
}

static PyMethodDef replay_method = {"kernel", (PyCFunction)(void (*)(void))replay, METH_FASTCALL, NULL};

static PyObject *replayer(PyObject *module, PyObject *args) {
  PyObject *tables, *attributes, *outputs, *on_failure, *kept;
  if (!PyArg_ParseTuple(args, "SO!O!OO", &tables, &PyTuple_Type, &attributes, &PyTuple_Type, &outputs, &on_failure, &kept))
    return NULL;
  return PyCFunction_NewEx(&replay_method, args, NULL);
}
