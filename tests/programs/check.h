/* Assertions for the test programs, which compile as C99 and as C++17. */
#ifndef CHECK_H
#define CHECK_H
#include <commsvc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition)                                                                       \
    do {                                                                                        \
        if (!(condition)) {                                                                     \
            printf("%s:%d: not true: %s\nlast error: %s\n", __FILE__, __LINE__, #condition, commsvc_last_error()); \
            exit(1);                                                                            \
        }                                                                                       \
    } while (0)

#define OK(call) EXPECT((call) == COMMSVC_SUCCESS)
#define FAILS(call, code, phrase) EXPECT((call) == (code) && strstr(commsvc_last_error(), phrase))

static inline commsvc_stats_t stats_of(commsvc_comm_t comm) {
    commsvc_stats_t stats;
    stats.size = sizeof stats;
    OK(commsvc_comm_stats(comm, &stats));
    return stats;
}

static inline int rank_in(commsvc_comm_t comm) {
    int rank;
    OK(commsvc_comm_rank(comm, &rank));
    return rank;
}

static inline int size_of(commsvc_comm_t comm) {
    int size;
    OK(commsvc_comm_size(comm, &size));
    return size;
}

/* Where the ranks of `comm` can join again; "" if they are on one node. */
static inline const char *rendezvous_of(commsvc_comm_t comm) {
    static char text[COMMSVC_MAX_RENDEZVOUS];
    OK(commsvc_comm_rendezvous(comm, 0, text, sizeof text));
    return text;
}

/* Ends a program that has called commsvc_init, with the line that its test looks for. */
static inline int passed(int rank) {
    OK(commsvc_finalize());
    printf("rank %d passed\n", rank);
    return 0;
}

#endif
