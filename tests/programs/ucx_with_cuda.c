/* Linked against the real libucp, this is that library but for its saying that it takes CUDA memory. */
#include <dlfcn.h>
#include <stdint.h>

typedef struct {
    uint64_t mask, request_size, thread_mode, memory_types;
} attributes;

int8_t ucp_context_query(void *context, attributes *answer) {
    int8_t (*real)(void *, attributes *);
    *(void **)&real = dlsym(RTLD_NEXT, "ucp_context_query");
    int8_t status = real(context, answer);
    answer->memory_types |= 2;
    return status;
}
