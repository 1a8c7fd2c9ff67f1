/* What the C shim does for the Go side of the library. */
#ifndef COMMSVC_SHIM_H
#define COMMSVC_SHIM_H

#include "../include/commsvc.h"

/* In the child of a fork, sets the last error and returns 1. Go has no threads there, and may hang. */
int shim_refuse_if_forked(void);

/* Makes `length` bytes of text the calling thread's last error. */
void shim_set_error(const char *text, size_t length);

/* Runs the calling thread's interrupt check, if it has one. */
int shim_interrupted(void);

/* Writes to standard error, without raising SIGPIPE. */
void shim_print(const char *text, size_t length);

/* The path of this library, as it was when it was loaded; or "". */
const char *shim_library_path(void);

/* Entry i of the process's environment as it is now, or NULL after the last. */
const char *shim_environment(size_t i);

/* Runs a host function of a stream. Meanwhile shim_running_stream gives that stream on this thread. */
void shim_run(uintptr_t stream, uintptr_t fn, uintptr_t arg);
uintptr_t shim_running_stream(void);

#endif
