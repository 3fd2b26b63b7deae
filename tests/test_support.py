import logging
import pickle
import re
import types

import pytest

import nbtensor as mx


def test_the_data_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("MXNET_HOME", raising=False)
    assert mx.base.data_dir() == str(tmp_path / ".mxnet")
    mx.util.setenv("MXNET_HOME", "elsewhere")
    assert (mx.base.data_dir(), mx.base.data_dir_default()) == ("elsewhere", str(tmp_path / ".mxnet"))
    mx.util.setenv("MXNET_HOME", None)
    assert mx.util.getenv("MXNET_HOME") is None
    for _ in range(2):
        mx.util.makedirs("~/a/b")
    assert (tmp_path / "a/b").is_dir()


def test_errors_for_what_only_dense_arrays_do():
    error = pickle.loads(pickle.dumps(mx.base.NotImplementedForSymbol(abs, "||", 1)))
    assert isinstance(error, mx.error.MXNetError) and re.match(r"abs\(int\).*\|\|.*Symbol", str(error))
    assert "sparse" in str(mx.base.NotSupportedForSparseNDArray(abs, None))
    assert mx.base.py_str("é".encode()) == mx.base.py_str("é") == "é"


@pytest.mark.parametrize("switch", ["set_np", "set_np_shape", "np_shape", "np_array", "use_np", "use_np_array"])
def test_numpy_semantics_stay_off(switch):
    with pytest.raises(mx.MXNetError, match=r"mxnet\.np"):
        getattr(mx.util, switch)(True)
    with mx.util.np_shape(False):
        assert not (mx.util.set_np_shape(False) or mx.is_np_array() or mx.is_np_shape())


def test_gpu_memory(monkeypatch):
    with pytest.raises(mx.MXNetError, match="cannot use gpu"):
        mx.util.get_gpu_memory(mx.util.get_gpu_count())
    library = types.SimpleNamespace(
        cuda=types.SimpleNamespace(runtime=types.SimpleNamespace(memGetInfo=lambda: (1, 2)))
    )
    devices = {mx.gpu(3): types.SimpleNamespace(library=library, run=lambda function: function())}
    monkeypatch.setattr(mx.context, "device_of", devices.get)
    assert mx.context.gpu_memory_info(3) == (1, 2)


@pytest.mark.parametrize(("target", "enabled"), [("x86-64-v3", 3), ("x86-64-v2", 2), ("x86-64", 1), ("generic", 0)])
def test_features_follow_the_kernels_in_use(monkeypatch, target, enabled):
    monkeypatch.setattr("platform.machine", lambda: "aarch64" if target == "generic" else "x86_64")
    monkeypatch.setattr(mx.runtime, "kernel_info", lambda: mx.runtime.KernelInfo(target, True, True))
    features = mx.runtime.Features()
    assert [*map(features.is_enabled, ("cpu_sse2", "CPU_SSE4_2", "CPU_AVX2"))] == [at < enabled for at in range(3)]
    assert features["CUDA"].enabled == (mx.num_gpus() > 0) and "✖ MKLDNN" in repr(features)
    with pytest.raises(RuntimeError, match="unknown feature"):
        features.is_enabled("teleport")


def test_a_logger_gets_one_handler(tmp_path, capsys):
    mx.log.get_logger("support").info("unseen")
    mx.log.get_logger("support", level=mx.log.INFO)
    mx.log.get_logger("support").info("once")
    assert re.fullmatch(r"I\d{4} [\d:]+ \d+ .*test_support.py:.*\] once\n", capsys.readouterr().err)
    (tmp_path / "log").write_text("old\n")
    logger = mx.log.get_logger("support", tmp_path / "log")
    logger.info("new")
    logger.handlers.pop().close()
    assert (tmp_path / "log").read_text() == "old\nnew\n" and not logger.handlers
    before = logging.root.level, [*logging.root.handlers]
    assert mx.log.get_logger() is logging.root and (logging.root.level, logging.root.handlers) == before
