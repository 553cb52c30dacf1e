"""Torchrun kills ranks that have not ended some seconds after its SIGTERM, even within a save."""

import os
import signal
import subprocess
import time

import pytest
import torch
import torch.distributed as dist

import forerec as fr


def table():
    torch.manual_seed(0)
    return fr.EmbeddingBagCollection([fr.EmbeddingBagConfig(10, 4, "t")])


def save_slowly_when_stopped():
    """What each rank runs. The last save writes its pieces, and then its disk stalls."""
    dist.init_process_group("gloo")
    model = fr.shard(model := table(), fr.plan(model, fr.Topology(2, "cpu"), {"t": fr.Constraint("row")}))
    fr.save("saved", model, extra={"step": 1})
    fr.write_rows(model, "t", range(10), torch.ones(10, 4))
    stopped = []
    signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))
    dist.barrier()
    if dist.get_rank() == 0:
        os.kill(os.getppid(), signal.SIGTERM)
    while not stopped:
        time.sleep(0.01)
    os.replace = lambda *_: time.sleep(100)
    fr.save("saved", model, extra={"step": 2})


@pytest.mark.long
def test_a_final_save_that_torchrun_cuts_short_leaves_the_last_whole_checkpoint(tmp_path, monkeypatch):
    from tests.support.torchrun import torchrun  # The ranks run this file as a program, without `tests`.

    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "2")  # An older torch waits its 30 seconds.
    with pytest.raises(subprocess.CalledProcessError):
        torchrun(__file__, cwd=tmp_path)
    assert len(list((tmp_path / "saved").glob("pieces-*"))) == 2  # So the second save had begun.
    (loaded := table()).reset_parameters()
    assert fr.load(tmp_path / "saved", loaded) == {"step": 1}
    torch.testing.assert_close(loaded.state_dict(), table().state_dict())


if __name__ == "__main__":
    save_slowly_when_stopped()
