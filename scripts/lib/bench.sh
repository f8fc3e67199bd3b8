# shellcheck shell=bash
# What the benchmarks on the model NIC share. It is sourced from the project's root.
# BINARY names a binary to measure in place of a release build.

scripts/setup build models test
[[ -n ${BINARY:-} ]] || cargo build --release --locked --quiet
bench=${BINARY:-${CARGO_TARGET_DIR:-target}/release/rdma-gpu-bench}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export MODEL_NIC_DIR=$work/fabric
missed=0

# ours SETTINGS JQ-FILTER RUN-FLAGS...: one figure of a loopback's first row.
ours() {
  tests/lab/model-nic "$1" "$bench" loopback --format json "${@:3}" | jq -e ".results[0] | $2"
}

# theirs SETTINGS COLUMN PERFTEST-COMMAND...: one column of the row that a perftest client prints.
theirs() {
  local port=$((20000 + RANDOM % 10000)) server
  tests/lab/model-nic "$1" timeout 120 "${@:3}" -F -p "$port" &>/dev/null &
  server=$!
  until [[ -n $(ss -Hltn "sport = $port") ]]; do
    kill -0 "$server"
    sleep 0.05
  done
  tests/lab/model-nic "$1" timeout 120 "${@:3}" -F -p "$port" 127.0.0.1 2>&1 |
    awk -v column="$2" '$1 ~ /^[0-9]+$/ && NF >= 5 { print $column; found = 1 } END { exit !found }'
  wait "$server"
}

note() { echo "${2:?no figure for $1}" >>"$work/$1.figures"; }
most() { sort -g "$work/$1.figures" | tail -n 1; }
least() { sort -g "$work/$1.figures" | head -n 1; }

# target WHAT AWK-EXPRESSION COMPARISON BOUND
target() {
  awk -v what="$1" "BEGIN { value = $2; met = (value $3 $4)
    printf \"%-52s %9.3f   target %2s %-5s %s\n\", what, value, \"$3\", $4, met ? \"met\" : \"MISSED\"; exit !met }" ||
    missed=1
}

finish() { exit "$missed"; }
