// A mock of libnccl, librccl or libcncl, by -DNCCL, -DRCCL or -DCNCL. Its ranks are processes, which move and reduce their
// data through shared memory on a thread. A call that breaks a rule of the real library aborts the process.
// NCCL takes its memory and its streams from model-cuda. The other two have their runtime's entry points built in.
#define PREFIX "MODEL_CCL_"
#include "model-device.h"
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>

#ifdef CNCL
#define API(name) cncl##name
enum { FLOAT = 0x12, INTERNAL = 0x01, USAGE = 0x07, REMOTE = 0x16, ID_BYTES = 136 };
#else
#define API(name) nccl##name
enum { FLOAT = 7, INTERNAL = 3, USAGE = 5, REMOTE = 6, ID_BYTES = 128 };
#endif
#define RULE(holds, what) ((holds) ? (void)0 : (fprintf(stderr, "model-ccl: %s\n", what), abort()))
#define TEXT(name, fallback) (getenv(name) ?: (fallback))

enum { MAX_RANKS = 64, MAX_CALLS = 1 << 14, MAX_NICS = 32, EDGE = 32 };
static const uint64_t STAGE_BYTES = 1ull << 34;
enum kind { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, BROADCAST };
typedef struct { char bytes[ID_BYTES]; } unique_id;
struct call { enum kind kind; size_t count; float *send, *receive; int root; double queued; _Atomic int *pending; };

// What the ranks of a communicator share. Each rank's stage follows it.
struct shared {
    _Atomic unsigned arrived, generation;
    struct { _Atomic int pid; int card; char host[256]; double gbps, local_gbps; } ranks[MAX_RANKS];
    // Of this call and the next, so that a rank that is ahead overwrites nothing.
    struct { enum kind kind; size_t count; bool is_new; } calls[2][MAX_RANKS];
};

struct comm {
    struct shared *shared;
    int rank, ranks, card, nics;
    char nic_names[MAX_NICS][32];
    double bus_gbps;
    bool has_connected, has_other_hosts;
    struct call calls[MAX_CALLS];
    _Atomic unsigned queued, done;
    _Atomic int error, is_leaving;
    pthread_t thread;
};

// The runtime.
#ifdef NCCL
static void *view(uint64_t address, uint64_t n) { return ((void *(*)(uint64_t, uint64_t))dlsym(RTLD_DEFAULT, "model_own_view"))(address, n); }
static _Atomic int *pending_of(void *stream) { return ((_Atomic int *(*)(void *))dlsym(RTLD_DEFAULT, "model_stream_pending"))(stream); }
static struct context *selected(void) {
    struct context *context = NULL;
    ((int (*)(struct context **))dlsym(RTLD_DEFAULT, "cuCtxGetCurrent"))(&context);
    return context;
}
#else
static void *view(uint64_t address, uint64_t n) { return own_view(address, n); }
static _Atomic int *pending_of(void *stream) { return stream; }
static struct context *selected(void) { return current; }
static int select_card(int card) { return cards = MAX_CARDS, current = &contexts[card], current->card = card, 0; }
static int new_stream(void **stream) { return RULE(current, "a stream without a device"), *stream = calloc(1, sizeof(int)), 0; }
static int device_malloc(uint64_t *address, size_t n) { return RULE(current, "memory without a device"), allocate(address, n) ? 0 : 2; }
static int copy(uint64_t to, uint64_t from, size_t n, bool is_in, bool is_out) {
    return is_in ? !move(own_view(to, n), (void *)from, n) : !is_out || !move((void *)to, own_view(from, n), n);
}
#endif
#ifdef RCCL
// HIP numbers the GPUs of kfd-model backwards, so that a rank which goes by HSA's index takes another.
int hipDeviceGetByPCIBusId(int *device, const char *address) { return *device = 7 - atoi(address), 0; }
int hipSetDevice(int device) { return select_card(7 - device); }
int hipMalloc(uint64_t *address, size_t n) { return device_malloc(address, n); }
int hipFree(uint64_t address) { return !release(address); }
int hipMemcpy(uint64_t to, uint64_t from, size_t n, int way) { return copy(to, from, n, way == 1, way == 2); }
int hipStreamCreateWithFlags(void **stream, unsigned flags) { return new_stream(stream); }
int hipStreamQuery(_Atomic int *pending) { return *pending ? 600 : 0; }
#endif
#ifdef CNCL
int cnrtSetDevice(int device) { return select_card(device); }
int cnrtMalloc(uint64_t *address, size_t n) { return device_malloc(address, n); }
int cnrtFree(uint64_t address) { return !release(address); }
int cnrtMemcpy(uint64_t to, uint64_t from, size_t n, int way) { return copy(to, from, n, way == 0, way == 2); }
int cnrtQueueCreate(void **queue) { return new_stream(queue); }
int cnrtQueueSync(_Atomic int *pending) { while (*pending) usleep(20); return 0; }
#endif

