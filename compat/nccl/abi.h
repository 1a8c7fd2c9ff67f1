/* The binary interface of NCCL's host calls, for this layer and its tests. Programs go on compiling
 * against NVIDIA's own header, whose manual says what the calls mean. */
#ifndef COMMSVC_NCCL_ABI_H
#define COMMSVC_NCCL_ABI_H

#include <commsvc.h>
#include <limits.h>

/* The release whose behaviour the layer follows: 2.28.9. */
enum { FOLLOWED_VERSION = 22809 };

typedef enum {
    NC_OK,
    NC_CUDA_ERROR,
    NC_SYSTEM_ERROR,
    NC_INTERNAL_ERROR,
    NC_BAD_ARGUMENT,
    NC_BAD_USAGE,
    NC_REMOTE_ERROR,
    NC_IN_PROGRESS
} nc_result;

typedef int nc_type;
enum {
    NC_INT8, NC_UINT8, NC_INT32, NC_UINT32, NC_INT64, NC_UINT64, NC_FLOAT16, NC_FLOAT32, NC_FLOAT64,
    NC_BFLOAT16, NC_FLOAT8_E4M3, NC_FLOAT8_E5M2, NC_TYPES
};

/* Operators that are made have numbers from NC_BUILT_IN_OPS on. */
typedef int nc_op;
enum { NC_SUM, NC_PROD, NC_MAX, NC_MIN, NC_AVG, NC_BUILT_IN_OPS };

enum { NC_SCALAR_ON_DEVICE, NC_SCALAR_ON_HOST };
enum { NC_NO_COLOR = -1, NC_SHRINK_ABORTS = 1, NC_UNSET = INT_MIN };

typedef struct nc_handle *nc_comm;
typedef commsvc_stream_t nc_stream;

typedef struct {
    char bytes[128];
} nc_id;

/* The start of a configuration, which grows with NCCL's releases. */
typedef struct {
    size_t size;
    unsigned magic, version;
    int blocking; /* 0, 1 or NC_UNSET */
    char tuning[28];
    const char *name; /* from NC_NAMES_SINCE on */
} nc_config;
#define NC_CONFIG_MAGIC 0xcafebeefu
enum { NC_NAMES_SINCE = 22700 };

/* The ranks that are `stride` apart, of which this one is number `rank`. */
typedef struct {
    int size, rank, stride;
} nc_team;

/* errors.c */
nc_result ncclGetVersion(int *version);
const char *ncclGetErrorString(nc_result result);
const char *ncclGetLastError(nc_comm ignored);

/* create.c */
nc_result ncclGetUniqueId(nc_id *id);
nc_result ncclCommInitRank(nc_comm *out, int size, nc_id id, int rank);
nc_result ncclCommInitRankConfig(nc_comm *out, int size, nc_id id, int rank, const nc_config *config);
nc_result ncclCommInitRankScalable(nc_comm *out, int size, int rank, int id_count, const nc_id ids[], const nc_config *config);
nc_result ncclCommInitAll(nc_comm out[], int size, const int devices[]);
nc_result ncclCommSplit(nc_comm parent, int color, int key, nc_comm *out, const nc_config *config);
nc_result ncclCommShrink(nc_comm parent, const int excluded[], int count, nc_comm *out, const nc_config *config, int flags);

/* comm.c */
nc_result ncclCommCount(nc_comm handle, int *size);
nc_result ncclCommUserRank(nc_comm handle, int *rank);
nc_result ncclCommCuDevice(nc_comm handle, int *device);
nc_result ncclCommGetAsyncError(nc_comm handle, nc_result *state);

/* teardown.c */
nc_result ncclCommFinalize(nc_comm handle);
nc_result ncclCommDestroy(nc_comm handle);
nc_result ncclCommAbort(nc_comm handle);
nc_result ncclCommRevoke(nc_comm handle, int flags);

/* group.c */
nc_result ncclGroupStart(void);
nc_result ncclGroupEnd(void);
nc_result ncclGroupSimulateEnd(void *estimate);

/* operations.c */
nc_result ncclAllReduce(const void *send, void *recv, size_t count, nc_type type, nc_op op, nc_comm handle, nc_stream stream);
nc_result ncclReduce(const void *send, void *recv, size_t count, nc_type type, nc_op op, int root, nc_comm handle, nc_stream stream);
nc_result ncclReduceScatter(const void *send, void *recv, size_t count, nc_type type, nc_op op, nc_comm handle, nc_stream stream);
nc_result ncclBroadcast(const void *send, void *recv, size_t count, nc_type type, int root, nc_comm handle, nc_stream stream);
nc_result ncclBcast(void *buf, size_t count, nc_type type, int root, nc_comm handle, nc_stream stream);
nc_result ncclAllGather(const void *send, void *recv, size_t count, nc_type type, nc_comm handle, nc_stream stream);
nc_result ncclAlltoAll(const void *send, void *recv, size_t count, nc_type type, nc_comm handle, nc_stream stream);
nc_result ncclGather(const void *send, void *recv, size_t count, nc_type type, int root, nc_comm handle, nc_stream stream);
nc_result ncclScatter(const void *send, void *recv, size_t count, nc_type type, int root, nc_comm handle, nc_stream stream);
nc_result ncclSend(const void *buf, size_t count, nc_type type, int peer, nc_comm handle, nc_stream stream);
nc_result ncclRecv(void *buf, size_t count, nc_type type, int peer, nc_comm handle, nc_stream stream);

/* operators.c */
nc_result ncclRedOpCreatePreMulSum(nc_op *op, const void *scalar, nc_type type, int residence, nc_comm handle);
nc_result ncclRedOpDestroy(nc_op op, nc_comm handle);

/* memory.c */
nc_result ncclMemAlloc(void **buf, size_t bytes);
nc_result ncclMemFree(void *buf);
nc_result ncclCommRegister(nc_comm handle, void *buf, size_t bytes, void **registration);
nc_result ncclCommDeregister(nc_comm handle, void *registration);
nc_result ncclCommWindowRegister(nc_comm handle, void *buf, size_t bytes, void **window, int flags);
nc_result ncclCommWindowDeregister(nc_comm handle, void *window);

#endif
