// Every op, compiled for the level that includes this file.
#pragma once

#include "backend/cpu/ops/attention.h"
#include "backend/cpu/ops/attention_backward.h"
#include "backend/cpu/ops/bounds.h"
#include "backend/cpu/ops/convolution.h"
#include "backend/cpu/ops/delta_rule.h"
#include "backend/cpu/ops/loss.h"
#include "backend/cpu/ops/matmul.h"
#include "backend/cpu/ops/norm.h"
#include "backend/cpu/ops/optimizer.h"
#include "backend/cpu/ops/optimizer_packed.h"
#include "backend/cpu/ops/pointwise.h"
#include "backend/cpu/ops/product_weight.h"
#include "backend/cpu/ops/rows.h"
#include "backend/cpu/ops/selection.h"

static const backend_ops OPS = {
    .upload = op_copy,
    .download = op_copy,
    .zero = op_zero,
    .convert = op_convert,
    .scale = op_scale,
    .add = op_add,
    .scale_runs = op_scale_runs,
    .dot_runs = op_dot_runs,
    .gather_rows = op_gather_rows,
    .scatter_add_rows = op_scatter_add_rows,
    .sum_rows = op_sum_rows,
    .sum_squares = op_sum_squares,
    .matmul = op_matmul,
    .matmul_weight = op_matmul_weight,
    .matmul_group = op_matmul_group,
    .quantize = op_quantize,
    .norm = op_norm,
    .norm_backward = op_norm_backward,
    .activate = op_activate,
    .activate_backward = op_activate_backward,
    .swiglu = op_swiglu,
    .swiglu_backward = op_swiglu_backward,
    .soft_cap = op_soft_cap,
    .soft_cap_backward = op_soft_cap_backward,
    .rotate = op_rotate,
    .dropout = op_dropout,
    .attend_begin = op_attend_begin,
    .attend = op_attend,
    .attend_end = op_attend_end,
    .attend_backward = op_attend_backward,
    .attend_sinks = op_attend_sinks,
    .attend_sinks_backward = op_attend_sinks_backward,
    .choose_groups = op_choose_groups,
    .transpose = op_transpose,
    .convolve = op_convolve,
    .convolve_backward = op_convolve_backward,
    .delta_rule = op_delta_rule,
    .delta_rule_backward = op_delta_rule_backward,
    .loss_scan = op_loss_scan,
    .loss_backward = op_loss_backward,
    .master_store = op_master_store,
    .master_load = op_master_load,
    .adam = op_adam,
    .adam_mirrored = op_adam_mirrored,
    .adam_packed = op_adam_packed,
};
