// The flows of every process on a modelled fabric, which share its links max-min fairly. Part of model-nic.c.
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { MAX_FLOWS = 16384, MAX_LINKS = 32768, MAX_HOPS = 8, HOP_NS = 500, STEP_NS = 100000 };

// One direction of a cable. The process that models the fabric writes these, and may change them at any time.
static volatile struct link { float gbps, crowded_gbps, loss, late_us, queue_us; } *links;

// The payload that has entered each link, which that process may show as the ports' counters.
static _Atomic uint64_t *link_bytes;

struct flow { int hops, links[MAX_HOPS]; float sender_gbps, receiver_gbps; };

static struct flows {
    _Atomic int used;
    _Atomic uint64_t shared_among;  // a hash of the flows that were busy when `share` was worked out
    _Atomic pid_t owner[MAX_FLOWS];
    _Atomic uint64_t busy_until[MAX_FLOWS];
    _Atomic float share[MAX_FLOWS];
    struct flow flow[MAX_FLOWS];
} *flows;

// Asks the process that models the fabric for the links from one NIC to another. No hops means no way.
static struct flow ask_route(int host, int nic, int to_host, int to_nic, int udp_port) {
    struct flow flow = {.sender_gbps = 1e9, .receiver_gbps = 1e9};
    struct sockaddr_un address = {AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/routes", getenv("MODEL_FABRIC"));
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(fd, (struct sockaddr *)&address, sizeof address)) return close(fd), flow;
    dprintf(fd, "%d %d %d %d %d\n", host, nic, to_host, to_nic, udp_port);
    FILE *reply = fdopen(fd, "r");
    for (int h = 0; h < MAX_HOPS && fscanf(reply, "%d", &flow.links[h]) == 1;) flow.hops = ++h;
    return fclose(reply), flow;
}

// Returns the flow's number, or -1 if the table is full.
static int add_flow(struct flow flow) {
    for (int reap = 0; reap < 2; reap++)
        for (int i = 0; i < MAX_FLOWS; i++) {
            pid_t owner = flows->owner[i];
            if (owner && !(reap && kill(owner, 0))) continue;
            if (!atomic_compare_exchange_strong(&flows->owner[i], &owner, getpid())) continue;
            flows->flow[i] = flow;
            for (int used = flows->used; used <= i && !atomic_compare_exchange_weak(&flows->used, &used, i + 1);) {}
            return i;
        }
    return -1;
}

static void remove_flow(int i) { flows->busy_until[i] = 0; flows->owner[i] = 0; }

static bool is_dead(struct flow *flow) {
    for (int hop = 0; hop < flow->hops; hop++)
        if (!links[flow->links[hop]].gbps) return true;
    return !flow->hops;
}

static void count_bytes(struct flow *flow, uint64_t bytes) {
    link_bytes[flow->links[0]] += bytes;
    link_bytes[flow->links[flow->hops - 1]] += bytes;
}

// The aarch64 check builds against glibc 2.28, which has no arc4random.
static bool happens(float chance) {
    uint32_t draw;
    return chance && getrandom(&draw, sizeof draw, 0) == sizeof draw && draw < chance * 0x1p32;
}

static bool loses_a_packet(struct flow *flow) {
    for (int hop = 0; hop < flow->hops; hop++)
        if (happens(links[flow->links[hop]].loss)) return true;
    return false;
}

static bool is_full(int link, uint64_t now) {
    float gbps = 0;
    for (int i = 0; i < flows->used; i++)
        for (int hop = 0; flows->busy_until[i] > now && hop < flows->flow[i].hops; hop++)
            if (flows->flow[i].links[hop] == link) gbps += flows->share[i];
    return gbps >= 0.95f * links[link].gbps;
}

// How long one packet spends between the two NICs' ports.
static uint64_t way_ns(struct flow *flow, bool queues, uint64_t now) {
    double us = 0;
    for (int hop = 0; hop < flow->hops; hop++) {
        volatile struct link *link = &links[flow->links[hop]];
        us += link->late_us + (queues && link->queue_us && is_full(flow->links[hop], now) ? link->queue_us : 0);
    }
    return (flow->hops - 1) * HOP_NS + us * 1e3;
}

// Raises every flow's rate together, and freezes those that cross a link as it fills.
static void fill_links(int *open, int count) {
    static __thread float left[MAX_LINKS];
    static __thread short users[MAX_LINKS], sender[MAX_LINKS];
#define EACH_HOP(index) for (struct flow *f = &flows->flow[index]; f; f = NULL) for (int h = 0; h < f->hops; h++)
    for (int i = 0; i < count; i++) EACH_HOP(open[i]) left[f->links[h]] = 1e9, users[f->links[h]] = 0;
    for (int i = 0; i < count; i++) EACH_HOP(open[i]) {
        float end = h == 0 ? f->sender_gbps : h == f->hops - 1 ? f->receiver_gbps : 1e9;
        bool crowded = users[f->links[h]] && sender[f->links[h]] != f->links[0];
        left[f->links[h]] = MIN(left[f->links[h]], MIN(crowded ? links[f->links[h]].crowded_gbps : links[f->links[h]].gbps, end));
        users[f->links[h]]++, sender[f->links[h]] = f->links[0];
    }
    while (count) {
        float level = 1e9;
        for (int i = 0; i < count; i++) EACH_HOP(open[i]) level = MIN(level, left[f->links[h]] / MAX(users[f->links[h]], 1));
        int kept = 0;
        for (int i = 0; i < count; i++) {
            bool full = !flows->flow[open[i]].hops;
            EACH_HOP(open[i]) full |= left[f->links[h]] / MAX(users[f->links[h]], 1) <= level * 1.0001f + 1e-6f;
            if (!full) { open[kept++] = open[i]; continue; }
            flows->share[open[i]] = level;
            EACH_HOP(open[i]) left[f->links[h]] -= level, users[f->links[h]]--;
        }
        if (kept == count) return;  // another process reused an entry meanwhile
        count = kept;
    }
}

// What flow `own`, which is busy, gets now.
static double share_of(int own, uint64_t now) {
    static __thread int busy[MAX_FLOWS];
    int count = 0;
    uint64_t hash = 0;
    for (int i = 0; i < flows->used; i++)
        if (i == own || flows->busy_until[i] > now) busy[count++] = i, hash = (hash + i + 1) * 0x9e3779b97f4a7c15;
    hash += now >> 24;  // a stale answer from a process that was held up lasts 17 ms at most
    if (flows->shared_among != hash) fill_links(busy, count), flows->shared_among = hash;
    return MAX(flows->share[own], 1e-3);
}
