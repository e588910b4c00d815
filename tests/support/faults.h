// An io_calls table that misbehaves on request.
#pragma once

#include "io/io.h"

typedef struct {
    _Atomic int64_t count; // of calls so far
    int64_t failing_call;  // this one, counted from 1, fails with ENOSPC
    bool keep_failing;     // and so does every later one, as after a crash
    bool kills;            // it ends the process instead
    bool stutter;          // transfers are interrupted and cut short in turn
    bool refuse_direct_open, refuse_direct_transfer, refuse_tmpfile, refuse_fallocate;
} faults;

// The table borrows `plan`.
io_calls faulty_calls(faults *plan);
