// Finding out whether a launcher started this process, and joining its job.
#include "base/module.h"
#include "base/sizes.h"
#include "comm/internal.h"

#include <stdlib.h>

// MPI's libraries and tables, and its buffers for each other rank.
#define MPI_BYTES (20 * MIB)
#define MPI_BYTES_PER_RANK (512 * KIB)

// Where ranks may not read each other's memory, as in many containers, each maps a segment of every
// other on its host. The figures above leave room for a few.
#define SEGMENT_BYTES (4 * MIB)
#define SEGMENTS_INCLUDED 4

enum { MOST_RANKS = 4096 };

typedef struct {
    long rank, ranks;
} launch;

// Reads the variables set by Open MPI's mpirun, MPICH's and Intel's mpiexec, and srun. sbatch
// starts no ranks.
static launch launch_of_process(void) {
    static const char *const names[][2] = {{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                           {"PMI_RANK", "PMI_SIZE"},
                                           {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}};
    for (int i = 0; i < COUNT_OF(names); i++) {
        const char *rank = getenv(names[i][0]), *ranks = getenv(names[i][1]);
        if (rank && ranks)
            return (launch){strtol(rank, NULL, 10), strtol(ranks, NULL, 10)};
    }
    return (launch){0};
}

// torchrun, deepspeed and accelerate start processes that MPI cannot join, even from within a task
// of srun. A script under mpirun may also set their variables, to what MPI says.
static bool refuse_torch_launcher(long mpi_ranks, osp_error *error) {
    const char *world = getenv("WORLD_SIZE");
    long ranks = world && getenv("RANK") ? strtol(world, NULL, 10) : 0;
    if (ranks <= 1 || ranks == mpi_ranks || (mpi_ranks > 1 && !getenv("LOCAL_RANK")))
        return true;
    return FAIL(error, OSP_ERROR_USAGE,
                "WORLD_SIZE is %ld, as under torchrun, deepspeed or accelerate, whose processes "
                "cannot join as ranks; start the job with mpirun -n %ld instead, or give --ranks 1 "
                "for each to work alone",
                ranks, ranks);
}

int comm_launched_rank(void) {
    return (int)launch_of_process().rank;
}

int comm_launched_ranks(void) {
    return (int)launch_of_process().ranks;
}

static transport *join(long launched, osp_error *error) {
    char path[PATH_MAX];
    transport_open *open = NULL;
    if (module_find("liboverspill-mpi.so", path)) // Open MPI's plug-ins need its symbols
        open = (transport_open *)module_entry(path, TRANSPORT_MODULE_ENTRY, true, error);
    else
        error_set(error, OSP_ERROR_USAGE, "there is no %s", path);
    if (!open) {
        error_prefix(error,
                     "%ld ranks were started, which needs a build with MPI (libopenmpi-dev), or "
                     "--ranks 1 for each to work alone",
                     launched);
        return NULL;
    }
    transport *link = open(OVERSPILL_VERSION, error);
    if (!link || link->ranks == launched)
        return link;
    error_set(error, OSP_ERROR_USAGE,
              "%ld ranks were started, but MPI sees %d; use the mpirun of the MPI that Overspill "
              "was built with, or srun --mpi=pmix",
              launched, link->ranks);
    link->close(link);
    return NULL;
}

bool comm_open(comm **self, int64_t ranks, bool pretend, osp_error *error) {
    long launched = launch_of_process().ranks;
    *self = NULL;
    if (ranks != 1 && !refuse_torch_launcher(launched, error))
        return false;
    if (max64(ranks, launched) > MOST_RANKS && ranks != 1)
        return FAIL(error, OSP_ERROR_USAGE, "a job can have %d ranks at most", MOST_RANKS);
    if (ranks == 1 || (!ranks && launched <= 1))
        return true;
    if (ranks && ranks != launched && !(pretend && launched <= 1))
        return FAIL(error, OSP_ERROR_USAGE,
                    "--ranks is %lld, but %ld %s started; add --dry-run to see the plan, or start "
                    "the job with mpirun -n %lld",
                    (long long)ranks, launched > 1 ? launched : 1, launched <= 1 ? "was" : "were",
                    (long long)ranks);
    transport *link = NULL;
    if (launched > 1 && !(link = join(launched, error)))
        return false;
    ranks = link ? link->ranks : ranks;
    if (!(*self = calloc(1, sizeof **self + (size_t)ranks * sizeof(attendance)))) {
        if (link)
            link->close(link);
        return FAIL_MEMORY(error);
    }
    **self = (comm){.link = link, .rank = link ? link->rank : 0, .ranks = (int)ranks};
    return true;
}

int comm_rank(const comm *self) {
    return self ? self->rank : 0;
}

int comm_ranks(const comm *self) {
    return self ? self->ranks : 1;
}

int64_t comm_memory_bytes(const comm *self) {
    if (!self)
        return 0;
    int64_t segments = -SEGMENTS_INCLUDED;
    for (int rank = 0; rank < self->ranks; rank++)
        segments += comm_is_on_this_host(self, rank);
    return MPI_BYTES + self->ranks * MPI_BYTES_PER_RANK + max64(segments, 0) * SEGMENT_BYTES;
}

bool comm_is_in_touch(const comm *self) {
    return !self || !self->link || self->link->check(self->link, &(osp_error){0});
}

int64_t comm_sent_bytes(const comm *self) {
    return self ? self->sent_bytes : 0;
}
