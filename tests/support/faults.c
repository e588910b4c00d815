#include "faults.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

static int refuse(int cause) {
    errno = cause;
    return -1;
}

static bool fails(faults *plan) {
    int64_t call = ++plan->count;
    if (call == plan->failing_call && plan->kills)
        (void)raise(SIGKILL);
    return call == plan->failing_call || (plan->keep_failing && call > plan->failing_call);
}

static int faulty_open(void *context, const char *path, int flags, mode_t mode) {
    faults *plan = context;
    if (fails(plan))
        return refuse(ENOSPC);
    if (plan->refuse_tmpfile && (flags & O_TMPFILE) == O_TMPFILE)
        return refuse(EOPNOTSUPP);
    if (!plan->refuse_direct_open || !(flags & O_DIRECT))
        return open(path, flags, mode);
    close(open(path, flags & ~O_DIRECT, mode)); // Linux makes the file before it refuses
    return refuse(EINVAL);
}

// Returns how much to move, or -1.
static ssize_t allow(faults *plan, int descriptor, size_t bytes) {
    if (fails(plan))
        return refuse(ENOSPC);
    if (plan->refuse_direct_transfer && fcntl(descriptor, F_GETFL) & O_DIRECT)
        return refuse(EINVAL);
    if (plan->stutter && plan->count % 3 == 0)
        return refuse(EINTR);
    return plan->stutter && bytes > IO_ALIGNMENT ? IO_ALIGNMENT : (ssize_t)bytes;
}

static ssize_t faulty_pread(void *context, int descriptor, void *data, size_t bytes, off_t offset) {
    ssize_t allowed = allow(context, descriptor, bytes);
    return allowed < 0 ? -1 : pread(descriptor, data, (size_t)allowed, offset);
}

static ssize_t faulty_pwrite(void *context, int descriptor, const void *data, size_t bytes,
                             off_t offset) {
    ssize_t allowed = allow(context, descriptor, bytes);
    return allowed < 0 ? -1 : pwrite(descriptor, data, (size_t)allowed, offset);
}

static int faulty_fallocate(void *context, int descriptor, int mode, off_t offset, off_t bytes) {
    faults *plan = context;
    if (fails(plan))
        return refuse(ENOSPC);
    return plan->refuse_fallocate ? refuse(EOPNOTSUPP) : fallocate(descriptor, mode, offset, bytes);
}

// Tests sync thousands of times, and none of them cuts the power.
static int faulty_fsync(void *context, int descriptor) {
    (void)descriptor;
    return fails(context) ? refuse(ENOSPC) : 0;
}

static int faulty_rename(void *context, const char *from, const char *to) {
    return fails(context) ? refuse(ENOSPC) : rename(from, to);
}

io_calls faulty_calls(faults *plan) {
    return (io_calls){plan,         faulty_open,  faulty_pread, faulty_pwrite, faulty_fallocate,
                      faulty_fsync, faulty_rename};
}
