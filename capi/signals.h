/* How the library leaves signals to the program. See signals.c. */
#ifndef COMMSVC_SIGNALS_H
#define COMMSVC_SIGNALS_H

#include <stdbool.h>
#include <stdint.h>

/* The loading thread calls these two around the start of Go's runtime. */
void signals_before_runtime(void);
void signals_after_runtime(void);

/* Whether the calling thread may enter Go as it is. Every call of the library reads it. */
extern _Thread_local bool signals_thread_is_ready __attribute__((visibility("hidden"), tls_model("initial-exec")));

/* Makes the calling thread ready. Returns false if there is no memory for that. */
bool signals_prepare_thread(void);

/* The signals that the calling thread blocks, with bit 0 for signal 1. */
uint64_t signals_blocked(void);

/* Runs a function of the program's on one of Go's threads, with only the given signals blocked. */
void signals_run(void (*function)(void *), void *arg, uint64_t blocked);

#endif
