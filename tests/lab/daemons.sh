# shellcheck shell=bash
# What `sshd` and `slurm` share: finding the daemons that `scripts/setup daemons` unpacked. It is sourced.

unpacked=${XDG_CACHE_HOME:-$HOME/.cache}/rdma-gpu-bench/daemons
((EUID == 0)) || { echo "${0##*/}: this needs root" >&2; exit 125; }
[[ -d $unpacked ]] || { echo "${0##*/}: $unpacked is missing; run scripts/setup daemons" >&2; exit 125; }

libraries=$(find "$unpacked" -name 'lib*.so*' -printf '%h\n' | sort -u | paste -sd:)
export LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
