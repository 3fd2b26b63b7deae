"""How kernels are found, and what threads, forks, signals and odd machines do to them."""

import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import nbtensor as mx
from nbtensor_ops import targets

needs_prebuilt = pytest.mark.skipif(not mx.runtime.kernel_info().is_prebuilt, reason="installed without a C compiler")

PRELUDE = "import sys, numpy as np, nbtensor as mx\nfrom nbtensor import autograd, gluon, nd\n"

TRAINING = """
    mx.random.seed(0)
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Embedding(1000, 20, sparse_grad=True), gluon.nn.Dense(8, "tanh"))
    net.add(gluon.nn.Dropout(0.1), gluon.nn.Dense(3))
    linear = gluon.Parameter("linear", shape=(1000, 3), grad_stype="row_sparse")
    for part in (net, linear):
        part.initialize(mx.init.Normal(0.3))
        part.cast(DTYPE)
    trainer = gluon.Trainer([*net.collect_params().values(), linear], "adam")
    ids = nd.array(np.arange(6000).reshape(-1, 2) ** 2 % 1000, dtype="int64")
    x = nd.one_hot(ids[:, 0], 1000, dtype=DTYPE).tostype("csr")
    for step in range(3):
        net.hybridize(step > 0)
        with autograd.record():
            loss = gluon.loss.SoftmaxCrossEntropyLoss()(net(ids) + nd.dot(x, linear.data()), nd.arange(3000) % 3)
        loss.backward()
        trainer.step(3000)
    print(loss.asnumpy().tobytes().hex(), linear.data().asnumpy().tobytes().hex())
    print(*sorted({"numba", "llvmlite", "scipy"} & set(sys.modules)))
"""
HALF_PRECISION = "print(nd.ones(40, dtype='float16').exp().sum().asscalar())"


def start(script, **environment):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(process):
    try:
        output, errors = process.communicate(timeout=200)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.splitlines()


def run(script, **environment):
    return finish(start(script, **environment))


def train(dtype="float32", **environment):
    return run(TRAINING.replace("DTYPE", repr(dtype)), **environment)


@needs_prebuilt
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_training_imports_no_compiler(dtype):
    assert train(dtype)[1] == ""


@needs_prebuilt
def test_every_prebuilt_kernel_is_found_and_named_alike_under_either_launcher():
    script = """
    from nbtensor_ops.kernel import KERNELS, Variant
    variants = [Variant(kernel.function, key) for kernel in KERNELS for key in kernel.prebuilt]
    print(sorted(variant.symbol for variant in variants))
    print([variant.symbol for variant in variants if variant.prebuilt_address() is None])
    """
    symbols, missing = run(script)
    assert missing == "[]"
    assert symbols == run(script, NBTENSOR_KERNELS="portable")[0]


@needs_prebuilt
@pytest.mark.parametrize("route", ["jit", "portable"])
def test_the_jit_fallback_gives_the_same_bits(route, tmp_path):
    cache = {"NBTENSOR_CACHE_DIR": str(tmp_path)} if route == "jit" else {}
    results, imported = train(NBTENSOR_KERNELS=route, NBTENSOR_NUM_THREADS="3", **cache)
    assert results == train()[0]
    assert "llvmlite" in imported and ("numba" in imported or not cache)


@needs_prebuilt
def test_an_edited_kernel_is_compiled_afresh(tmp_path):
    copy = shutil.copytree(Path(targets.__file__).parent, tmp_path / "nbtensor_ops")
    source = copy / "formulas.py"
    source.write_text(source.read_text().replace("return x * x\n", "return x * x * x\n"))
    assert run(
        "print(nd.array([2]).square().asscalar())", PYTHONPATH=str(tmp_path), NBTENSOR_CACHE_DIR=str(tmp_path)
    ) == ["8.0"]


