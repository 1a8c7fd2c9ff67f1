/* Unique ids, and the calls that make communicators. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "../../internal/launch/address.h"
#include "layer.h"

/* An id is the name of a join, a 0, and its rendezvous. So making one needs no sidecar and no Go runtime. */
#define NAME_PREFIX "nccl-"
enum { MOST_RANKS = 1024 };

join_name name_of(uint64_t key) {
    join_name name;
    snprintf(name.text, sizeof name.text, NAME_PREFIX "%016" PRIx64, key);
    return name;
}

/* Ranks that mix the same values into the same key get the same new one. */
static uint64_t mix(uint64_t key, uint64_t value) {
    key = (key ^ key >> 29) * 0x9e3779b97f4a7c15u + value + 1;
    return (key ^ key >> 32) * 0x9e3779b97f4a7c15u;
}

enum { BY_SPLIT, BY_SHRINK, BY_REJOIN };

static nc_result random_key(uint64_t *key) {
    if (getrandom(key, sizeof *key, 0) == sizeof *key) return NC_OK;
    return fail(NC_SYSTEM_ERROR, "cannot make a unique id: %s", strerror(errno));
}

enum { RENDEZVOUS_AT = sizeof NAME_PREFIX + 16, RENDEZVOUS_ROOM = sizeof(nc_id) - RENDEZVOUS_AT };

static nc_result make_rendezvous(char text[RENDEZVOUS_ROOM]) {
    char host[INET6_ADDRSTRLEN] = "127.0.0.1";
    setting_value chosen = setting("COMMSVC_INTERFACE"), for_nccl = setting("NCCL_SOCKET_IFNAME");
    uint64_t secret[2];
    TRY(random_key(&secret[0]));
    TRY(random_key(&secret[1]));
    /* The join refuses a wrong COMMSVC_INTERFACE. NCCL's own setting counts if it is just one name. */
    if (!own_address(*chosen.text ? chosen.text : for_nccl.text, host)) own_address(NULL, host);
    snprintf(text, RENDEZVOUS_ROOM, "%016" PRIx64 "%016" PRIx64 "@%s", secret[0], secret[1], host);
    return NC_OK;
}

nc_result ncclGetUniqueId(nc_id *id) {
    uint64_t key = 0;
    TRY(need(id, "the unique id"));
    memset(id, 0, sizeof *id);
    /* With this setting each rank may make the id for itself, which then cannot bring a secret. */
    setting_value comm_id = setting("NCCL_COMM_ID"), secret = setting("COMMSVC_SECRET");
    const char *agreed = comm_id.text;
    if (!*agreed) {
        TRY(random_key(&key));
        TRY(make_rendezvous(id->bytes + RENDEZVOUS_AT));
    } else if (*secret.text && strchr(agreed, ':') &&
               snprintf(id->bytes + RENDEZVOUS_AT, RENDEZVOUS_ROOM, "%s", agreed) >= RENDEZVOUS_ROOM) {
        return fail(NC_BAD_ARGUMENT, "NCCL_COMM_ID is longer than %d bytes", RENDEZVOUS_ROOM - 1);
    }
    for (; *agreed; agreed++) key = mix(key, (unsigned char)*agreed);
    strcpy(id->bytes, name_of(key).text);
    return NC_OK;
}

static nc_result read_id(nc_id id, comm *c) {
    id.bytes[sizeof id.bytes - 1] = 0;
    c->key = strtoull(id.bytes + strlen(NAME_PREFIX), NULL, 16);
    strcpy(c->rendezvous, id.bytes + RENDEZVOUS_AT);
    if (!strcmp(id.bytes, name_of(c->key).text)) return NC_OK;
    return fail(NC_BAD_ARGUMENT, "the unique id is not from commsvc's ncclGetUniqueId: did it reach this rank, and do all ranks use commsvc?");
}

static nc_result read_config(const nc_config *config, comm *c) {
    if (config) {
        if (config->size < offsetof(nc_config, tuning) || config->magic != NC_CONFIG_MAGIC)
            return fail(NC_BAD_ARGUMENT, "the configuration does not start from NCCL_CONFIG_INITIALIZER");
        if (config->blocking != NC_UNSET && config->blocking != 0 && config->blocking != 1)
            return fail(NC_BAD_ARGUMENT, "the configuration's `blocking` is %d, not 0 or 1", config->blocking);
        c->blocking = config->blocking != 0;
        if (config->size >= sizeof *config && config->version >= NC_NAMES_SINCE && config->name)
            snprintf(c->name, sizeof c->name, "%s", config->name);
    }
    c->order.spans_graphs = true;
    TRY(read_switch("NCCL_GRAPH_MIXING_SUPPORT", &c->order.spans_graphs));
    return read_switch("NCCL_COMM_BLOCKING", &c->blocking);
}

