package main

/*
#define _GNU_SOURCE
#include <malloc.h>
#include <pthread.h>
#include <sys/resource.h>

// Go's runtime ends the process if it cannot start a thread, and a busy sidecar has dozens. The C library would give each a stack as
// long as `ulimit -s` and an arena of 64 MiB, which soon exceeds what package shm leaves free under `ulimit -v`. So there a stack is as
// long as under `ulimit -s unlimited`, and the threads share few arenas. Their number is fixed by the time that Go code runs.
__attribute__((constructor)) static void keep_threads_small(void) {
	enum { ARENAS = 4, STACK_BYTES = 2 << 20 };
	struct rlimit space;
	pthread_attr_t attributes;
	if (getrlimit(RLIMIT_AS, &space) || space.rlim_cur == RLIM_INFINITY || pthread_attr_init(&attributes)) return;
	mallopt(M_ARENA_MAX, ARENAS);
	pthread_attr_setstacksize(&attributes, STACK_BYTES);
	pthread_setattr_default_np(&attributes);
	pthread_attr_destroy(&attributes);
}
*/
import "C"
