#!/usr/bin/env bash
#SBATCH --job-name=disttune
#SBATCH --output=disttune-%j.log
#SBATCH --cpus-per-task=4
# Tune a script with one rank for each task of a Slurm job. The ranks meet through the SLURM_* variables, with no MPI.
set -euo pipefail

usage="usage: sbatch --nodes N --ntasks-per-node RANKS [--gpus-per-node RANKS] [--cpus-per-task CORES]
       slurm.sbatch [tune options] SCRIPT [its arguments]
Each rank compiles on its own cores (default: 4).
PYTHON names the interpreter to use (default: python)."
fail() { printf 'slurm.sbatch: %s\n%s\n' "$1" "$usage" >&2; exit 2; }

case ${1-} in -h | --help) echo "$usage"; exit ;; esac
(($#)) || fail "no script given"
[[ ${SLURM_JOB_ID-} ]] || fail "not in a Slurm job: submit it with sbatch, or run it inside salloc"
python=$(command -v "${PYTHON:-python}") || fail "can't find ${PYTHON:-python}"

# One quoted word, because srun would take a lone ':' among the arguments as the start of another step.
printf -v command '%q ' exec "$python" -m disttune.tune "$@"
# Without --mpi=none, a site's default plug-in sets PMI variables, and the job looks like one of mpirun's.
options=(--mpi=none --kill-on-bad-exit=1 --export=ALL)
# srun doesn't inherit this from the job in Slurm 22.05, and would give each rank one core.
if [[ ${SLURM_CPUS_PER_TASK-} ]]; then options+=(--cpus-per-task="$SLURM_CPUS_PER_TASK"); fi
exec srun "${options[@]}" bash -c "$command"