/* Joins with the rank, size and GPU of `c`, and tells an abort which join that is. */
static nc_result join_as(job *j, const comm *c, uint64_t key, const char *rendezvous, commsvc_comm_t *out) {
    commsvc_config_t config = COMMSVC_CONFIG_INIT;
    config.timeout = COMMSVC_NO_DEFAULT_TIMEOUT;
    config.device = c->gpu.ordinal;
    config.rendezvous = rendezvous;
    pthread_mutex_lock(&state_lock);
    j->on->joining = key;
    if (j->made) j->made->joining = key;
    pthread_mutex_unlock(&state_lock);
    return SERVICE(comm_join, name_of(key).text, c->rank, c->size, &config, out);
}

static nc_result adopt(comm *c, commsvc_comm_t service) {
    int action;
    c->service = service;
    /* An error that a call returns may be dropped, or become an exception whose handler saves a checkpoint. */
    TRY(SERVICE(comm_get_on_failure, service, &action));
    if (action == COMMSVC_FAILURE_HOLD) TRY(SERVICE(comm_set_on_failure, service, COMMSVC_FAILURE_HOLD_UNTIL_FREE));
    TRY(SERVICE(comm_rank, service, &c->rank));
    TRY(SERVICE(comm_size, service, &c->size));
    return *c->name ? SERVICE(comm_set_name, service, c->name) : NC_OK;
}

static nc_result run_join(job *j) {
    commsvc_comm_t service;
    TRY(join_as(j, j->made, j->made->key, j->made->rendezvous, &service));
    return adopt(j->made, service);
}

/* Makes the communicator, and has `j` form it. Its handle is out before that, so that another thread
 * can abort it. Only a call that waits and fails takes the handle back. */
static nc_result create(const comm *model, job j, nc_comm *out) {
    TRY(comm_new(model, &j.made));
    *out = j.made->handle;
    if (!j.on) j.on = j.made;
    nc_result result = job_submit(&j);
    if (result != NC_OK && result != NC_IN_PROGRESS) {
        comm_unlist(j.made);
        *out = NULL;
    }
    comm_release(j.made);
    return result;
}

static nc_result check_size(int size) {
    if (size >= 1 && size <= MOST_RANKS) return NC_OK;
    return fail(NC_BAD_ARGUMENT, "a communicator has 1 to %d ranks, not %d", MOST_RANKS, size);
}

static nc_result init(nc_comm *out, int size, int rank, int id_count, const nc_id ids[], const nc_config *config) {
    comm model = {.blocking = true, .rank = rank, .size = size};
    TRY(need(out, "the place for the communicator"));
    *out = NULL;
    TRY(check_size(size));
    if (rank < 0 || rank >= size) return fail(NC_BAD_ARGUMENT, "rank %d is not one of the ranks 0 to %d", rank, size - 1);
    if (id_count < 1 || id_count > size) return fail(NC_BAD_ARGUMENT, "%d ranks take 1 to %d unique ids, not %d", size, size, id_count);
    TRY(need(ids, "the list of unique ids"));
    TRY(read_id(ids[0], &model));
    TRY(read_config(config, &model));
    TRY(current_gpu(&model.gpu));
    return create(&model, (job){.run = run_join}, out);
}

nc_result ncclCommInitRank(nc_comm *out, int size, nc_id id, int rank) {
    return group_note(init(out, size, rank, 1, &id, NULL));
}

nc_result ncclCommInitRankConfig(nc_comm *out, int size, nc_id id, int rank, const nc_config *config) {
    return group_note(init(out, size, rank, 1, &id, config));
}

nc_result ncclCommInitRankScalable(nc_comm *out, int size, int rank, int id_count, const nc_id ids[], const nc_config *config) {
    return group_note(init(out, size, rank, id_count, ids, config));
}

static nc_result init_each(nc_comm out[], int size, const int devices[]) {
    comm model = {.blocking = true, .size = size};
    TRY(random_key(&model.key));
    for (model.rank = 0; model.rank < size; model.rank++) {
        TRY(gpu_at(devices ? devices[model.rank] : model.rank, &model.gpu));
        TRY(create(&model, (job){.run = run_join}, &out[model.rank]));
    }
    return NC_OK;
}

nc_result ncclCommInitAll(nc_comm out[], int size, const int devices[]) {
    TRY(group_note(need(out, "the place for the communicators")));
    TRY(group_note(check_size(size)));
    for (int i = 0; i < size; i++) out[i] = NULL;
    verdict first = {0};
    ncclGroupStart();
    keep(&first, group_note(init_each(out, size, devices)));
    keep(&first, ncclGroupEnd());
    for (int i = 0; i < size && first.result != NC_OK; i++) {
        ncclCommAbort(out[i]);
        out[i] = NULL;
    }
    return repeat(&first);
}

