#pragma once

#include "comm/comm.h"
#include "comm/transport.h"

enum { WAITING_CHANNEL = COMM_CHANNELS }; // of messages that are waited for at once
enum { TAG_DATA, TAG_ALARM };

// What a rank brings to a meeting.
typedef struct {
    uint64_t topic;
    int32_t status, host;
    bool raised_alarm, closing;
    rank_note note;
} attendance;

struct comm {
    transport *link; // NULL where the other ranks are pretended
    int rank, ranks;
    int64_t sent_bytes;
    bool raised_alarm, alarmed;
    bool closed;       // by some rank
    osp_error failure; // of a meeting, until this rank concludes
    attendance present[];
};
