"""A real Slurm on the two test hosts, with all its files in their temporary folder."""

from contextlib import ExitStack, contextmanager

from tests.launch.cluster.hosts import ADDRESSES, require
from tests.launch.jobs import environment, run, started

_CONF = """
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MailProg=/bin/true
# As at many sites. It sets PMI variables, which make a job look like one of mpirun's.
MpiDefault=pmi2
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=5
NodeName=node[1-2] CPUs=8
PartitionName=main Nodes=ALL Default=YES
"""
_MUNGED = "munged --foreground --force --key-file {0}.key --socket {0}.sock --pid-file {0}.pid --seed-file {0}.seed"


@contextmanager
def running(hosts):
    """Yields the variables that Slurm's commands need."""
    require("slurmctld", "slurm-wlm")
    require("munged", "munge")
    folder = hosts.root / "slurm"
    folder.mkdir()
    (folder / "slurm.conf").write_text(_CONF.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # slurmd wants a version, and uses none
    variables = {"SLURM_CONF": folder / "slurm.conf"}
    with ExitStack() as daemons:

        def start(host, command):
            quiet = f"exec {command} >>{folder}/daemons.log 2>&1"
            daemons.enter_context(started(hosts.on(host, "sh", "-c", quiet), folder, environment(**variables)))

        def wait_until(condition):
            loop = f"until {condition}; do ((SECONDS < 60)) || {{ cat {folder}/daemons.log; exit 1; }}; sleep 0.1; done"
            run(hosts.on("node1", "bash", "-c", loop), **variables)

        run(["mungekey", "--create", "--keyfile", folder / "munge.key"])
        start("node1", _MUNGED.format(folder / "munge"))
        wait_until(f"test -S {folder}/munge.sock")
        start("node1", "slurmctld -D")
        wait_until("ss --listening --tcp --numeric | grep -q :6817")
        for host in ADDRESSES:
            start(host, "slurmd -D")
        wait_until("""test "$(sinfo --noheader --format '%T %D')" = 'idle 2'""")
        yield variables