def test_two_processes_fill_one_cache_and_a_damaged_entry_is_replaced(tmp_path):
    processes = [start(HALF_PRECISION, NBTENSOR_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert [finish(process) for process in processes] == [["108.75"]] * 2
    assert run(HALF_PRECISION + "; print('numba' in sys.modules)", NBTENSOR_CACHE_DIR=str(tmp_path))[1] == "False"
    for entry in tmp_path.glob("*/nbt_*"):
        entry.write_bytes(entry.read_bytes()[:200])
    assert run(HALF_PRECISION, NBTENSOR_CACHE_DIR=str(tmp_path)) == ["108.75"]


@pytest.mark.parametrize("target", targets.supported()[-2:])
def test_float16_rounds_as_numpy_does_on_the_oldest_instruction_sets(target):
    script = """
    every = np.arange(2**16, dtype="u2").view("f2")
    for other in (np.ones_like(every), np.full_like(every, 1.5), np.random.default_rng(0).permutation(every)):
        product = nd.array(every, dtype="f2") * nd.array(other, dtype="f2")
        print(np.array_equal(product.asnumpy(), every * other, equal_nan=True))
    print(nd.ones(40, dtype="f2").exp().sum().asscalar())
    """
    assert run(script, NBTENSOR_MAX_TARGET=target) == ["True"] * 3 + ["108.75"]


def test_no_folder_needs_to_be_writable(tmp_path):
    (tmp_path / "file").touch()
    nowhere = str(tmp_path / "file" / "below")
    assert run(HALF_PRECISION, HOME=nowhere, XDG_CACHE_HOME=nowhere, NBTENSOR_CACHE_DIR="") == ["108.75"]


def test_the_thread_count_follows_the_environment_and_the_affinity():
    assert run("print(mx.get_num_threads())", NBTENSOR_NUM_THREADS="5") == ["5"]
    if hasattr(os, "sched_setaffinity"):
        script = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
        script += "import nbtensor; print(nbtensor.get_num_threads())"
        environment = os.environ | {"NBTENSOR_NUM_THREADS": ""}
        assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "1\n"


PRODUCT = """
    matrix = nd.ones((3000, 100)).tostype("csr")
    def is_right(k):
        return bool((nd.dot(matrix, nd.full((100, 64), k)).asnumpy() == 100 * k).all())
"""


@pytest.mark.parametrize("route", ["prebuilt", "portable"])
def test_threads_and_forks_while_another_thread_computes_and_compiles(route, tmp_path):
    script = """
    import multiprocessing
    from concurrent.futures import ThreadPoolExecutor
    def child(k):
        return is_right(k) and int(nd.ones(3, dtype="int8").square().sum()) == 3
    assert is_right(1)
    with ThreadPoolExecutor(3) as threads:
        compiling = threads.submit(lambda: nd.ones(3, dtype="int16").abs())
        computing = threads.map(is_right, range(60))
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map_async(child, [2, 3]).get(60), all(computing), compiling.result().shape)
    """
    environment = {"NBTENSOR_KERNELS": route, "NBTENSOR_NUM_THREADS": "3", "NBTENSOR_CACHE_DIR": str(tmp_path)}
    assert run(PRODUCT + script, **environment) == ["[True, True] True (3,)"]


def test_arrays_cross_to_spawned_processes():
    script = """
    import multiprocessing
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result = pool.apply(nd.square, [nd.array([[0, 3]]).tostype("csr")])
    print(result.stype, result.asnumpy().tolist())
    """
    assert run(script) == ["csr [[0.0, 9.0]]"]


@pytest.mark.parametrize("route", ["prebuilt", "portable"])
def test_interrupts_leave_the_flags_and_the_pool_usable(route):
    script = """
    import signal
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    weight = nd.ones((100, 64))
    weight.attach_grad()
    def step(attempt):
        nd.dot(matrix if attempt % 2 else nd.ones((1, 100)), weight).backward()
    assert is_right(1)
    with autograd.record():  # Python discards an interrupt that lands in a finalizer, and loading a kernel runs some
        step(0), step(1)
    for attempt in range(150):
        try:
            with autograd.record():
                signal.setitimer(signal.ITIMER_REAL, 2e-5 * (attempt + 1))
                while True:
                    step(attempt)
        except KeyboardInterrupt:
            assert not autograd.is_recording() and not autograd.is_training()
    print(is_right(2))
    """
    assert run(PRODUCT + script, NBTENSOR_KERNELS=route, NBTENSOR_NUM_THREADS="2") == ["True"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adagrad"])
def test_a_step_takes_no_memory_in_proportion_to_the_table(optimizer):
    script = f"""
    def status(field):
        return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field)) / 1024
    table = gluon.nn.Embedding(10_000_000, 8, sparse_grad=True)
    table.initialize(mx.init.Zero())
    trainer = gluon.Trainer(table.collect_params(), "{optimizer}")
    ids = nd.array([5, 9_999_999], dtype="int64")
    x = nd.sparse.csr_matrix(([1, 1], ids, [0, 1, 2]), shape=(2, 10_000_000))
    def step():
        with autograd.record():
            out = table(ids) + nd.dot(x, table.weight.data()) + table.weight.data().take(ids)
        out.backward()
        trainer.step(1)
    step()
    # Address space, unlike resident memory, also counts a buffer that is never touched.
    import resource
    resource.setrlimit(resource.RLIMIT_AS, (int((status("VmSize") + 5) * 2**20),) * 2)
    step()
    print(table.weight.grad().indices.asnumpy().tolist())
    """
    assert run(script) == ["[5, 9999999]"]


@pytest.mark.slow
def test_the_kernels_pass_with_bounds_checks_and_on_an_older_instruction_set():
    tests = Path(__file__).parent
    chosen = [tests / "ops", tests / "operators", tests / "ndarray", tests / "io"]
    # Each run compiles every kernel that it uses, so they go side by side, without the tests of mere dtype rules.
    selection = "not (float16 or test_properties or test_numbers or test_masks)"
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "-k", selection, *map(str, chosen)]

    def run_with(environment):
        environment = os.environ | environment | {"NBTENSOR_NUM_THREADS": "1"}
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    environments = [{"NUMBA_BOUNDSCHECK": "1"}, {"NBTENSOR_MAX_TARGET": targets.supported()[:2][-1]}]
    with ThreadPoolExecutor(2) as pool:
        for environment, done in zip(environments, pool.map(run_with, environments), strict=True):
            assert done.returncode == 0, f"{environment}\n{done.stdout[-3000:]}"


def test_bounds_checks_catch_a_stray_access():
    script = """
    from nbtensor_ops import cpu
    try:
        cpu.gather_rows(np.ones((2, 3), "f"), np.array([2]))
    except SystemError as error:
        print(error)
    """
    assert run(script, NUMBA_BOUNDSCHECK="1") == ["a kernel went out of bounds"]


def test_kernels_compiled_between_huge_allocations_still_load():
    script = """
        import mmap
        x, held = np.linspace(0.1, 0.9, 20), []
        for name in ("sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "expm1", "log1p"):
            result = getattr(nd, name)(nd.array(x, dtype="float64")).asnumpy()
            np.testing.assert_allclose(result, getattr(np, name)(x))
            held += [mmap.mmap(-1, size, mmap.MAP_PRIVATE, prot=0) for size in [4096] * 3000 + [3 << 30]]
    """
    finish(start(script, NBTENSOR_KERNELS="jit"))
