# shellcheck shell=bash
# What every script in the guest may call. A process is slow to start there, so these start as few as they can.

# record NAME COMMAND...: keeps a command's output and exit status for the test, and logs when it ended.
record() {
  "${@:2}" >"$1.out" 2>"$1.err"
  echo $? >"$1.status"
  echo "$SECONDS s: $1"
}

# await_port PORT: waits until the last command that went to the background listens on this TCP port, or has ended.
await_port() {
  local listening
  printf -v listening ':%04X 0+:0000 0A ' "$1"
  until grep -qE "$listening" /proc/net/tcp{,6}; do
    kill -0 $! || return
    sleep 0.1
  done
}

# await_cm_port PORT: the same for a port of rdma_cm.
await_cm_port() {
  until [[ $(rdma resource show cm_id) == *LISTEN*:$1\ * ]]; do
    kill -0 $! || return
    sleep 0.1
  done
}

# serve [FLAG]...: starts a server on rxe1, which writes to server.log.
serve() {
  rdma-gpu-bench server --listen 127.0.0.1 --nic rxe1 "$@" 2>server.log &
  await_port 18520
}

# across NAME FLAG...: records a client of `serve`, from rxe0 to rxe1, whose output is JSON.
across() { record "$1" rdma-gpu-bench client --nic rxe0 --format json "${@:2}"; }
