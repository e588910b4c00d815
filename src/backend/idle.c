#include "backend/backend.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN(misc-unused-parameters, readability-non-const-parameter)
// clang-format off
static void skip_upload(backend *self, void *to, const void *host_from, int64_t bytes) {}
static void skip_download(backend *self, void *host_to, const void *from, int64_t bytes) {}
static void skip_zero(backend *self, matrix to) {}
static void skip_convert(backend *self, matrix to, matrix from) {}
static void skip_scale(backend *self, matrix to, matrix from, float scale) {}
static void skip_add(backend *self, matrix to, matrix a, matrix b) {}
static void skip_scale_runs(backend *self, matrix to, matrix from, matrix factors) {}
static void skip_dot_runs(backend *self, matrix to, matrix a, matrix b) {}
static void skip_gather_rows(backend *self, matrix to, matrix from, const int32_t *index) {}
static void skip_scatter_add_rows(backend *self, matrix to, matrix from, const int32_t *index) {}
static void skip_sum_rows(backend *self, matrix to, matrix from) {}
static void skip_sum_squares(backend *self, double *total, matrix from, double sign) {}
static void skip_matmul(backend *self, matrix c, matrix a, matrix b, unsigned flags) {}
static void skip_matmul_weight(backend *self, matrix c, matrix a, weight_view b, unsigned flags) {}
static void skip_matmul_group(backend *self, const weight_product *host_products, int count) {}
static void skip_norm(backend *self, norm_form form, matrix y, matrix x, matrix weight,
                      matrix bias) {}
static void skip_norm_backward(backend *self, norm_form form, matrix gradient, matrix x,
                               matrix weight, matrix d_weight, matrix d_bias, float *scratch) {}
static void skip_activate(backend *self, activation function, matrix y, matrix x) {}
static void skip_activate_backward(backend *self, activation function, matrix dx, matrix dy,
                                   matrix x) {}
static void skip_swiglu(backend *self, swiglu_form form, matrix y, matrix x) {}
static void skip_swiglu_backward(backend *self, swiglu_form form, matrix x, matrix dy) {}
static void skip_soft_cap(backend *self, matrix x, float cap) {}
static void skip_soft_cap_backward(backend *self, matrix gradient, matrix y, float cap) {}
static void skip_rotate(backend *self, matrix x, int head_size, matrix frequencies, float scale,
                        const token_place *places, unsigned flags) {}
static void skip_dropout(backend *self, dropout_form form, matrix x, const token_place *places) {}
static void skip_attend_begin(backend *self, matrix sums, matrix stats) {}
static void skip_attend(backend *self, const attention_form *form, matrix sums, matrix stats,
                        matrix queries, const attention_span *host_spans, int64_t span_count) {}
static void skip_attend_end(backend *self, const attention_form *form, matrix out, matrix sums,
                            matrix stats) {}
static void skip_attend_backward(backend *self, const attention_form *form, matrix gradient,
                                 matrix d_out, matrix out, matrix stats, matrix queries,
                                 const attention_span *host_spans, int64_t span_count) {}
static void skip_attend_sinks(backend *self, matrix stats, matrix sinks) {}
static void skip_attend_sinks_backward(backend *self, matrix dots, matrix stats, matrix sinks) {}
static void skip_choose_groups(backend *self, key_choice choice, matrix scores, matrix dots,
                               int64_t first_group, int64_t position) {}
static void skip_transpose(backend *self, matrix to, matrix from) {}
static void skip_convolve(backend *self, matrix y, matrix x, matrix taps) {}
static void skip_convolve_backward(backend *self, matrix x, matrix dy, matrix taps, matrix d_taps) {}
static void skip_delta_rule(backend *self, const delta_form *form, matrix out, float *state,
                            matrix inputs, matrix gates) {}
static void skip_delta_rule_backward(backend *self, const delta_form *form, matrix d_inputs,
                                     delta_gradients sums, matrix d_out, matrix inputs,
                                     matrix gates, float *scratch) {}
static void skip_loss_scan(backend *self, loss_state *states, matrix logits, int64_t first_id,
                           const int32_t *targets) {}
static void skip_loss_backward(backend *self, matrix d_logits, matrix logits, int64_t first_id,
                               const int32_t *targets, const loss_state *states, float scale) {}
static void skip_master_store(backend *self, master to, matrix from) {}
static void skip_master_load(backend *self, matrix to, master from) {}
static void skip_adam(backend *self, const adam_step *step, master value, matrix first_moment,
                      matrix second_moment, matrix gradient) {}
static void skip_adam_packed(backend *self, const adam_step *step, master value, matrix moments,
                             matrix gradient) {}
// clang-format on
// NOLINTEND(misc-unused-parameters, readability-non-const-parameter)

const backend idle_backend = {
    .ops =
        {
            .upload = skip_upload,
            .download = skip_download,
            .zero = skip_zero,
            .convert = skip_convert,
            .scale = skip_scale,
            .add = skip_add,
            .scale_runs = skip_scale_runs,
            .dot_runs = skip_dot_runs,
            .gather_rows = skip_gather_rows,
            .scatter_add_rows = skip_scatter_add_rows,
            .sum_rows = skip_sum_rows,
            .sum_squares = skip_sum_squares,
            .matmul = skip_matmul,
            .matmul_weight = skip_matmul_weight,
            .matmul_group = skip_matmul_group,
            .norm = skip_norm,
            .norm_backward = skip_norm_backward,
            .activate = skip_activate,
            .activate_backward = skip_activate_backward,
            .swiglu = skip_swiglu,
            .swiglu_backward = skip_swiglu_backward,
            .soft_cap = skip_soft_cap,
            .soft_cap_backward = skip_soft_cap_backward,
            .rotate = skip_rotate,
            .dropout = skip_dropout,
            .attend_begin = skip_attend_begin,
            .attend = skip_attend,
            .attend_end = skip_attend_end,
            .attend_backward = skip_attend_backward,
            .attend_sinks = skip_attend_sinks,
            .attend_sinks_backward = skip_attend_sinks_backward,
            .choose_groups = skip_choose_groups,
            .transpose = skip_transpose,
            .convolve = skip_convolve,
            .convolve_backward = skip_convolve_backward,
            .delta_rule = skip_delta_rule,
            .delta_rule_backward = skip_delta_rule_backward,
            .loss_scan = skip_loss_scan,
            .loss_backward = skip_loss_backward,
            .master_store = skip_master_store,
            .master_load = skip_master_load,
            .adam = skip_adam,
            .adam_packed = skip_adam_packed,
        },
    .name = "idle",
};
