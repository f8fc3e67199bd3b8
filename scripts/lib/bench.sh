# shellcheck shell=bash
# What the benchmarks on the models share. It is sourced from the project's root.
# BINARY names a binary to measure in place of a release build.

scripts/setup build models test
[[ -n ${BINARY:-} ]] || cargo build --release --locked --quiet
bench=${BINARY:-${CARGO_TARGET_DIR:-target}/release/rdma-gpu-bench}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export MODEL_NIC_DIR=$work/fabric MODEL_UVERBS_DIR=$work/uverbs
missed=0
# The model that a script's settings are for.
model=tests/lab/model-nic

# ours SETTINGS JQ-FILTER RUN-FLAGS...: one figure of a loopback's first row.
ours() {
  "$model" "$1" "$bench" loopback --format json "${@:3}" | jq -e ".results[0] | $2"
}

# perftest_client SETTINGS PERFTEST-COMMAND...: runs a server and its client, and prints what the client does.
perftest_client() {
  local port=$((20000 + RANDOM % 10000)) server
  "$model" "$1" timeout 120 "${@:2}" -F -p "$port" &>/dev/null &
  server=$!
  until [[ -n $(ss -Hltn "sport = $port") ]]; do
    kill -0 "$server"
    sleep 0.05
  done
  "$model" "$1" timeout 120 "${@:2}" -F -p "$port" 127.0.0.1 2>&1
  wait "$server"
}

# theirs SETTINGS COLUMN PERFTEST-COMMAND...: one column of the row that a perftest client prints.
theirs() {
  perftest_client "$1" "${@:3}" |
    awk -v column="$2" '$1 ~ /^[0-9]+$/ && NF >= 5 { print $column; found = 1 } END { exit !found }'
}

note() { echo "${2:?no figure for $1}" >>"$work/$1.figures"; }
most() { sort -g "$work/$1.figures" | tail -n 1; }
middle() { sort -g "$work/$1.figures" | awk '{ sorted[NR] = $1 } END { print sorted[int((NR + 1) / 2)] }'; }
least() { sort -g "$work/$1.figures" | head -n 1; }

# target WHAT AWK-EXPRESSION COMPARISON BOUND
target() {
  awk -v what="$1" "BEGIN { value = $2; met = (value $3 $4)
    printf \"%-52s %9.3f   target %2s %-5s %s\n\", what, value, \"$3\", $4, met ? \"met\" : \"MISSED\"; exit !met }" ||
    missed=1
}

finish() { exit "$missed"; }
