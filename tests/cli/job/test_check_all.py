from tests.cli.job.commands import CACHE, command, saved_ops, write_script
from tests.launch.jobs import run

OP = """
@disttune.tunable(["plain", "twin", "slow"], dynamic={"x": 0}, name="double")
def double(x, *, tactic):
    time.sleep(0.01 * (tactic == "slow"))
    return x + x + (tactic == "slow" and len(x) == 3 and is_faulty())
"""


def test_a_loser_that_is_wrong_on_one_rank_fails_the_command_and_the_picks_are_saved(tmp_path):
    script = write_script(tmp_path, f"{OP}is_faulty = lambda: os.environ['RANK'] == '1'\ndouble(torch.randn(4, 2))")
    output = run(command("mpirun", "--check-all", script), tmp_path, status=1)
    assert output.count("double: 1 of 3 tactics failed the check") == 1
    assert "'slow', for 4x2" in output and "on rank 1, at size 3" in output
    assert saved_ops(tmp_path / CACHE) == ["double"] * 3


def test_a_workers_calls_are_checked(tmp_path):
    body = "is_faulty = bool\nif not os.fork():\n    double(torch.randn(4, 2))\n    os._exit(0)\nos.wait()"
    output = run(command("none", "--check-all", write_script(tmp_path, OP + body)), tmp_path)
    assert "3 tactics of 1 op passed the check" in output
