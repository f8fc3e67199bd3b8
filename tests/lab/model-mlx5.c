// The three calls of libmlx5 that Data Direct needs, over the model NIC. See README.md.
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ACCESS_DATA_DIRECT = 1 };

// The device's word in $MODEL_DATA_DIRECT, which holds one path below /sys for each device.
static bool path_of(struct ibv_device *device, char *path, size_t size) {
    const char *paths = getenv("MODEL_DATA_DIRECT") ?: "";
    for (int skip = atoi(device->name + strlen("model_")); skip > 0 && *paths; skip--) {
        paths += strcspn(paths, " ");
        paths += strspn(paths, " ");
    }
    return snprintf(path, size, "%.*s", (int)strcspn(paths, " "), paths) > 0;
}

bool mlx5dv_is_supported(struct ibv_device *device) { return true; }

int mlx5dv_get_data_direct_sysfs_path(struct ibv_context *context, char *path, size_t size) {
    return path_of(context->device, path, size) ? 0 : ENODEV;
}

struct ibv_mr *mlx5dv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access,
                                    int mlx5_access) {
    char path[256];
    if (mlx5_access != ACCESS_DATA_DIRECT || !path_of(pd->context->device, path, sizeof path)) return errno = EINVAL, NULL;
    return ibv_reg_dmabuf_mr(pd, offset, length, iova, fd, access);
}
