import re
import sys

from tests.launch.cluster.hosts import ADDRESSES
from tests.launch.cluster.reports import JOB, assert_tuned, stored
from tests.launch.jobs import run_together
from tests.launch.test_scripts import TORCHRUN

# node2's agent counts a restart, as its worker failed. node1's only follows it, and counts none.
DIES_ONCE = """
import os, pathlib, signal
import disttune

mark = pathlib.Path("started")
is_restart = mark.exists()
mark.touch()
comm = disttune.init(timeout_s=60)
counts = comm.allgather(os.environ["TORCHELASTIC_RESTART_COUNT"])
if is_restart:
    print("met again with counts", *sorted(counts))
elif comm.hosts[comm.rank] == "node2":
    os._exit(1)
else:
    signal.pause()
"""


def on_both(hosts, *arguments):
    return [
        hosts.on(host, TORCHRUN, "--nodes", 2, "--node-rank", node, "--master", "node1:29500", 1, *arguments)
        for node, host in enumerate(ADDRESSES)
    ]


def test_after_the_link_is_cut_in_a_race_all_ranks_end_and_a_rerun_keeps_the_finished_entries(hosts):
    output = run_together(on_both(hosts, "--timeout", 10, JOB, "cut"), hosts.root, status=1)
    silence = r"disttune: timed out on rank {} while tuning 'last'.* rank {}: no answer for 10 s .*unreachable"
    assert re.search(silence.format(0, 1), output), output
    # The store is on the other host, and its own deadline may pass first.
    assert re.search(silence.format(1, 0) + "|disttune: rank 1 lost .* store.* unreachable", output), output
    finished = stored(hosts)
    assert finished.keys() == {("shared", None), ("own", 0)}  # rank 1's own is in a journal on its host

    hosts.set_link("up")
    run_together(on_both(hosts, JOB), hosts.root)
    assert [report["tuned"] for report in assert_tuned(hosts, "node1", "node2")] == [["last"]] * 2
    assert all(stored(hosts)[key].tuning_id == entry.tuning_id for key, entry in finished.items())


def test_ranks_meet_again_after_a_restart_that_the_hosts_count_differently(hosts):
    hosts.write("job.py", DIES_ONCE)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d"]
    agents = [hosts.on(host, *torchrun, "--rdzv-endpoint=node1:29400", "job.py") for host in ADDRESSES]
    assert run_together(agents, hosts.root).count("met again with counts 0 1") == 2
