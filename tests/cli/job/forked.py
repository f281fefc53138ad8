"""Runs many commands for the price of one import of torch: each in a fork, with its own output."""

import importlib
import json
import os
import sys
import tempfile

from tests.launch import jobs


def run_each(folder, commands):
    """The status and the output of each pair of arguments and variables."""
    return json.loads(jobs.run([sys.executable, "-m", __name__, json.dumps(commands, default=str)], folder))


def _outcome(arguments, variables):
    with tempfile.TemporaryFile("w+") as output:
        if not (child := os.fork()):
            os.environ.update(variables)
            for stream in (1, 2):
                os.dup2(output.fileno(), stream)
            status = importlib.import_module("disttune.cli").main(arguments)
            sys.stdout.flush()
            os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        output.seek(0)
        return status, output.read()


if __name__ == "__main__":
    for name in ("cli.job.run", "cli.job.tune", "tuner"):
        importlib.import_module(f"disttune.{name}")
    print(json.dumps([_outcome(*command) for command in json.loads(sys.argv[1])]))
