/* The binary interface of NCCL's host calls, for this layer and its tests. Programs go on compiling
 * against NVIDIA's own header, whose manual says what the calls mean. */
#ifndef COMMSVC_NCCL_ABI_H
#define COMMSVC_NCCL_ABI_H

#include <commsvc.h>
#include <limits.h>

/* The release whose behaviour the layer follows: 2.32.3. */
enum { FOLLOWED_VERSION = 23203 };

typedef enum {
    NC_OK,
    NC_CUDA_ERROR,
    NC_SYSTEM_ERROR,
    NC_INTERNAL_ERROR,
    NC_BAD_ARGUMENT,
    NC_BAD_USAGE,
    NC_REMOTE_ERROR,
    NC_IN_PROGRESS,
    NC_TIMEOUT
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

/* What every structure that grows with NCCL's releases starts with. */
#define NC_HEAD \
    size_t size; \
    unsigned magic, version
#define NC_CONFIG_MAGIC 0xcafebeefu

/* These structures end with the last field that the layer uses. */
typedef struct {
    NC_HEAD;
    int blocking; /* 0, 1 or NC_UNSET */
    char tuning[28];
    const char *name; /* from NC_NAMES_SINCE on */
    char more_tuning[24];
    int graph_usage; /* from NC_GRAPH_USAGE_SINCE on */
} nc_config;
enum { NC_NAMES_SINCE = 22700, NC_GRAPH_USAGE_SINCE = 22900, NC_GRAPHS_MIX = 2 };

typedef struct {
    NC_HEAD;
    char tuning[48];
    void *launched; /* an event to record */
} nc_call_config;

typedef struct {
    NC_HEAD;
    int rank, size_in_ranks, device, nvml_device;
    _Bool device_api, multimem;
    /* From NC_MORE_PROPERTIES_SINCE on. */
    int gin_type, lsa_teams;
    _Bool one_sided;
    int railed_gin_type;
    uint64_t hash;
} nc_properties;
enum { NC_MORE_PROPERTIES_SINCE = 22904 };

typedef struct {
    NC_HEAD;
    int mode;
} nc_encryption;

typedef struct {
    int count, peer, signal, context;
} nc_wait;

enum { NC_SUSPEND_MEMORY = 1 };
enum { NC_BYTES_TO_SUSPEND, NC_IS_SUSPENDED, NC_BYTES_THAT_STAY, NC_BYTES_IN_ALL };

typedef const struct nc_parameter *nc_parameter;

/* The ranks that are `stride` apart, of which this one is number `rank`. */
typedef struct {
    int size, rank, stride;
} nc_team;

/* errors.c */
nc_result ncclGetVersion(int *version);
const char *ncclGetErrorString(nc_result result);
const char *ncclGetLastError(nc_comm ignored);

/* refused.c */
nc_result ncclSetEncryption(const nc_encryption *config);

/* create.c */
nc_result ncclGetUniqueId(nc_id *id);
nc_result ncclCommInitRank(nc_comm *out, int size, nc_id id, int rank);
nc_result ncclCommInitRankConfig(nc_comm *out, int size, nc_id id, int rank, const nc_config *config);
nc_result ncclCommInitRankScalable(nc_comm *out, int size, int rank, int id_count, const nc_id ids[], const nc_config *config);
nc_result ncclCommInitAll(nc_comm out[], int size, const int devices[]);

/* derive.c */
nc_result ncclCommGetUniqueId(nc_comm parent, nc_id *id);
nc_result ncclCommGrow(nc_comm parent, int size, const nc_id *id, int rank, nc_comm *out, const nc_config *config);
nc_result ncclCommSplit(nc_comm parent, int color, int key, nc_comm *out, const nc_config *config);
nc_result ncclCommShrink(nc_comm parent, const int excluded[], int count, nc_comm *out, const nc_config *config, int flags);

/* comm.c */
nc_result ncclCommCount(nc_comm handle, int *size);
nc_result ncclCommUserRank(nc_comm handle, int *rank);
nc_result ncclCommCuDevice(nc_comm handle, int *device);
nc_result ncclCommGetAsyncError(nc_comm handle, nc_result *state);
nc_result ncclCommQueryProperties(nc_comm handle, nc_properties *properties);
nc_team ncclTeamWorld(nc_comm handle);
int ncclTeamRankToWorld(nc_comm handle, nc_team team, int rank);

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
nc_result ncclAllReduceConfig(const void *send, void *recv, size_t count, nc_type type, nc_op op, nc_comm handle,
    nc_stream stream, const nc_call_config *config);
nc_result ncclReduceConfig(const void *send, void *recv, size_t count, nc_type type, nc_op op, int root, nc_comm handle,
    nc_stream stream, const nc_call_config *config);
nc_result ncclReduceScatterConfig(const void *send, void *recv, size_t count, nc_type type, nc_op op, nc_comm handle,
    nc_stream stream, const nc_call_config *config);
nc_result ncclBroadcastConfig(const void *send, void *recv, size_t count, nc_type type, int root, nc_comm handle,
    nc_stream stream, const nc_call_config *config);
nc_result ncclAllGatherConfig(const void *send, void *recv, size_t count, nc_type type, nc_comm handle,
    nc_stream stream, const nc_call_config *config);
nc_result ncclAlltoAllConfig(const void *send, void *recv, size_t count, nc_type type, nc_comm handle,
    nc_stream stream, const nc_call_config *config);
nc_result ncclGatherConfig(const void *send, void *recv, size_t count, nc_type type, int root, nc_comm handle,
    nc_stream stream, const nc_call_config *config);
nc_result ncclScatterConfig(const void *send, void *recv, size_t count, nc_type type, int root, nc_comm handle,
    nc_stream stream, const nc_call_config *config);

/* operators.c */
nc_result ncclRedOpCreatePreMulSum(nc_op *op, const void *scalar, nc_type type, int residence, nc_comm handle);
nc_result ncclRedOpDestroy(nc_op op, nc_comm handle);

/* memory.c */
nc_result ncclMemAlloc(void **buf, size_t bytes);
nc_result ncclMemFree(void *buf);
nc_result ncclCommRegister(nc_comm handle, void *buf, size_t bytes, void **registration);
nc_result ncclCommDeregister(nc_comm handle, void *registration);
nc_result ncclCommSuspend(nc_comm handle, int flags);
nc_result ncclCommResume(nc_comm handle);
nc_result ncclCommMemStats(nc_comm handle, int which, uint64_t *value);

/* parameters.c, which also has a getter for each other size of integer */
nc_result ncclParamBind(nc_parameter *out, const char *key);
nc_result ncclParamGetI64(nc_parameter p, int64_t *out);
nc_result ncclParamGetU8(nc_parameter p, uint8_t *out);
nc_result ncclParamGetStr(nc_parameter p, const char **out);
nc_result ncclParamGet(nc_parameter p, void *out, int room, int *length);
nc_result ncclParamGetParameter(const char *key, const char **value, int *length);
nc_result ncclParamGetAllParameterKeys(const char ***table, int *count);

/* windows.c */
nc_result ncclWinGetUserPtr(nc_comm handle, void *window, void **out);
nc_result ncclPutSignal(const void *buf, size_t count, nc_type type, int peer, void *window, size_t offset, int signal, int context,
                        unsigned flags, nc_comm handle, nc_stream stream);
nc_result ncclSignal(int peer, int signal, int context, unsigned flags, nc_comm handle, nc_stream stream);
nc_result ncclWaitSignal(int count, const nc_wait waits[], nc_comm handle, nc_stream stream);
nc_result ncclCommWindowRegister(nc_comm handle, void *buf, size_t bytes, void **window, int flags);
nc_result ncclCommWindowDeregister(nc_comm handle, void *window);

#endif
