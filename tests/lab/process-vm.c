// process_vm_readv and process_vm_writev over /proc/PID/mem, for the model NIC under qemu-user, which has neither.
// Each local vector must be as long as the remote one at its index.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/uio.h>
#include <unistd.h>

static ssize_t transfer(pid_t pid, const struct iovec *local, const struct iovec *remote, size_t count, bool inward) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/mem", pid);
    int memory = open(path, O_RDWR | O_CLOEXEC);
    if (memory < 0) return -1;
    ssize_t total = 0;
    for (size_t i = 0; i < count; i++) {
        ssize_t moved = (inward ? preadv : pwritev)(memory, &local[i], 1, (off_t)remote[i].iov_base);
        if (moved != (ssize_t)local[i].iov_len) {
            total = -1;
            break;
        }
        total += moved;
    }
    close(memory);
    return total;
}

ssize_t process_vm_readv(pid_t pid, const struct iovec *local, unsigned long count, const struct iovec *remote,
                         unsigned long remote_count, unsigned long flags) {
    return transfer(pid, local, remote, count, true);
}

ssize_t process_vm_writev(pid_t pid, const struct iovec *local, unsigned long count, const struct iovec *remote,
                          unsigned long remote_count, unsigned long flags) {
    return transfer(pid, local, remote, count, false);
}
