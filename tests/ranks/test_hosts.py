"""Two network namespaces, joined only to each other by a virtual cable, stand for two hosts."""

import contextlib
import dataclasses
import os
import secrets
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import safetensors
import safetensors.torch

import forerec as fr
from forerec.checkpoint import load
from tests.ranks import product, reference
from tests.ranks.launched import SCENARIO
from tests.serving.support import until
from tests.support.logs import read_scores, write_log
from tests.support.store import Store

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


def torchrun(hosts, *arguments, meanwhile=None):
    """`meanwhile` gets the launchers, and may end them."""
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": CABLE,
        "UCX_NET_DEVICES": CABLE,
        "UCX_TLS": "tcp,self",
        "OMP_NUM_THREADS": "1",
    }
    with contextlib.ExitStack() as cleanup:
        launchers = []
        for node, name in enumerate(hosts):
            command = [
                *("ip", "netns", "exec", name, sys.executable, "-m", "torch.distributed.run"),
                *("--nnodes=2", "--nproc-per-node=1", f"--node-rank={node}", f"--master-addr={ADDRESSES[0]}"),
                *map(str, arguments),
            ]
            launcher = cleanup.enter_context(
                subprocess.Popen(
                    command, cwd=Path(__file__).parents[2], env=environment, start_new_session=True
                )
            )
            cleanup.callback(launcher.terminate)
            launchers.append(launcher)
        if meanwhile:
            meanwhile(launchers)
        else:
            assert [launcher.wait(240) for launcher in launchers] == [0, 0]


def python_on(host, *arguments):
    subprocess.run(["ip", "netns", "exec", host, sys.executable, *map(str, arguments)], check=True)


UPLOAD = """
import sys, pyarrow.fs as fs
client = fs.S3FileSystem(endpoint_override=sys.argv[1], region="us-east-1", allow_bucket_creation=True)
client.create_dir("logs")
fs.copy_files(sys.argv[2], "logs/log.csv", destination_filesystem=client)
"""


def test_two_hosts_train_from_a_store_to_a_store_survive_a_kill_and_equal_one_process(
    hosts, ucc, s3_server, tmp_path, monkeypatch
):
    """The ranks talk over Gloo before the kill, and over UCC after it. The run is on no shared disk."""
    store = Store(tmp_path, ("ip", "netns", "exec", hosts[0]), ADDRESSES[0])
    for name, value in store.environment.items():
        monkeypatch.setenv(name, value)
    log, config = write_log(tmp_path / "log.csv", 1000), tmp_path / "config.toml"
    config.write_text("train = { epochs = 3, batch_size = 32 }")
    url, stored = "s3://logs", tmp_path / "data/logs/run"  # Where the server keeps the run's objects.

    def kill(launchers):
        until((stored / "work/checkpoint/checkpoint.json").exists)
        for launcher in launchers:
            ranks = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
            for process in (launcher.pid, *map(int, ranks)):
                os.kill(process, signal.SIGKILL)

    store.start()
    try:
        python_on(hosts[1], "-c", UPLOAD, f"http://{store.address}", log)
        train = ["-m", "forerec", "--", "train", f"{url}/log.csv", "--config", config, "--out", f"{url}/run"]
        torchrun(hosts, *train, "--checkpoint-every=5", "--backend=gloo", meanwhile=kill)
        assert not (stored / "model").exists()
        torchrun(hosts, *train, "--resume", "--backend=forerec_ucc")
        python_on(hosts[1], "-m", "forerec", "predict", f"{url}/run", log, "--out", tmp_path / "two.csv")
    finally:
        store.kill()
    alone = fr.fit(log, config=config, progress=False).predict(pd.read_csv(log))
    assert read_scores(tmp_path / "two.csv") == pytest.approx(alone, abs=1e-4)


@pytest.mark.long
def test_torchrun_trains_across_two_hosts_as_plain_pytorch_does(hosts, tmp_path):
    torchrun(hosts, "-m", "tests.ranks.launched", tmp_path)
    starts = [tmp_path / f"start-{rank}" for rank in range(2)]
    assert len({safetensors.safe_open(file, "pt").metadata()["namespace"] for file in starts}) == 2
    model, optimizers = product.build(None, dataclasses.replace(SCENARIO, meta=False))
    load(tmp_path / "end", model, optimizers)
    expected = reference.train(SCENARIO, safetensors.torch.load_file(starts[1]))
    product.assert_same_end(SCENARIO, [product.snapshot(model, optimizers)], expected)
