// The bytes of each tensor of an export: as they are, or with an adapter's factors merged in.
#pragma once

#include "formats/export.h"
#include "loading/loaded_model.h"

typedef struct {
    loaded_model *loaded;
    exporter *output; // NULL except on rank 0
    bool merges;
    float *room;           // of export_merging_bytes if it merges, else of loaded_reordering_bytes
    int64_t reading_bytes; // for the buffers of a kept tensor
} export_flow;

int64_t export_merging_bytes(const loaded_model *loaded);
// All ranks call this together.
bool export_flow_parameter(const export_flow *self, parameter *weight, dtype type,
                           osp_error *error);
// `type` is that of a tensor which has to be dequantized.
bool export_flow_kept(const export_flow *self, const kept_tensor *each, dtype type,
                      osp_error *error);
