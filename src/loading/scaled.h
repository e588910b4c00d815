// Safetensors weights whose scales are tensors of their own:
//
//   FP8     NAME, with NAME_scale_inv for each block; or a table with one NAME_scale
//   MXFP4   gpt-oss's NAME_blocks and NAME_scales, which hold each expert as [outputs, inputs]
#pragma once

#include "loading/source.h"

// source_bind_stored, for a model whose config may say that it is quantized.
bool scaled_bind(model_source *self, const quantization_config *config, weight_files from,
                 parameter *target, osp_error *error);
// For a tensor that no pass uses: finds its scales, if it is quantized, and marks them as used.
bool scaled_find_scales(model_source *self, const quantization_config *config, weight_files from,
                        const stored_tensor *codes, const stored_scales **found, osp_error *error);
// Whether a tensor of that name holds the scales of a weight, or of its inputs.
bool scaled_is_scale(const quantization_config *config, const char *name);
// For a dry run that has only the config: the source that a block's weight would have.
bool scaled_assume(model_source *self, const quantization_config *config, parameter *target,
                   osp_error *error);
