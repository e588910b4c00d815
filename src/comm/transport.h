// What the MPI module offers: messages that start now and are waited for later.
//
// Messages are started in a channel, up to two for each rank, and the channel is then polled until
// all are done. Failure is sticky: later calls do nothing, channels are done at once, and `check`
// reports the cause.
#pragma once

#include "base/error.h"

enum { TRANSPORT_CHANNELS = 8 };

typedef struct transport transport;
struct transport {
    int rank, ranks;
    int host; // the lowest rank that shares this one's memory

    // Between two ranks, messages with one tag arrive in order. One may be shorter than expected.
    void (*send)(transport *, int channel, int peer, int tag, const void *data, int64_t bytes);
    void (*receive)(transport *, int channel, int peer, int tag, void *data, int64_t bytes);
    void (*broadcast)(transport *, int channel, int root, void *data, int64_t bytes);
    void (*all_gather)(transport *, int channel, const void *mine, void *all, int64_t bytes);
    bool (*is_done)(transport *, int channel);
    bool (*has_message)(transport *, int tag);
    bool (*check)(transport *, osp_error *error);
    void (*close)(transport *);
};

// The one symbol of the module. It comes from the same build as the library.
#define TRANSPORT_MODULE_ENTRY "overspill_mpi_open"
typedef transport *transport_open(const char *version, osp_error *error);