static double now(void) {
    struct timespec time;
    return clock_gettime(CLOCK_MONOTONIC, &time), time.tv_sec + time.tv_nsec / 1e9;
}
static void wait_for_a_change(_Atomic unsigned *word, unsigned value) {
    syscall(SYS_futex, word, FUTEX_WAIT, value, &(struct timespec){.tv_nsec = 20000000}, NULL, 0);
}
static void change(_Atomic unsigned *word) { ++*word; syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0); }

// False once this rank is leaving, or another has ended.
static bool barrier(struct comm *c) {
    unsigned generation = c->shared->generation;
    if (++c->shared->arrived == (unsigned)c->ranks) {
        c->shared->arrived = 0;
        return change(&c->shared->generation), true;
    }
    while (wait_for_a_change(&c->shared->generation, generation), c->shared->generation == generation) {
        for (int rank = 0; rank < c->ranks; rank++)
            if (c->shared->ranks[rank].pid && kill(c->shared->ranks[rank].pid, 0) && errno == ESRCH) c->error = REMOTE;
        if (c->error || c->is_leaving) return c->shared->generation != generation;
    }
    return true;
}

// Call 0 is start-up.
static bool has_fault(struct comm *c, const char *fault, unsigned call) {
    return !strcmp(TEXT(PREFIX "FAULT", ""), fault) && c->card == SETTING("FAULT_GPU", 0) && call >= SETTING("FAULT_AT", 0);
}
static int meet_faults(struct comm *c, unsigned call) {
    if (has_fault(c, "die", call)) raise(SIGKILL);
    if (has_fault(c, "freeze", call)) raise(SIGSTOP);
    while (has_fault(c, "hang", call)) pause();
    return has_fault(c, "error", call) ? INTERNAL : 0;
}

static size_t sent(struct comm *c, struct call *call) { return call->count * (call->kind == REDUCE_SCATTER || call->kind == ALL_TO_ALL ? c->ranks : 1); }
static size_t received(struct comm *c, struct call *call) { return call->count * (call->kind == ALL_GATHER || call->kind == ALL_TO_ALL ? c->ranks : 1); }
static float *stage(struct comm *c, int rank) { return (float *)((char *)c->shared + (rank + 1) * STAGE_BYTES); }

static uint64_t digest(uint64_t sum, const float *numbers, size_t n) {
    for (size_t i = 0; i < n; i = i == EDGE && n > 2 * EDGE ? n - EDGE : i + 1) sum = sum * 1099511628211u + *(const uint32_t *)&numbers[i];
    return sum;
}
static uint64_t edges(struct comm *c, struct call *call) {
    return digest(digest(call->count * 8 + call->kind + 1, call->send, sent(c, call)), call->receive, received(c, call));
}

static bool exchange(struct comm *c, struct call *call) {
    size_t n = call->count;
    memcpy(stage(c, c->rank), call->send, sent(c, call) * sizeof(float));
    if (!barrier(c)) return false;
    for (int rank = 0; rank < c->ranks; rank++) {
        const float *from = stage(c, rank) + (sent(c, call) > n ? c->rank * n : 0);
        if (call->kind == ALL_GATHER || call->kind == ALL_TO_ALL) memcpy(call->receive + rank * n, from, n * sizeof(float));
        else if (rank == call->root) memcpy(call->receive, from, n * sizeof(float));
        else if (call->kind != BROADCAST) for (size_t i = 0; i < n; i++) call->receive[i] += from[i];
    }
    return barrier(c);
}

