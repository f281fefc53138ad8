#!/usr/bin/env bash
# Tune a script under MPICH or Open MPI, on this host or on several.
set -euo pipefail

usage="usage: mpirun.sh [--hosts HOST,HOST,...] RANKS_PER_HOST [tune options] SCRIPT [its arguments]
PYTHON and MPIRUN name the programs to use (default: python and mpirun)."
fail() { printf 'mpirun.sh: %s\n%s\n' "$1" "$usage" >&2; exit 2; }

hosts=()
case ${1-} in
    -h | --help) echo "$usage"; exit ;;
    --hosts)
        [[ ${2-} =~ ^[^,:[:space:]]+(,[^,:[:space:]]+)*$ ]] || fail "--hosts takes host names, separated by commas"
        IFS=, read -ra hosts <<<"$2"
        shift 2 ;;
esac
[[ ${1-} =~ ^[1-9][0-9]*$ ]] || fail "RANKS_PER_HOST must be a positive integer, not '${1-}'"
per_host=$1
shift
(($#)) || fail "no script given"

# The full path, because a remote shell has no virtual environment active.
python=$(command -v "${PYTHON:-python}") || fail "can't find ${PYTHON:-python}"
mpirun=$(command -v "${MPIRUN:-mpirun}") || fail "can't find ${MPIRUN:-mpirun}"

slots=
for host in ${hosts[@]+"${hosts[@]}"}; do slots+=${slots:+,}$host:$per_host; done
options=(-n $((per_host * (${#hosts[@]} ? ${#hosts[@]} : 1))))

case $("$mpirun" --version 2>&1) in
    *"Open MPI"* | *OpenRTE*)
        # By default it refuses more ranks than cores, and pins a rank, with its threads and compilers, to one.
        options+=(--oversubscribe --bind-to none)
        if ((EUID == 0)); then options+=(--allow-run-as-root); fi
        if [[ $slots ]]; then
            options+=(--host "$slots" --map-by "ppr:$per_host:node")
            # Unlike MPICH, it sends other hosts only the variables that it is told to.
            for name in $(compgen -e); do
                case $name in
                    PATH | PYTHONPATH | LD_LIBRARY_PATH | MASTER_* | MPI4PY_* | DISTTUNE_* | TRITON_* | NCCL_* | GLOO_* | UCX_*)
                        options+=(-x "$name") ;;
                esac
            done
        fi ;;
    *HYDRA*)
        if [[ $slots ]]; then options+=(-hosts "$slots"); fi ;;
    *) fail "$mpirun is neither MPICH's nor Open MPI's" ;;
esac

# One quoted word, because mpirun would take a lone ':' among the arguments as the start of another program.
printf -v command '%q ' exec "$python" -m disttune.tune "$@"
exec "$mpirun" "${options[@]}" bash -c "$command"
