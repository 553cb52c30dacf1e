"""Two network namespaces, joined only to each other by a virtual cable, stand for two hosts."""

import contextlib
import dataclasses
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors
import safetensors.torch

from forerec.checkpoint import load
from forerec.cli import main
from tests.ranks import product, reference
from tests.ranks.launched import SCENARIO
from tests.support.logs import read_scores, write_log

ADDRESSES = ("192.0.2.1", "192.0.2.2")  # Reserved for examples, and known only inside the namespaces.
CABLE = "cable0"


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True, timeout=30)


def unavailable(reason):
    if os.geteuid() == 0 and os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture
def hosts():
    if os.geteuid() != 0 or shutil.which("ip") is None:
        unavailable("making network namespaces needs root and iproute2's `ip`")
    names = [f"forerec-{secrets.token_hex(4)}" for _ in ADDRESSES]
    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                ip("netns", "add", name)
                cleanup.callback(ip, "netns", "delete", name)
            ip("-n", names[0], "link", "add", CABLE, "type", "veth", "peer", "name", CABLE, "netns", names[1])
        except subprocess.CalledProcessError as error:
            unavailable(f"this machine does not allow network namespaces: {error.stderr.strip()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", CABLE)
            for link in ("lo", CABLE):
                ip("-n", name, "link", "set", link, "up")
        yield names


def torchrun(hosts, *arguments):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": CABLE, "OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as cleanup:
        launchers = []
        for node, name in enumerate(hosts):
            command = [
                *("ip", "netns", "exec", name, sys.executable, "-m", "torch.distributed.run"),
                *("--nnodes=2", "--nproc-per-node=1", f"--node-rank={node}", f"--master-addr={ADDRESSES[0]}"),
                *map(str, arguments),
            ]
            launcher = cleanup.enter_context(
                subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment)
            )
            cleanup.callback(launcher.terminate)
            launchers.append(launcher)
        assert [launcher.wait(240) for launcher in launchers] == [0, 0]


def test_the_command_trains_across_two_hosts_as_in_one_process(hosts, tmp_path):
    log = write_log(tmp_path / "log.csv", 1000)
    config = tmp_path / "config.toml"
    config.write_text("train = { epochs = 1 }")
    train = ["train", str(log), "--config", str(config), "--out"]
    torchrun(hosts, "-m", "forerec", "--", *train, tmp_path / "two")
    assert main([*train, str(tmp_path / "one")]) == 0
    for run in ("one", "two"):
        assert main(["predict", str(tmp_path / run), str(log), "--out", str(tmp_path / f"{run}.csv")]) == 0
    assert read_scores(tmp_path / "two.csv") == pytest.approx(read_scores(tmp_path / "one.csv"), abs=1e-5)


def test_torchrun_trains_across_two_hosts_as_plain_pytorch_does(hosts, tmp_path):
    torchrun(hosts, "-m", "tests.ranks.launched", tmp_path)
    starts = [tmp_path / f"start-{rank}" for rank in range(2)]
    assert len({safetensors.safe_open(file, "pt").metadata()["namespace"] for file in starts}) == 2
    model, optimizers = product.build(None, dataclasses.replace(SCENARIO, meta=False))
    load(tmp_path / "end", model, optimizers)
    expected = reference.train(SCENARIO, safetensors.torch.load_file(starts[1]))
    product.assert_same_end(SCENARIO, [product.snapshot(model, optimizers)], expected)