// Where a rate is set, a call whose buffers start and end as the last one left them only takes its time.
static void *serve(void *comm) {
    struct comm *c = comm;
    uint64_t last = 0;
    double due = 0;
    prctl(PR_SET_TIMERSLACK, 1);
    for (unsigned number = 0; !c->is_leaving; number++) {
        while (c->queued == number && !c->is_leaving) wait_for_a_change(&c->queued, number);
        while (has_fault(c, "stall", number + 1) && !c->is_leaving) usleep(1000);
        if (c->is_leaving) break;
        struct call *call = &c->calls[number % MAX_CALLS];
        __auto_type all = c->shared->calls[number % 2];
        all[c->rank].kind = call->kind, all[c->rank].count = call->count;
        all[c->rank].is_new = isinf(c->bus_gbps) || edges(c, call) != last;
        bool is_new = false, is_alive = !c->error && barrier(c);
        for (int rank = 0; is_alive && rank < c->ranks; rank++) {
            RULE(all[rank].kind == call->kind && all[rank].count == call->count, "the ranks' calls differ");
            is_new |= all[rank].is_new;
        }
        if (is_new && exchange(c, call) && has_fault(c, "corrupt", number + 1) && c->ranks > 1) call->receive[received(c, call) / 2] += 1;
        last = edges(c, call);
        double others = (c->ranks - 1.0) / c->ranks, bits = 32.0 * (sent(c, call) > call->count ? sent(c, call) : received(c, call));
        due = (due > call->queued ? due : call->queued) + bits * (call->kind == ALL_REDUCE ? 2 * others : call->kind == BROADCAST ? 1 : others) / c->bus_gbps / 1e9;
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){due, (due - (long)due) * 1e9}, NULL);
        c->done++;
        --*call->pending;
    }
    return NULL;
}

