// A stand-in for NVIDIA's libcuda.so.1. A stream holds its last copy back until it is waited for, and a copy between
// cards fails without peer access, where the real driver would stage it. With OLD it cannot export a dma-buf.
#define PREFIX "MODEL_CUDA_"
#include "model-device.h"
#include <fcntl.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE = 100, INVALID_DEVICE, INVALID_CONTEXT = 201,
       PEER_ACCESS_UNSUPPORTED = 217, ILLEGAL_ADDRESS = 700, PEER_ACCESS_ALREADY_ENABLED = 704, NOT_SUPPORTED = 801 };
enum { HANDLE = 7000, SYNC_MEMOPS = 6, HANDLE_DMA_BUF_FD = 1, STREAM_PER_THREAD = 2 };

struct stream { char *to; const char *from; size_t length; bool on_cards; int error; };

static __thread struct stream thread_stream;
static _Atomic bool peer_access[MAX_CARDS][MAX_CARDS];

#define NEED_DRIVER if (cards < 0) return NOT_INITIALIZED
#define NEED_GPU(gpu) NEED_DRIVER; if ((unsigned)(gpu) - HANDLE >= (unsigned)cards) return INVALID_DEVICE
#define NEED_CURRENT NEED_DRIVER; if (!current) return INVALID_CONTEXT

int cuInit(unsigned flags) {
    int status = SETTING("INIT", flags ? INVALID_VALUE : OK), count = SETTING("CARDS", 2);
    if (status || count < 1 || count > MAX_CARDS) return status ?: NO_DEVICE;
    return cards = count, OK;
}

int cuGetErrorName(int error, const char **name) {
    *name = error == INVALID_VALUE ? "CUDA_ERROR_INVALID_VALUE" : error == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
          : error == NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : error == ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : NULL;
    return *name ? OK : INVALID_VALUE;
}

int cuGetErrorString(int error, const char **text) { return cuGetErrorName(error, text) ?: (*text = "the model refuses", OK); }
int cuDriverGetVersion(int *version) { return *version = 12080, OK; }
int cuDeviceGetCount(int *count) { NEED_DRIVER; return *count = cards, OK; }
int cuDeviceGet(int *gpu, int ordinal) { NEED_GPU(HANDLE + ordinal); return *gpu = HANDLE + ordinal, OK; }
int cuDeviceGetName(char *name, int room, int gpu) { NEED_GPU(gpu); return snprintf(name, room, "CUDA-model"), OK; }
int cuDeviceTotalMem_v2(size_t *bytes, int gpu) { NEED_GPU(gpu); return *bytes = CARD_BYTES, OK; }
int cuDeviceCanAccessPeer(int *able, int from, int to) { NEED_GPU(from); NEED_GPU(to); return *able = SETTING("PEER", 1), OK; }

int cuDeviceGetPCIBusId(char *text, int room, int gpu) {
    NEED_GPU(gpu);
    return snprintf(text, room, "0000:%02X:00.0", bus_of(gpu - HANDLE)), OK;
}

int cuDeviceGetAttribute(int *value, int attribute, int gpu) {
    NEED_GPU(gpu);
    switch (attribute) {
    case 20: return *value = getenv("MODEL_CUDA_EXCLUSIVE") ? 3 : 0, OK;
    case 75: return *value = 9, OK;
    case 76: return *value = 0, OK;
    case 116: return *value = SETTING("RDMA", 1), OK;
    case 124: return *value = SETTING("DMABUF", 1), OK;
    default: return INVALID_VALUE;
    }
}

// In exclusive-process mode, the process that holds the lock on this file has the cards.
static bool may_use_cards(void) {
    static int fd = -1;
    const char *path = getenv("MODEL_CUDA_EXCLUSIVE");
    if (path && fd < 0) fd = open(path, O_CREAT | O_RDWR | O_CLOEXEC, 0600);
    return !path || !lockf(fd, F_TLOCK, 0);
}

