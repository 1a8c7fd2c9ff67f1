/* Allocation and registration. The handle of a registration is the buffer's address. */
#include "layer.h"

nc_result ncclMemAlloc(void **buf, size_t bytes) {
    gpu on;
    bool pushed;
    TRY(need(buf, "the place for the buffer"));
    TRY(current_gpu(&on));
    TRY(enter_gpu(on, &pushed));
    nc_result result = SERVICE(alloc, bytes, COMMSVC_MEMORY_DEVICE, buf);
    leave_gpu(pushed);
    return result;
}

nc_result ncclMemFree(void *buf) {
    if (!buf) return NC_OK;
    TRY(load());
    return SERVICE(free, buf);
}

nc_result ncclCommRegister(nc_comm handle, void *buf, size_t bytes, void **registration) {
    comm *c;
    bool pushed = false;
    TRY(need(registration, "the place for the handle"));
    *registration = NULL;
    TRY(comm_acquire(handle, SETTLED, &c));
    nc_result result = NC_OK;
    if (bytes > 0 && (result = enter_gpu(c->gpu, &pushed)) == NC_OK && (result = SERVICE(register, buf, bytes, c->service)) == NC_OK)
        *registration = buf;
    leave_gpu(pushed);
    comm_release(c);
    return result;
}

nc_result ncclCommDeregister(nc_comm handle, void *registration) {
    comm *c;
    if (!registration) return NC_OK;
    TRY(comm_acquire(handle, SETTLED, &c));
    nc_result result = SERVICE(deregister, registration, c->service);
    comm_release(c);
    return result;
}

/* Without the device API, a window only promises what a registration does. */
nc_result ncclCommWindowRegister(nc_comm handle, void *buf, size_t bytes, void **window, int flags) {
    (void)flags;
    return ncclCommRegister(handle, buf, bytes, window);
}

nc_result ncclCommWindowDeregister(nc_comm handle, void *window) { return ncclCommDeregister(handle, window); }