// The network, and the log that tells of it.
static bool is_set(const char *name) { return atoi(TEXT(name, "0")); }
static bool has_gpudirect(void) { return SETTING("GDR", 1) || !strcmp(TEXT("NCCL_NET_GDR_LEVEL", ""), "SYS"); }
#define LOG(format, ...) \
    do { \
        FILE *file = SETTING("LOG", FLOAT == 7) && !strcmp(TEXT("NCCL_DEBUG", ""), "INFO") ? fopen(TEXT("NCCL_DEBUG_FILE", "/dev/stdout"), "a") : NULL; \
        if (file) fprintf(file, "host:%d:%d [%d] NCCL INFO " format "\n", getpid(), gettid(), c->card, ##__VA_ARGS__), fclose(file); \
    } while (0)

static void choose_nics(struct comm *c) {
    char *names = strdup(TEXT(PREFIX "NICS", "model_0,model_1")), offer[MAX_NICS * 48] = "", port[48];
    for (char *name; (name = strsep(&names, ",")) && *name && !is_set("NCCL_IB_DISABLE");) {
        snprintf(port, sizeof port, "%s:1", name);
        if (!strstr(TEXT("NCCL_IB_HCA", port), port)) continue;
        sprintf(offer + strlen(offer), " [%d]%s/IB", c->nics, port);
        snprintf(c->nic_names[c->nics++], sizeof *c->nic_names, "%s", name);
    }
    if (c->nics) LOG("NET/IB : Using%s [RO]; OOB lo:127.0.0.1<0>", offer);
    else LOG("NET/IB : No device found.");
    LOG("Using network %s", c->nics ? "IB" : "Socket");
}

// Of one GPU between hosts.
static double rail_gbps(struct comm *c) {
    double gbps = c->card == SETTING("SLOW_GPU", -1) ? SETTING("SLOW_GBPS", 1) : SETTING("GBPS", 0) ?: INFINITY;
    return c->nics && has_gpudirect() ? gbps : gbps / 8;
}

static int join(struct comm **comm, int ranks, unique_id *id, int rank) {
    RULE(selected() && rank >= 0 && rank < ranks && ranks <= MAX_RANKS, "joining without a device, or with no such rank");
    struct comm *c = *comm = calloc(1, sizeof *c);
    c->rank = rank, c->ranks = ranks, c->card = selected()->card;
    // The id is a file of the process that made it, so that process must still be there.
    int fd = open(id->bytes, O_RDWR | O_CLOEXEC);
    if (fd < 0) return REMOTE;
    c->shared = mmap(NULL, (ranks + 1) * STAGE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, 0);
    __auto_type all = c->shared->ranks;
    RULE(!all[rank].pid, "a rank has joined twice");
    choose_nics(c);
    snprintf(all[rank].host, sizeof all->host, "%s", TEXT("MODEL_HOST", ""));
    all[rank].card = c->card, all[rank].gbps = rail_gbps(c), all[rank].local_gbps = SETTING("LOCAL_GBPS", 0) ?: INFINITY;
    all[rank].pid = getpid();
    if ((c->error = meet_faults(c, 0)) || !barrier(c)) return c->error;
    int own = 0;
    double rail = INFINITY, local = INFINITY;
    for (int other = 0; other < ranks; other++) {
        bool is_here = !strcmp(all[other].host, all[rank].host);
        if (is_here && other != rank && all[other].card == c->card) return USAGE;
        own += is_here;
        rail = all[other].gbps < rail ? all[other].gbps : rail, local = all[other].local_gbps < local ? all[other].local_gbps : local;
    }
    c->has_other_hosts = own < ranks;
    rail = c->has_other_hosts ? own * rail : INFINITY;
    c->bus_gbps = own > 1 && local < rail ? local : rail;
    return pthread_create(&c->thread, NULL, serve, c) ? INTERNAL : 0;
}

static int enqueue(struct comm *c, struct call call, uint64_t send, uint64_t receive, int type, void *stream) {
    RULE(type == FLOAT && stream && selected() && selected()->card == c->card, "a call of another type, stream or device");
    call.send = view(send, sent(c, &call) * sizeof(float)), call.receive = view(receive, received(c, &call) * sizeof(float));
    RULE(call.send && call.receive, "a buffer that is not in this device's memory");
    size_t share = c->rank * call.count;
    bool is_in_place = call.kind == ALL_GATHER ? call.send == call.receive + share
                     : call.kind == REDUCE_SCATTER ? call.receive == call.send + share : call.kind != ALL_TO_ALL && send == receive;
    RULE(is_in_place || call.send + sent(c, &call) <= call.receive || call.receive + received(c, &call) <= call.send, "buffers that overlap");
    RULE(c->queued - c->done < MAX_CALLS, "too many calls in flight");
    if (!c->has_connected && c->has_other_hosts)
        LOG("Channel 00/0 : %d[0] -> %d[0] [send] via NET/%s/%d%s", c->rank, (c->rank + 1) % c->ranks, c->nics ? "IB" : "Socket",
            c->nics ? c->card % c->nics : 0, c->nics && has_gpudirect() ? "/GDRDMA" : "");
    if (!c->has_connected) LOG("Channel 00 : 0[0] -> 1[1] via %s", is_set("NCCL_P2P_DISABLE") ? "SHM/direct/direct" : "P2P/CUMEM");
    c->has_connected = true;
    int error = c->error ?: meet_faults(c, c->queued + 1);
    if (error) return error;
    call.queued = now(), call.pending = pending_of(stream), ++*call.pending;
    c->calls[c->queued % MAX_CALLS] = call;
    return change(&c->queued), 0;
}

static int leave(struct comm *c, bool aborts) {
    RULE(aborts || c->queued == c->done, "a communicator was destroyed with calls in flight");
    c->is_leaving = true;
    return pthread_join(c->thread, NULL);
}

static int make_id(unique_id *id) {
    int fd = memfd_create("model-ccl", MFD_CLOEXEC);
    snprintf(id->bytes, ID_BYTES, "/proc/%d/fd/%d", getpid(), fd);
    return ftruncate(fd, (MAX_RANKS + 1) * STAGE_BYTES) ? INTERNAL : 0;
}

int API(AllReduce)(uint64_t send, uint64_t receive, size_t count, int type, int op, struct comm *c, void *stream) {
    return op ? USAGE : enqueue(c, (struct call){ALL_REDUCE, count}, send, receive, type, stream);
}
int API(ReduceScatter)(uint64_t send, uint64_t receive, size_t count, int type, int op, struct comm *c, void *stream) {
    return op ? USAGE : enqueue(c, (struct call){REDUCE_SCATTER, count}, send, receive, type, stream);
}
int API(AllGather)(uint64_t send, uint64_t receive, size_t count, int type, struct comm *c, void *stream) {
    return enqueue(c, (struct call){ALL_GATHER, count}, send, receive, type, stream);
}
int API(Broadcast)(uint64_t send, uint64_t receive, size_t count, int type, int root, struct comm *c, void *stream) {
    return enqueue(c, (struct call){BROADCAST, count, .root = root}, send, receive, type, stream);
}

// The only group that it knows is an all-to-all: a send and a receive for each peer, each at that peer's place.
static struct { bool is_open; int pairs[2], type; uint64_t first[2]; size_t count; struct comm *comm; void *stream; } group;
static int add_to_group(int way, uint64_t buffer, size_t count, int type, int peer, struct comm *c, void *stream) {
    RULE(group.is_open, "a send or a receive outside a group, which would wait for ever");
    if (!group.pairs[way]) group.first[way] = buffer - peer * count * sizeof(float), group.count = count;
    RULE(count == group.count && buffer == group.first[way] + peer * count * sizeof(float), "a group that is no all-to-all");
    return group.pairs[way]++, group.type = type, group.comm = c, group.stream = stream, 0;
}
int API(Send)(uint64_t buffer, size_t count, int type, int peer, struct comm *c, void *stream) { return add_to_group(0, buffer, count, type, peer, c, stream); }
int API(Recv)(uint64_t buffer, size_t count, int type, int peer, struct comm *c, void *stream) { return add_to_group(1, buffer, count, type, peer, c, stream); }
int API(GroupStart)(void) { return memset(&group, 0, sizeof group), group.is_open = true, 0; }
int API(GroupEnd)(void) {
    RULE(group.is_open && group.comm && group.pairs[0] == group.comm->ranks && group.pairs[1] == group.comm->ranks, "a group that lacks a peer");
    group.is_open = false;
    return enqueue(group.comm, (struct call){ALL_TO_ALL, group.count}, group.first[0], group.first[1], group.type, group.stream);
}

static const char *describe(int error) { return error == REMOTE ? "remote process exited or there was a network error" : error == USAGE ? "invalid usage" : "internal error"; }
#ifdef CNCL
int cnclGetLibVersion(int *major, int *minor, int *patch) { return *major = 1, *minor = 25, *patch = 0, 0; }
int cnclGetCliqueId(unique_id *id) { return make_id(id); }
int cnclInitComms(struct comm **comms, int count, const int *devices, const int *ranks, int all, unique_id *id) {
    return count == 1 && selected() && *devices == selected()->card ? join(comms, all, id, *ranks) : USAGE;
}
int cnclGetCommAsyncError(struct comm *c) { return c->error; }
const char *cnclGetErrorStr(int error) { return describe(error); }
int cnclFreeComm(struct comm *c) { return leave(c, false); }
int cnclAbortComm(struct comm *c) { return leave(c, true); }
#else
int ncclGetVersion(int *version) { return *version = SETTING("VERSION", 22803), 0; }
int ncclGetUniqueId(unique_id *id) { return make_id(id); }
int ncclCommInitRank(struct comm **comm, int ranks, unique_id id, int rank) { return join(comm, ranks, &id, rank); }
int ncclCommGetAsyncError(struct comm *c, int *error) { return *error = c->error, 0; }
const char *ncclGetErrorString(int error) { return describe(error); }
int ncclCommDestroy(struct comm *c) { return leave(c, false); }
int ncclCommAbort(struct comm *c) { return leave(c, true); }
#endif
