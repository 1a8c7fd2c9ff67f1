/* Unique ids, and the calls that make a communicator from one. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "layer.h"

/* An id is the name of a join, a 0, and its rendezvous. So making one needs no sidecar and no Go runtime. */
#define NAME_PREFIX "nccl-"

join_name name_of(uint64_t key) {
    join_name name;
    snprintf(name.text, sizeof name.text, NAME_PREFIX "%016" PRIx64, key);
    return name;
}

uint64_t mix(uint64_t key, uint64_t value) {
    key = (key ^ key >> 29) * 0x9e3779b97f4a7c15u + value + 1;
    return (key ^ key >> 32) * 0x9e3779b97f4a7c15u;
}

static nc_result random_key(uint64_t *key) {
    if (getrandom(key, sizeof *key, 0) == sizeof *key) return NC_OK;
    return fail(NC_SYSTEM_ERROR, "cannot make a unique id: %s", strerror(errno));
}

enum { RENDEZVOUS_AT = sizeof NAME_PREFIX + 16, RENDEZVOUS_ROOM = sizeof(nc_id) - RENDEZVOUS_AT };

nc_result make_id(nc_id *id) {
    char host[INET6_ADDRSTRLEN];
    uint64_t key, secret[2];
    TRY(random_key(&key));
    TRY(random_key(&secret[0]));
    TRY(random_key(&secret[1]));
    choose_address(host);
    memset(id, 0, sizeof *id);
    strcpy(id->bytes, name_of(key).text);
    snprintf(id->bytes + RENDEZVOUS_AT, RENDEZVOUS_ROOM, "%016" PRIx64 "%016" PRIx64 "@%s", secret[0], secret[1], host);
    return NC_OK;
}

nc_result ncclGetUniqueId(nc_id *id) {
    uint64_t key = 0;
    TRY(need(id, "the unique id"));
    memset(id, 0, sizeof *id);
    /* With this setting each rank may make the id for itself, which then cannot bring a secret. */
    setting_value comm_id = setting("NCCL_COMM_ID"), secret = setting("COMMSVC_SECRET");
    const char *agreed = comm_id.text;
    if (!*agreed) return make_id(id);
    if (*secret.text && strchr(agreed, ':') && snprintf(id->bytes + RENDEZVOUS_AT, RENDEZVOUS_ROOM, "%s", agreed) >= RENDEZVOUS_ROOM)
        return fail(NC_BAD_ARGUMENT, "NCCL_COMM_ID is longer than %d bytes", RENDEZVOUS_ROOM - 1);
    for (; *agreed; agreed++) key = mix(key, (unsigned char)*agreed);
    strcpy(id->bytes, name_of(key).text);
    return NC_OK;
}

nc_result read_id(nc_id id, comm *c) {
    id.bytes[sizeof id.bytes - 1] = 0;
    c->key = strtoull(id.bytes + strlen(NAME_PREFIX), NULL, 16);
    strcpy(c->rendezvous, id.bytes + RENDEZVOUS_AT);
    if (!strcmp(id.bytes, name_of(c->key).text)) return NC_OK;
    return fail(NC_BAD_ARGUMENT, "the unique id is not from commsvc's ncclGetUniqueId: did it reach this rank, and do all ranks use commsvc?");
}

nc_result read_config(const nc_config *config, comm *c) {
    if (config) {
        if (config->size < offsetof(nc_config, tuning) || config->magic != NC_CONFIG_MAGIC)
            return fail(NC_BAD_ARGUMENT, "the configuration does not start from NCCL_CONFIG_INITIALIZER");
        if (config->blocking != NC_UNSET && config->blocking != 0 && config->blocking != 1)
            return fail(NC_BAD_ARGUMENT, "the configuration's `blocking` is %d, not 0 or 1", config->blocking);
        c->blocking = config->blocking != 0;
        if (config->size >= offsetof(nc_config, more_tuning) && config->version >= NC_NAMES_SINCE && config->name)
            snprintf(c->name, sizeof c->name, "%s", config->name);
        bool tells_usage = config->size >= sizeof *config && config->version >= NC_GRAPH_USAGE_SINCE && config->graph_usage != NC_UNSET;
        c->order.spans_graphs = !tells_usage || config->graph_usage >= NC_GRAPHS_MIX;
    }
    TRY(read_switch("NCCL_GRAPH_MIXING_SUPPORT", &c->order.spans_graphs));
    return read_switch("NCCL_COMM_BLOCKING", &c->blocking);
}

