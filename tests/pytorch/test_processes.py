"""The layers beside PyTorch's threads and ranks, and without PyTorch."""

import os
import subprocess
import sys
import textwrap

import pytest

import nbtensor as mx
from nbtensor_ops import launcher


def run(script):
    environment = os.environ | {"NBTENSOR_NUM_THREADS": "3", "OMP_WAIT_POLICY": "passive"}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_the_error_names_pytorch_where_that_is_missing():
    assert "needs PyTorch" in run("import sys; sys.modules['torch'] = None; import nbtensor.torch").stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not launcher.IS_NATIVE, reason="needs /proc and the C launcher")
def test_kernels_run_on_pytorchs_threads_with_the_same_result_and_on_ours_after_a_fork():
    pytest.importorskip("torch")
    done = run("""
        import os, signal, torch, nbtensor.torch

        def trained():
            bag = nbtensor.torch.EmbeddingBag.from_pretrained(torch.tensor(start), False, optimizer="sgd", mode="sum")
            bag(ids).backward(head)
            return bag.weight.detach().numpy().tobytes()

        def threads():
            return {*os.listdir("/proc/self/task")}

        torch.set_num_threads(1)
        start, ids, head = torch.randn(999, 4).numpy(), torch.randint(999, (2000, 15)), torch.randn(2000, 4)
        alone, before = trained(), threads()
        torch.set_num_threads(3)
        assert trained() == alone and len(team := threads() - before) >= 2
        torch.ones(10**6).sin()
        assert threads() - before == team, "PyTorch has started threads beside those that ran the kernels"
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(trained() != alone)
        assert os.waitpid(child, 0)[1] == 0
    """)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_training_on_several_ranks_is_refused():
    torch = pytest.importorskip("torch")
    from torch.testing._internal.distributed.fake_pg import FakeStore  # ranks without a network

    from nbtensor.torch import Embedding

    table, ids = Embedding(9, 4), torch.tensor([1])
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        with pytest.raises(mx.MXNetError, match="several ranks"):
            table(ids)
        assert torch.equal(table.requires_grad_(False)(ids), table.weight[1:2])
    finally:
        torch.distributed.destroy_process_group()
