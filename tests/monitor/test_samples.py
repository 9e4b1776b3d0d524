import math
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE, Popen
from types import SimpleNamespace

import psutil
import pytest

from sdp_core.trace import schema
from sdp_profile.monitor.cgroup import Cgroup
from sdp_profile.monitor.traffic import Traffic
from sdp_profile.monitor.trainers import TrainerSampler, descendants, private_bytes
from tests.support.processes import wait_until


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def test_cgroup_v2_takes_the_tightest_ancestor(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/task\n",
        "sys/fs/cgroup/pod/task/cpu.max": "max 100000\n",
        "sys/fs/cgroup/pod/task/memory.max": "max\n",
        "sys/fs/cgroup/pod/cpu.max": "250000 100000\n",
        "sys/fs/cgroup/pod/cpu.stat": "usage_usec 3000000\nuser_usec 1\n",
        "sys/fs/cgroup/pod/memory.max": "1000\n",
        "sys/fs/cgroup/pod/memory.current": "900\n",
        "sys/fs/cgroup/pod/memory.stat": "anon 400\ninactive_file 300\nactive_file 200\n",
    }
    group = Cgroup(tree(tmp_path, files))
    assert (group.cores, group.cpu_s(), group.memory_bytes, group.memory_used_bytes()) == (2.5, 3, 1000, 400)


def test_cgroup_v1_as_a_container_sees_it(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000\n",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/cpuacct/cpuacct.usage": "2000000000\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "900\n",
        "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 300\n",
    }
    group = Cgroup(tree(tmp_path, files))
    assert (group.cores, group.cpu_s(), group.memory_bytes, group.memory_used_bytes()) == (4, 2, 1000, 600)


def test_lustre_nfs_efa_and_infiniband_counters(tmp_path):
    nfs = "device fs:/ mounted on /{} with fstype nfs4 statvers=1.1\n\tbytes:\t900 1 0 0 700 1 2 3\n"
    files = {
        "sys/kernel/debug/lustre/osc/fsx-OST0000-osc-1/stats": "read_bytes 3 samples [bytes] 1 9 12 86\n",
        "proc/self/mountstats": nfs.format("data") + nfs.format("bound"),
        "sys/class/infiniband/rdmap0/ports/1/hw_counters/rx_bytes": "100\n",
        "sys/class/infiniband/rdmap0/ports/1/hw_counters/tx_bytes": "200\n",
        "sys/class/infiniband/mlx5_0/ports/1/counters/port_rcv_data": "10\n",
        "sys/class/infiniband/mlx5_0/ports/1/counters/port_xmit_data": "20\n",
    }
    traffic = Traffic(tree(tmp_path, files))
    assert (traffic.lustre_read_bytes(), traffic.nfs_read_bytes(), traffic.rdma_bytes()) == (12, 700, (140, 280))


@pytest.mark.parametrize("folder", ["proc/fs/lustre", "sys/kernel/debug/lustre"])
def test_lustre_counts_what_came_from_its_servers_and_not_from_the_cache(tmp_path, folder):
    idle = "snapshot_time 1523008010.8 secs.nsecs\nreq_waittime 9 samples [usec] 58 2000 4100 5000000\n"
    reads = "read_bytes 2 samples [bytes] 4096 {0} {1} 77\nost_read 2 samples [usec] 300 900 1200 900000\n"
    files = {
        f"{folder}/llite/fsx-1/stats": "read_bytes 900 samples [bytes] 1024 1024 921600\n",
        f"{folder}/osc/fsx-OST0000-osc-1/stats": idle + reads.format(8192, 12288),
        f"{folder}/osc/fsx-OST0001-osc-1/stats": idle + reads.format(4096, 8192),
        f"{folder}/osc/fsx-OST0002-osc-1/stats": idle,
    }
    traffic = Traffic(tree(tmp_path, files))
    assert traffic.lustre_read_bytes() == 12288 + 8192
    (tmp_path / folder / "osc/fsx-OST0001-osc-1/stats").unlink()
    assert math.isnan(traffic.lustre_read_bytes())


def test_absent_counters_are_not_zero(tmp_path):
    traffic = Traffic(tmp_path)
    assert all(map(math.isnan, (traffic.lustre_read_bytes(), traffic.nfs_read_bytes(), *traffic.rdma_bytes())))


def test_children_of_any_thread_and_their_children_are_found():
    command = ["sh", "-c", "exec 3<&0; cat <&3 & echo $!; wait"]
    with ThreadPoolExecutor(1) as pool, pool.submit(Popen, command, stdin=PIPE, stdout=PIPE).result() as shell:
        grandchild = int(shell.stdout.readline())
        assert {shell.pid, grandchild} <= {process.pid for process in descendants(psutil.Process())}


@pytest.mark.parametrize(
    ("worker", "in_kernel"), [("dd if=/dev/zero of=/dev/null bs=1M", 1), ("sh -c 'while :; do :; done'", 0)]
)
def test_the_workers_time_in_the_kernel(worker, in_kernel):
    rows = []
    with Popen(["sh", "-c", f"{worker} & echo $!; wait"], stdout=PIPE) as trainer:
        child = psutil.Process(int(trainer.stdout.readline()))
        try:
            traced = SimpleNamespace(path=Path("trainer"), header={"process": {"pid": trainer.pid}})
            sampler = TrainerSampler(SimpleNamespace(row=lambda _, *values: rows.append(values)), lambda: [traced])
            sampler.sample()
            before_s = sum(child.cpu_times()[:2])
            wait_until(lambda: sum(child.cpu_times()[:2]) > before_s + 0.3)
            sampler.sample()
        finally:
            child.kill()
    row = {name: value for (name, _), value in zip(schema.TRAINERS.fields, rows[0], strict=True)}
    assert row["loader_kernel_cores"] / row["loader_cores"] == pytest.approx(in_kernel, abs=0.25)


def test_throttled_periods_of_the_group_with_the_quota(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod\n",
        "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
        "sys/fs/cgroup/pod/cpu.stat": "usage_usec 1\nnr_periods 40\nnr_throttled 30\nthrottled_usec 9\n",
    }
    assert Cgroup(tree(tmp_path, files)).periods() == (40, 30)


COPIES_ON_WRITE = """
import os, sys
pages = bytearray(b"x") * 40_000_000
if os.fork():
    os.wait()
else:
    print(os.getpid(), flush=True)
    input()
    pages[::4096] = bytes(len(pages[::4096]))
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.skipif(not Path("/proc/self/smaps_rollup").exists(), reason="needs Linux 4.14")
def test_pages_that_a_child_copies_are_counted_though_its_rss_stays():
    with Popen([sys.executable, "-ISc", COPIES_ON_WRITE], stdin=PIPE, stdout=PIPE, bufsize=0) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        private, resident = private_bytes(child.pid), child.memory_info().rss
        parent.stdin.write(b"\n")
        parent.stdout.readline()
        assert private_bytes(child.pid) - private == pytest.approx(40e6, rel=0.1)
        assert child.memory_info().rss - resident < 4e6