nc_result join_as(job *j, const comm *c, uint64_t key, const char *rendezvous, commsvc_comm_t *out) {
    commsvc_config_t config = COMMSVC_CONFIG_INIT;
    char by_size[COMMSVC_MAX_NAME];
    name_by_size(c->size, by_size);
    config.name = *c->name ? c->name : by_size;
    config.timeout = COMMSVC_NO_DEFAULT_TIMEOUT;
    config.device = c->gpu.ordinal;
    config.rendezvous = rendezvous;
    pthread_mutex_lock(&state_lock);
    j->on->joining = key;
    if (j->made) j->made->joining = key;
    pthread_mutex_unlock(&state_lock);
    return SERVICE(comm_join, name_of(key).text, c->rank, c->size, &config, out);
}

void note_forming_on(job *j, commsvc_comm_t service) {
    pthread_mutex_lock(&state_lock);
    j->on->forming_on = service;
    if (j->made) j->made->forming_on = service;
    pthread_mutex_unlock(&state_lock);
}

/* The ranks exchange their labels, and then go on with a duplicate, so that errors count only the program's operations. */
static nc_result name_and_duplicate(comm *c, commsvc_comm_t joined) {
    int labels[MOST_RANKS];
    char name[COMMSVC_MAX_NAME];
    TRY(SERVICE(comm_rank, joined, &c->rank));
    TRY(SERVICE(comm_size, joined, &c->size));
    TRY(SERVICE(allgather, &c->label, labels, 1, COMMSVC_INT32, joined, COMMSVC_BLOCKING));
    if (!name_by_labels(labels, c->size, name)) {
        name_by_size(c->size, name);
        c->label = c->rank;
    }
    /* The sidecar's log keeps the name that the duplicate derives. */
    const char *chosen = *c->name ? c->name : name;
    TRY(SERVICE(comm_set_name, joined, chosen));
    TRY(SERVICE(comm_dup, joined, &c->service));
    return SERVICE(comm_set_name, c->service, chosen);
}

nc_result adopt(job *j, commsvc_comm_t joined) {
    comm *c = j->made;
    int action;
    note_forming_on(j, joined);
    nc_result result = name_and_duplicate(c, joined);
    lib.commsvc_comm_free(&joined);
    TRY(result);
    /* An error that a call returns may be dropped, or become an exception whose handler saves a checkpoint. */
    TRY(SERVICE(comm_get_on_failure, c->service, &action));
    return action == COMMSVC_FAILURE_HOLD ? SERVICE(comm_set_on_failure, c->service, COMMSVC_FAILURE_HOLD_UNTIL_FREE) : NC_OK;
}

nc_result run_join(job *j) {
    commsvc_comm_t joined;
    TRY(join_as(j, j->made, j->made->key, j->made->rendezvous, &joined));
    return adopt(j, joined);
}

/* The handle is out before the communicator has formed, so that another thread can abort it.
 * Only a call that waits and fails takes the handle back. */
nc_result create(const comm *model, job j, nc_comm *out) {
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

nc_result check_size(int size) {
    if (size >= 1 && size <= MOST_RANKS) return NC_OK;
    return fail(NC_BAD_ARGUMENT, "a communicator has 1 to %d ranks, not %d", MOST_RANKS, size);
}

nc_result init(nc_comm *out, int size, int rank, int id_count, const nc_id ids[], const nc_config *config) {
    comm model = {.blocking = true, .order.spans_graphs = true, .rank = rank, .size = size, .label = launcher_rank()};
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
    comm model = {.order.spans_graphs = true, .size = size, .label = NO_LABEL};
    TRY(read_config(NULL, &model));
    model.blocking = true;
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