int cuDevicePrimaryCtxRetain(struct context **context, int gpu) {
    NEED_GPU(gpu);
    if (!may_use_cards()) return 46;  // CUDA_ERROR_DEVICE_UNAVAILABLE
    *context = &contexts[gpu - HANDLE];
    return (*context)->card = gpu - HANDLE, OK;
}

int cuCtxSetCurrent(struct context *context) { NEED_DRIVER; return current = context, OK; }

int cuCtxEnablePeerAccess(struct context *peer, unsigned flags) {
    NEED_CURRENT;
    if (flags || peer == current || !SETTING("PEER", 1)) return PEER_ACCESS_UNSUPPORTED;
    if (peer_access[current->card][peer->card]) return PEER_ACCESS_ALREADY_ENABLED;
    peer_access[current->card][peer->card] = true;
    return OK;
}

int cuMemAlloc_v2(uint64_t *address, size_t n) { NEED_CURRENT; return !n ? INVALID_VALUE : allocate(address, n) ? OK : OUT_OF_MEMORY; }
int cuMemFree_v2(uint64_t address) { NEED_CURRENT; return release(address) ? OK : INVALID_VALUE; }
int cuMemHostAlloc(void **bytes, size_t n, unsigned flags) { NEED_CURRENT; return posix_memalign(bytes, PAGE, n) ? OUT_OF_MEMORY : OK; }
int cuMemFreeHost(void *bytes) { NEED_CURRENT; return free(bytes), OK; }
int cuPointerSetAttribute(const void *value, int attribute, uint64_t address) { return attribute == SYNC_MEMOPS ? OK : INVALID_VALUE; }
int cuStreamCreate(struct stream **stream, unsigned flags) { NEED_CURRENT; return (*stream = calloc(1, sizeof **stream)) ? OK : OUT_OF_MEMORY; }
int cuStreamDestroy_v2(struct stream *stream) { NEED_CURRENT; return free(stream), OK; }

// Makes the stream's waiting copy, and puts `next` in its place.
static struct stream *advance(struct stream *stream, struct stream next) {
    if ((uintptr_t)stream == STREAM_PER_THREAD) stream = &thread_stream;
    bool failed = stream->length && !(stream->on_cards ? move_on_cards(stream->to, stream->from, stream->length)
                                                       : move(stream->to, stream->from, stream->length));
    next.error = failed ? ILLEGAL_ADDRESS : stream->error;
    return *stream = next, stream;
}

static int enqueue(struct stream *stream, struct stream copy) { return copy.to && copy.from ? advance(stream, copy), OK : INVALID_VALUE; }

// Host memory, the current card's, or that of a peer which it has access to.
static char *unified(uint64_t address, size_t n) {
    struct block *b = block_at(address);
    return !b ? (char *)address : peer_access[current->card][b->card] ? model_peer_view(address, n) : own_view(address, n);
}

int cuStreamSynchronize(struct stream *stream) { NEED_CURRENT; return advance(stream, (struct stream){0})->error; }

int cuMemcpyHtoDAsync_v2(uint64_t to, const void *from, size_t n, struct stream *stream) {
    NEED_CURRENT;
    return enqueue(stream, (struct stream){own_view(to, n), from, n});
}

int cuMemcpyDtoHAsync_v2(void *to, uint64_t from, size_t n, struct stream *stream) {
    NEED_CURRENT;
    return enqueue(stream, (struct stream){to, own_view(from, n), n});
}

int cuMemcpyAsync(uint64_t to, uint64_t from, size_t n, struct stream *stream) {
    NEED_CURRENT;
    return enqueue(stream, (struct stream){unified(to, n), unified(from, n), n, block_at(to) && block_at(from)});
}

#ifndef OLD
int cuMemGetHandleForAddressRange(int *fd, uint64_t address, size_t length, int type, uint64_t flags) {
    NEED_CURRENT;
    if (!SETTING("DMABUF", 1)) return NOT_SUPPORTED;
    return type == HANDLE_DMA_BUF_FD && flags <= SETTING("PCIE_MAPPING", 0) && export(fd, address, length) ? OK : INVALID_VALUE;
}
#endif
