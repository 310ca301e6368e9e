"""Several nodes, with a disk in common and without."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hf_safe_save import SafeAdapterSave, latest_checkpoint, verify
from support import oracle, ranks
from support.training import checkpoints, train

ROOT = Path(__file__).parents[2]


def job(backend, base, folder, **options):
    return oracle.observe(
        train(
            backend, base, folder, [SafeAdapterSave(timeout=60)], save_total_limit=2, save_steps=1, **options
        )
    )


@pytest.mark.parametrize("backend", ["ddp", "zero3"])
@pytest.mark.parametrize(("shared", "each_node"), [(True, True), (False, True), (False, False)])
def test_two_nodes(base, tmp_path, backend, shared, each_node):
    def on_node(**options):
        folder = tmp_path / ("node0" if shared else f"node{ranks.rank()}")
        config = {"checkpoint": {"use_node_local_storage": not shared}}
        return job(backend, base, folder, save_on_each_node=each_node, deepspeed_config=config, **options)

    live = ranks.run(2, on_node, ranks_per_node=1)[0].value
    for node in ["node0", "node1"] if each_node and not shared else ["node0"]:
        assert checkpoints(tmp_path / node) == ["checkpoint-3", "checkpoint-4"]
        assert verify(tmp_path / node).ok
        oracle.assert_holds(base, tmp_path / node / "checkpoint-4", live)
        oracle.assert_holds(base, tmp_path / node / "final_adapter", live)
    if not shared and not each_node:
        assert not list((tmp_path / "node1").rglob("adapter_model*"))
    if not shared and each_node and backend == "ddp":
        # Damage on one node makes all of them go back.
        (tmp_path / "node1/checkpoint-4/optimizer.pt").write_bytes(b"")
        first, second = ranks.run(2, lambda: on_node(resume=True), ranks_per_node=1)
        assert first.logged("on the node of rank 1") == 1
        assert torch.equal(second.value["logits"], live["logits"])


def test_two_launchers_with_separate_folders(base, tmp_path):
    port = ranks.free_port()
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}

    def launcher(node):
        where = (
            f"--nnodes 2 --node_rank {node} --nproc_per_node 1 --master_addr 127.0.0.1 --master_port {port}"
        )
        script = [__file__, str(base), str(tmp_path / f"node{node}")]
        return subprocess.Popen(
            [sys.executable, "-m", "torch.distributed.run", *where.split(), *script], env=environment
        )

    launchers = [launcher(0), launcher(1)]
    try:
        assert [process.wait(300) for process in launchers] == [0, 0]
    finally:
        for process in launchers:
            process.terminate()
    for node in (tmp_path / "node0", tmp_path / "node1"):
        assert latest_checkpoint(node) == str(node / "checkpoint-4")
        oracle.assert_holds(base, node / "checkpoint-4", torch.load(node / "observed.pt"))


if __name__ == "__main__":
    local_disks = {"checkpoint": {"use_node_local_storage": True}}
    observed = job("zero3", sys.argv[1], sys.argv[2], save_on_each_node=True, deepspeed_config=local_disks)
    torch.save(observed, Path(sys.argv[2], "observed.pt"))
    torch.distributed.barrier()
