// The transport over MPI. Each engine has a communicator of its own.
#include "comm/transport.h"
#include "base/exit.h"

#include <assert.h>
#include <limits.h>
#include <mpi.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    transport base;
    MPI_Comm all;
    int failure;
    int started[TRANSPORT_CHANNELS];
    MPI_Request requests[]; // two for each rank, in each channel
} mpi_transport;

// MPI can start only once in a process, so it outlives the engines. A transport that has failed
// counts as open for good: see end_mpi.
static atomic_int open_transports;

static mpi_transport *of(transport *base) {
    return (mpi_transport *)base;
}

static MPI_Request *channel_requests(mpi_transport *self, int channel) {
    return self->requests + (size_t)channel * 2 * (size_t)self->base.ranks;
}

// NULL after a failure.
static MPI_Request *next_request(transport *base, int channel, int64_t bytes) {
    mpi_transport *self = of(base);
    assert(bytes <= INT_MAX && (self->failure || self->started[channel] < 2 * base->ranks));
    return self->failure ? NULL : channel_requests(self, channel) + self->started[channel]++;
}

static void start_send(transport *base, int channel, int peer, int tag, const void *data,
                       int64_t bytes) {
    MPI_Request *request = next_request(base, channel, bytes);
    if (request)
        of(base)->failure =
            MPI_Isend(data, (int)bytes, MPI_BYTE, peer, tag, of(base)->all, request);
}

static void start_receive(transport *base, int channel, int peer, int tag, void *data,
                          int64_t bytes) {
    MPI_Request *request = next_request(base, channel, bytes);
    if (request)
        of(base)->failure =
            MPI_Irecv(data, (int)bytes, MPI_BYTE, peer, tag, of(base)->all, request);
}

static void start_broadcast(transport *base, int channel, int root, void *data, int64_t bytes) {
    MPI_Request *request = next_request(base, channel, bytes);
    if (request)
        of(base)->failure = MPI_Ibcast(data, (int)bytes, MPI_BYTE, root, of(base)->all, request);
}

static void start_all_gather(transport *base, int channel, const void *mine, void *all,
                             int64_t bytes) {
    MPI_Request *request = next_request(base, channel, bytes);
    if (request)
        of(base)->failure = MPI_Iallgather(mine, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE,
                                           of(base)->all, request);
}

static bool is_done(transport *base, int channel) {
    mpi_transport *self = of(base);
    int done = 1;
    if (!self->failure)
        self->failure = MPI_Testall(self->started[channel], channel_requests(self, channel), &done,
                                    MPI_STATUSES_IGNORE);
    if (done)
        self->started[channel] = 0;
    return done || self->failure;
}

static bool has_message(transport *base, int tag) {
    mpi_transport *self = of(base);
    int found = 0;
    if (!self->failure)
        self->failure = MPI_Iprobe(MPI_ANY_SOURCE, tag, self->all, &found, MPI_STATUS_IGNORE);
    return found || self->failure;
}

static bool check(transport *base, osp_error *error) {
    char text[MPI_MAX_ERROR_STRING] = "";
    if (!of(base)->failure)
        return true;
    MPI_Error_string(of(base)->failure, text, &(int){0});
    return FAIL(error, OSP_ERROR_SYSTEM, "rank %d lost touch with the others: %s", base->rank,
                text);
}

static void close_transport(transport *base) {
    int ended;
    MPI_Finalized(&ended);
    if (!of(base)->failure) {
        if (!ended)
            MPI_Comm_free(&of(base)->all);
        open_transports--;
    }
    free(base);
}

// Ending MPI waits for all ranks. A process that fails in the middle of a job must not, since they
// are waiting for it; the launcher then ends them.
static void end_mpi(int status, void *unused) {
    int ended;
    (void)unused;
    MPI_Finalized(&ended);
    if (!ended && (!status || !open_transports))
        MPI_Finalize();
}

static bool start_mpi(osp_error *error) {
    int started, ended;
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    if (ended)
        return FAIL(error, OSP_ERROR_USAGE, "MPI has been finalized in this process");
    if (started)
        return true;
    if (MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &(int){0}))
        return FAIL(error, OSP_ERROR_SYSTEM, "cannot start MPI");
    return at_exit_with_status(end_mpi, NULL) || FAIL_MEMORY(error);
}

static int first_rank_on_host(const mpi_transport *self) {
    MPI_Comm host;
    int first = self->base.rank;
    MPI_Comm_split_type(self->all, MPI_COMM_TYPE_SHARED, first, MPI_INFO_NULL, &host);
    MPI_Bcast(&first, 1, MPI_INT, 0, host);
    MPI_Comm_free(&host);
    return first;
}

__attribute__((visibility("default"))) transport_open overspill_mpi_open;

transport *overspill_mpi_open(const char *version, osp_error *error) {
    if (strcmp(version, OVERSPILL_VERSION) != 0) {
        error_set(error, OSP_ERROR_SYSTEM, "the MPI module is of version %s, and Overspill of %s",
                  OVERSPILL_VERSION, version);
        return NULL;
    }
    if (!start_mpi(error))
        return NULL;
    int rank, ranks;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    open_transports++;
    mpi_transport *self =
        calloc(1, sizeof *self + (size_t)ranks * 2 * TRANSPORT_CHANNELS * sizeof(MPI_Request));
    if (!self) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    self->base = (transport){.rank = rank,
                             .ranks = ranks,
                             .send = start_send,
                             .receive = start_receive,
                             .broadcast = start_broadcast,
                             .all_gather = start_all_gather,
                             .is_done = is_done,
                             .has_message = has_message,
                             .check = check,
                             .close = close_transport};
    MPI_Comm_dup(MPI_COMM_WORLD, &self->all);
    self->base.host = first_rank_on_host(self);
    MPI_Comm_set_errhandler(self->all, MPI_ERRORS_RETURN);
    return &self->base;
}
