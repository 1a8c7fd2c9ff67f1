/* What the library keeps in C: each thread's state, and what Go cannot safely do inside a C program. */
#define _GNU_SOURCE
#include "shim.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char library_path[PATH_MAX];
static int forked;

static _Thread_local struct {
    char error[1024];
    int (*check)(void *);
    void *check_arg;
    void (*hook)(void *);
    void *hook_arg;
    uintptr_t running_stream;
    long number;
} thread;

/* The sockets that the child of a fork closes. Each entry is 1 plus a descriptor, or 0. A process has more than one
 * only while a sidecar is being replaced. */
enum { MAX_SOCKETS = 16 };
static _Atomic int sockets[MAX_SOCKETS];

void shim_close_on_fork(int fd, bool closes) {
    for (int i = 0; i < MAX_SOCKETS; i++) {
        if (sockets[i] != (closes ? 0 : fd + 1)) continue;
        sockets[i] = closes ? fd + 1 : 0;
        return;
    }
}

static void on_fork(void) {
    forked = 1;
    signals_thread_is_ready = false;
    for (int i = 0; i < MAX_SOCKETS; i++) {
        if (sockets[i]) close(sockets[i] - 1);
        sockets[i] = 0;
    }
}

__attribute__((constructor)) static void on_load(void) {
    pthread_atfork(NULL, NULL, on_fork);
    /* The loader's path may be relative, and the program may change directory. */
    Dl_info info;
    if (!dladdr(library_path, &info) || !realpath(info.dli_fname, library_path)) library_path[0] = 0;
}

int shim_prepare_thread(void) {
    /* Go has no threads in the child of a fork, and may hang. */
    if (forked)
        return commsvc_set_last_error(COMMSVC_ERR_FORKED,
                                      "commsvc cannot be used in the child of a fork: start ranks with exec (in Python, the "
                                      "\"spawn\" start method), or load the library only after the fork");
    sanitizer_to_library();
    bool prepared = signals_prepare_thread();
    sanitizer_to_program();
    return prepared ? COMMSVC_SUCCESS : commsvc_set_last_error(COMMSVC_ERR_SYSTEM, "there is no memory for this thread's signal stack");
}

void shim_set_error(const char *text, size_t length) {
    if (length >= sizeof thread.error) length = sizeof thread.error - 1;
    memmove(thread.error, text, length);
    thread.error[length] = 0;
}

const char *commsvc_last_error(void) { return thread.error; }

int commsvc_set_interrupt_check(int (*check)(void *), void *arg) {
    thread.check = check;
    thread.check_arg = arg;
    return COMMSVC_SUCCESS;
}

int commsvc_set_last_error(int code, const char *text) {
    shim_set_error(text ? text : "", text ? strlen(text) : 0);
    return code;
}

void shim_set_hook(void (*hook)(void *), void *arg) {
    thread.hook = hook;
    thread.hook_arg = arg;
}

int commsvc_get_progress_hook(commsvc_hook_t *hook, void **arg) {
    if (!hook || !arg) return commsvc_set_last_error(COMMSVC_ERR_ARG, "hook or arg is NULL");
    *hook = thread.hook;
    *arg = thread.hook_arg;
    return COMMSVC_SUCCESS;
}

int shim_progress(void) {
    if (!thread.hook) return 0;
    sanitizer_to_program();
    thread.hook(thread.hook_arg);
    sanitizer_to_library();
    return 1;
}

long shim_thread(void) {
    static _Atomic long threads;
    return thread.number ? thread.number : (thread.number = ++threads);
}

int shim_interrupted(void) {
    shim_progress();
    if (!thread.check) return 0;
    sanitizer_to_program();
    int interrupted = thread.check(thread.check_arg) != 0;
    sanitizer_to_library();
    return interrupted;
}

void shim_print(const char *text, size_t length) {
    sigset_t pipe, before, pending;
    sigemptyset(&pipe);
    sigaddset(&pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &pipe, &before);
    sigpending(&pending);
    ssize_t written;
    do written = write(STDERR_FILENO, text, length);
    while (written < 0 && errno == EINTR);
    /* Take back the signal that this write raised, but not one of the application's. */
    if (written < 0 && errno == EPIPE && !sigismember(&pending, SIGPIPE))
        sigtimedwait(&pipe, NULL, &(struct timespec){0, 0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

const char *shim_library_path(void) { return library_path; }

const char *shim_environment(size_t i) { return environ ? environ[i] : NULL; }

int shim_apply(uintptr_t function, uintptr_t arg, uintptr_t in, uintptr_t inout, size_t count, int datatype, char *text, size_t size) {
    thread.error[0] = 0;
    sanitizer_to_program();
    int code = ((commsvc_op_function_t)function)((const void *)in, (void *)inout, count, datatype, (void *)arg);
    sanitizer_to_library();
    if (code) memcpy(text, thread.error, strnlen(thread.error, size - 1));
    return code;
}

void shim_run(uintptr_t stream, uintptr_t fn, uintptr_t arg, uint64_t blocked) {
    thread.running_stream = stream;
    sanitizer_to_program();
    signals_run((void (*)(void *))fn, (void *)arg, blocked);
    sanitizer_to_library();
    thread.running_stream = 0;
}

uintptr_t shim_running_stream(void) { return thread.running_stream; }