/* ---- Children ---- */

static nc_result inherit(const comm *parent, const nc_config *config, comm *child) {
    *child = (comm){.gpu = parent->gpu, .blocking = parent->blocking};
    return read_config(config, child);
}

static nc_result run_split(job *j) {
    comm *parent = j->on;
    commsvc_comm_t from = parent->service, service;
    pthread_mutex_lock(&state_lock);
    bool revoked = parent->revoked;
    pthread_mutex_unlock(&state_lock);

    /* A revoked communicator can no longer carry the colors, so its ranks meet afresh. */
    if (revoked) {
        char rendezvous[COMMSVC_MAX_RENDEZVOUS];
        TRY(SERVICE(comm_rendezvous, from, 0, rendezvous, sizeof rendezvous));
        TRY(join_as(j, parent, mix(parent->key, BY_REJOIN), rendezvous, &from));
    }
    nc_result result = SERVICE(comm_split, from, j->made ? j->color : COMMSVC_UNDEFINED, j->key, &service);
    if (revoked) lib.commsvc_comm_free(&from);
    return result == NC_OK && j->made ? adopt(j->made, service) : result;
}

static nc_result split(comm *parent, int color, int key, nc_comm *out, const nc_config *config) {
    comm model;
    if (color < NC_NO_COLOR) return fail(NC_BAD_ARGUMENT, "color %d is neither 0 or more, nor NCCL_SPLIT_NOCOLOR", color);
    TRY(inherit(parent, config, &model));
    pthread_mutex_lock(&state_lock);
    model.key = mix(mix(mix(parent->key, BY_SPLIT), parent->splits++), (uint64_t)color);
    pthread_mutex_unlock(&state_lock);
    model.splitting = parent;
    job j = {.run = run_split, .on = parent, .color = color, .key = key};
    return color == NC_NO_COLOR ? job_submit(&j) : create(&model, j, out);
}

/* The ranks that remain meet under a new name, so it does not matter what has become of the others. */
static nc_result shrink(comm *parent, const int excluded[], int count, nc_comm *out, const nc_config *config, int flags) {
    comm model;
    bool gone[MOST_RANKS] = {false};
    if (flags & ~NC_SHRINK_ABORTS) return fail(NC_BAD_ARGUMENT, "%#x is not NCCL_SHRINK_DEFAULT or NCCL_SHRINK_ABORT", (unsigned)flags);
    if (count < 1) return fail(NC_BAD_ARGUMENT, "a shrink excludes 1 or more ranks, not %d", count);
    TRY(need(excluded, "the list of excluded ranks"));
    for (int i = 0; i < count; i++) {
        if (excluded[i] < 0 || excluded[i] >= parent->size)
            return fail(NC_BAD_ARGUMENT, "the excluded rank %d is not one of the ranks 0 to %d", excluded[i], parent->size - 1);
        gone[excluded[i]] = true;
    }
    if (gone[parent->rank]) return fail(NC_BAD_ARGUMENT, "rank %d is excluded, so it must not call ncclCommShrink", parent->rank);
    TRY(inherit(parent, config, &model));

    model.key = mix(parent->key, BY_SHRINK);
    for (int rank = 0; rank < parent->size; rank++) {
        if (rank == parent->rank) model.rank = model.size;
        if (gone[rank]) model.key = mix(model.key, (uint64_t)rank);
        else if (model.size++ == 0) TRY(SERVICE(comm_rendezvous, parent->service, rank, model.rendezvous, sizeof model.rendezvous));
    }
    if (flags & NC_SHRINK_ABORTS) comm_revoke(parent);
    else comm_acknowledge(parent);
    return create(&model, (job){.run = run_join, .on = parent}, out);
}

static nc_result acquire_parent(nc_comm handle, nc_comm *out, comm **parent) {
    TRY(need(out, "the place for the communicator"));
    *out = NULL;
    return comm_acquire(handle, SETTLED, parent);
}

nc_result ncclCommSplit(nc_comm handle, int color, int key, nc_comm *out, const nc_config *config) {
    comm *parent;
    TRY(group_note(acquire_parent(handle, out, &parent)));
    nc_result result = split(parent, color, key, out, config);
    comm_release(parent);
    return group_note(result);
}

nc_result ncclCommShrink(nc_comm handle, const int excluded[], int count, nc_comm *out, const nc_config *config, int flags) {
    comm *parent;
    TRY(group_note(acquire_parent(handle, out, &parent)));
    nc_result result = shrink(parent, excluded, count, out, config, flags);
    comm_release(parent);
    return group_note(result);
}
