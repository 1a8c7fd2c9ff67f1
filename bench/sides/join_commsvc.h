/* Joining commsvc, for every benchmark. */
#include <commsvc.h>

#include "../team.h"

static commsvc_comm_t world;

static inline void ok(int code) {
    if (code != COMMSVC_SUCCESS) fail(commsvc_last_error());
}

static inline void open_side(void) {
    ok(commsvc_init(&world));
    ok(commsvc_comm_rank(world, &rank));
    ok(commsvc_comm_size(world, &ranks));
    join_team();
}

static inline void close_side(void) { ok(commsvc_finalize()); }
