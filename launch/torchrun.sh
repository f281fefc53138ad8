#!/usr/bin/env bash
# Tune a script under torchrun. With several nodes, run it on each of them.
set -euo pipefail

usage="usage: torchrun.sh [--nodes N --node-rank I --master HOST:PORT] RANKS_PER_NODE [tune options] SCRIPT [its arguments]
PYTHON names the interpreter to use (default: python)."
fail() { printf 'torchrun.sh: %s\n%s\n' "$1" "$usage" >&2; exit 2; }

nodes='' node_rank='' master=''
while (($#)); do
    case $1 in
        -h | --help) echo "$usage"; exit ;;
        --nodes) nodes=${2-} ;;
        --node-rank) node_rank=${2-} ;;
        --master) master=${2-} ;;
        *) break ;;
    esac
    [[ ${2-} ]] || fail "$1 needs a value"
    shift 2
done
[[ ${1-} =~ ^[1-9][0-9]*$ ]] || fail "RANKS_PER_NODE must be a positive integer, not '${1-}'"
options=(--nproc-per-node "$1")
shift
(($#)) || fail "no script given"

if [[ $nodes$node_rank$master ]]; then
    [[ $nodes && $node_rank && $master ]] || fail "--nodes, --node-rank and --master go together"
    [[ $nodes =~ ^[1-9][0-9]*$ ]] || fail "--nodes must be a positive integer, not '$nodes'"
    [[ $node_rank =~ ^(0|[1-9][0-9]*)$ && $node_rank -lt $nodes ]] || fail "--node-rank must be from 0 to $((nodes - 1))"
    [[ $master =~ ^.+:[0-9]+$ ]] || fail "--master must be HOST:PORT, not '$master'"
    options+=(--nnodes "$nodes" --node-rank "$node_rank" --master-addr "${master%:*}" --master-port "${master##*:}")
else
    # A free port, so that jobs can share a host, and an address that needs no name lookup.
    options+=(--nnodes 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1)
fi
python=$(command -v "${PYTHON:-python}") || fail "can't find ${PYTHON:-python}"

# One quoted word, because torchrun rejects arguments that abbreviate several of its own, and rewrites '$$'.
printf -v command '%q ' exec "$python" -m disttune.tune "$@"
exec "$python" -m torch.distributed.run "${options[@]}" --no-python bash -c "$command"
