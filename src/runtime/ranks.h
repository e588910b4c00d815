// The steps of runtime_open that other ranks take part in.
#pragma once

#include "runtime/runtime.h"

// Joins the other ranks, if there are any, and cuts `here` down to this rank's share of the host.
bool runtime_join_ranks(runtime *self, machine *here, osp_error *error);
// All ranks carry out one plan, so each takes the limits of the one that has least.
bool runtime_agree_on_limits(runtime *self, osp_error *error);
