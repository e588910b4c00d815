// Moving data between ranks. Shares go straight from rank to rank, and the caller sums them, so the
// order of a sum is never MPI's choice.
#include "base/observer.h"
#include "comm/internal.h"

#include <math.h>
#include <sched.h>
#include <string.h>
#include <time.h>

// After this long, sleep instead of spinning: the rank being waited for may need this core.
#define SPIN_SECONDS 2e-3
#define LONGEST_NAP_SECONDS 1e-3

_Static_assert((int)WAITING_CHANNEL < (int)TRANSPORT_CHANNELS, "each channel has its requests");

void comm_wait(comm *self, int channel) {
    double start = monotonic_seconds();
    while (!self->link->is_done(self->link, channel)) {
        double waited = monotonic_seconds() - start;
        long nap_nanoseconds = (long)(1e9 * fmin(waited / 32, LONGEST_NAP_SECONDS));
        if (waited < SPIN_SECONDS)
            sched_yield();
        else
            nanosleep(&(struct timespec){.tv_nsec = nap_nanoseconds}, NULL);
    }
}

int comm_neighbor(const comm *self, int shift) {
    return (self->rank + shift + self->ranks) % self->ranks;
}

static void start_shift(comm *self, int channel, int shift, const void *out, int64_t out_bytes,
                        void *in, int64_t in_bytes) {
    transport *link = self->link;
    int64_t sent_bytes = self->alarmed ? 0 : out_bytes;
    if (in_bytes)
        link->receive(link, channel, comm_neighbor(self, -shift), TAG_DATA, in, in_bytes);
    if (out_bytes)
        link->send(link, channel, comm_neighbor(self, shift), TAG_DATA, out, sent_bytes);
    self->sent_bytes += sent_bytes;
}

void comm_start_gather(comm *self, int channel, void *whole, int64_t count, int64_t bytes) {
    portion own = share_of(count, self->rank, self->ranks);
    for (int shift = 1; shift < self->ranks; shift++) {
        portion other = share_of(count, comm_neighbor(self, -shift), self->ranks);
        start_shift(self, channel, shift, (char *)whole + own.first * bytes, own.count * bytes,
                    (char *)whole + other.first * bytes, other.count * bytes);
    }
}

void comm_start_scatter(comm *self, int channel, const void *whole, void *parts, int64_t count,
                        int64_t bytes) {
    portion own = share_of(count, self->rank, self->ranks);
    int64_t part_bytes = own.count * bytes;
    for (int shift = 1; shift < self->ranks; shift++) {
        portion other = share_of(count, comm_neighbor(self, shift), self->ranks);
        start_shift(self, channel, shift, (const char *)whole + other.first * bytes,
                    other.count * bytes, (char *)parts + comm_neighbor(self, -shift) * part_bytes,
                    part_bytes);
    }
    memcpy((char *)parts + self->rank * part_bytes, (const char *)whole + own.first * bytes,
           (size_t)part_bytes);
}

void comm_shift(comm *self, int shift, const void *out, int64_t out_bytes, void *in,
                int64_t in_bytes) {
    start_shift(self, WAITING_CHANNEL, shift, out, out_bytes, in, in_bytes);
    comm_wait(self, WAITING_CHANNEL);
}

void comm_broadcast(comm *self, int from, void *data, int64_t bytes) {
    if (!self || !self->link || !bytes)
        return;
    self->link->broadcast(self->link, WAITING_CHANNEL, from, data, bytes);
    self->sent_bytes += from == self->rank ? (self->ranks - 1) * bytes : 0;
    comm_wait(self, WAITING_CHANNEL);
}

void comm_send(comm *self, int from, int to, void *data, int64_t bytes) {
    if (from == to || (self->rank != from && self->rank != to))
        return;
    if (self->rank == from)
        self->link->send(self->link, WAITING_CHANNEL, to, TAG_DATA, data, bytes);
    else
        self->link->receive(self->link, WAITING_CHANNEL, from, TAG_DATA, data, bytes);
    self->sent_bytes += self->rank == from ? bytes : 0;
    comm_wait(self, WAITING_CHANNEL);
}
