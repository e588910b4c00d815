// A back end: a kind of memory, and the ops that compute in it.
//
// Ops run in the order called and may return before they finish. Matrices and pointers are in the
// back end's memory unless named `host`; only a back end reads or writes through them. Rows are
// aligned to their element and no further. A matrix has any floating-point type unless its op says
// f32; arithmetic is in f32, and a result is rounded once, when it is stored. Ops allocate nothing.
//
// The order of every sum depends on the summed index alone: never on the other dimensions, on the
// thread count, or on where a caller split the work in the ways that each op allows.
#pragma once

#include "base/error.h"
#include "base/sizes.h"
#include "base/weight_view.h"

enum {
    ATTENTION_BLOCK = 64, // key positions
    LOSS_BLOCK = 32,      // vocabulary entries
    PACKED_BLOCK = 16,    // columns whose packed moments share their scales
    DELTA_BLOCK = 64,     // tokens between the states that the delta rule's backward pass keeps
    DELTA_LINES = 4,      // of a head's state, that are computed together
    DELTA_SIZE_LIMIT = 256,
};

enum {
    MATMUL_TRANSPOSE_A = 1,
    MATMUL_TRANSPOSE_B = 2,
    MATMUL_ACCUMULATE = 4, // the sums start from c, which is then f32
    MATMUL_UNPAIRED = 8,   // for a' b in one type: the summed index may be split at odd places too
    GROUP_LIMIT = 32,      // products in one call of matmul_group
};

enum {
    ROTATE_INVERSE = 1,
    ROTATE_INTERLEAVED = 2, // pair i is the columns (2i, 2i + 1)
};

// Where a token stands in its row.
typedef struct {
    int32_t position;
    int32_t frequency_set; // which row of rotary frequencies it turns by
    uint64_t random_key;   // of its seed, step, row and position
} token_place;

// y = (weight_offset + weight) * standardized(x) + bias, over each run of weight.columns columns.
typedef struct {
    bool centered; // LayerNorm; otherwise RMSNorm
    float epsilon, weight_offset;
} norm_form;

typedef enum {
    ACTIVATION_SILU,
    ACTIVATION_GELU,
    ACTIVATION_GELU_TANH,
    ACTIVATION_RELU,
    ACTIVATION_SIGMOID,
    ACTIVATION_ROOT_SIGMOID, // of sign(x) * sqrt(max(|x|, 1e-6)). On the CPU only
} activation;

// gpt-oss's: (u + 1) * g * sigmoid(alpha * g), where g = min(gate, limit), and u is up, clamped to
// the limit on both sides.
typedef struct {
    float alpha, limit;
    bool halves; // x is [gate | up]
} swiglu_form;

// Whether an element is dropped is a hash of its token's key, the site and its column (in
// attention, its head and key position). The others are scaled by 1 / (1 - probability).
typedef struct {
    float probability;
    uint64_t site;
} dropout_form;

// Sparse attention. Keys form groups of group_size positions, which divides ATTENTION_BLOCK. A
// query that has more whole groups than `groups` has columns sees only those in its row, and the
// unfinished one. They are f32 numbers, in rising order.
typedef struct {
    int group_size; // 0: every query sees all
    matrix groups;
} key_choice;

// Causal attention. Head h of a row is its columns from h * head_size, and uses key head
// h / (heads / key_heads).
typedef struct {
    int heads, key_heads, head_size; // head_size is at most 512, or 1024 on the CPU
    float scale;
    int window;          // a query sees this many positions, its own included; 0 for all
    const float *slopes; // ALiBi: adds slopes[h] * (key position - query position); or NULL
    dropout_form dropout;
    const token_place *places; // of the query rows
    float cap;                 // scaled scores go through soft_cap; 0 for none. On the CPU only
    int value_size;            // of a head's values and output; 0 for head_size. On the CPU only
    key_choice choice;         // not with a cap. On the CPU only
} attention_form;

static inline int attention_value_size(const attention_form *form) {
    return form->value_size ? form->value_size : form->head_size;
}

// Some queries at consecutive positions, and some keys of the same sequence.
typedef struct {
    int64_t first_query, queries; // rows
    int64_t query_position;       // of the first query
    int64_t key_position;         // of the first key; a multiple of ATTENTION_BLOCK
    matrix keys, values;
} attention_span;

// The gated delta rule. A value head has a state S, with a line for each column of its values, and
// uses key head h / (value_heads / key_heads). A token's gates are [b | a], one of each for a head:
//   S *= exp(-exp(log_rate) * softplus(a + bias))
//   S += sigmoid(b) * (value - S key) key'
//   out = S query
typedef struct {
    int key_heads, value_heads, key_size, value_size; // sizes up to DELTA_SIZE_LIMIT
    const float *log_rates, *biases;                  // of each value head
    // As GGUF has them: head h uses key head h % key_heads; log_rates holds -exp(log_rate). The
    // gradient is still that of the logarithms.
    bool tiled, rates_given;
} delta_form;

typedef struct {
    float *log_rates, *biases;
} delta_gradients;

// A state is padded with zeros to whole vectors, and to whole groups of lines.
static inline int64_t delta_line_floats(const delta_form *form) {
    return round_up(form->key_size, 16);
}

static inline int64_t delta_head_floats(const delta_form *form) {
    return round_up(form->value_size, DELTA_LINES) * delta_line_floats(form);
}

static inline int64_t delta_scratch_floats(const delta_form *form, int64_t tokens) {
    return form->key_heads * (divide_up(tokens, DELTA_BLOCK) + 1) * delta_head_floats(form);
}

// A token's softmax so far. The log of its whole sum is maximum + log(sum).
typedef struct {
    float maximum, target_logit;
    double sum;
} loss_state;

typedef struct {
    float gradient_scale; // clipping and loss scale
    float coupled_decay;  // g = gradient_scale * gradient + coupled_decay * w
    float beta1, beta1_complement, beta2, beta2_complement;
    // w = shrink * w - step_size * m / (sqrt(v) * correction + epsilon)
    float shrink, step_size, correction, epsilon;
    uint32_t salt; // of the random rounding of packed moments
} adam_step;

// An fp32 master weight. It is whole in `weight`, or in halves: the bf16 weight is
// (bits + 0x8000) >> 16, and `low_half` has the low 16 bits. An f16 weight is no half of an fp32,
// so beside one `low_half` is the whole f32 value, which the weight is rounded from. NaN stays NaN.
typedef struct {
    matrix weight, low_half;
} master;

// The operands of matmul_weight.
typedef struct {
    matrix c, a;
    weight_view b;
    unsigned flags;
} weight_product;

typedef struct backend backend;

typedef struct {
    void (*upload)(backend *, void *to, const void *host_from, int64_t bytes);
    // Waits for all earlier ops.
    void (*download)(backend *, void *host_to, const void *from, int64_t bytes);

    void (*zero)(backend *, matrix to);
    // Between equal types, it copies the bits.
    void (*convert)(backend *, matrix to, matrix from);
    // to = scale * from. They may be the same matrix.
    void (*scale)(backend *, matrix to, matrix from, float scale);
    // to = a + b. `to` may be a; a b of one row is added to every row.
    void (*add)(backend *, matrix to, matrix a, matrix b);
    // to = from * factors, which have a column for each of as many equal runs of from's columns.
    // Factors of one row serve every row. `to` may be `from`.
    void (*scale_runs)(backend *, matrix to, matrix from, matrix factors);
    // to = the sum of a * b over each of to.columns equal runs of their columns. `to` is f32.
    void (*dot_runs)(backend *, matrix to, matrix a, matrix b);
    // to[i] = from[index[i]], where the index is not negative.
    void (*gather_rows)(backend *, matrix to, matrix from, const int32_t *index);
    // to[index[i]] += from[i] for rising i, where the index is not negative. `to` is f32.
    void (*scatter_add_rows)(backend *, matrix to, matrix from, const int32_t *index);
    // to[0] += from[i] for rising i. `to` is f32.
    void (*sum_rows)(backend *, matrix to, matrix from);
    // *total += sign * (the sum of the squares of row i), for rising i, in fp64.
    void (*sum_squares)(backend *, double *total, matrix from, double sign);

    // c = a b, a b' or a' b. Elements of b are first rounded to a's type. The summed index may be
    // split at even places, with MATMUL_ACCUMULATE, and c anywhere, without changing a bit.
    void (*matmul)(backend *, matrix c, matrix a, matrix b, unsigned flags);
    // c = a b or a b', for a weight of any stored type. With a quantized one c is f32, but for a b'
    // in int8 or int4; on the CPU, that rounds each block of a's rows to twice b's bits. With
    // GGUF's blocks, a's type chooses: f32 is exact on b's values, and a 16-bit a is rounded to 8
    // bits for a b' on the CPU, while for a b the values of b may stay unrounded.
    void (*matmul_weight)(backend *, matrix c, matrix a, weight_view b, unsigned flags);
    // Several of those, which the threads share all at once. Results do not overlap, except that an
    // a b may add to the very c of the a b before it.
    void (*matmul_group)(backend *, const weight_product *host_products, int count);
    // host_to = host_from or its transpose, as nearly as base/quantized.h allows. False if a value
    // is not finite, or too large.
    bool (*quantize)(backend *, matrix host_to, matrix host_from, bool transposed);

    // The bias is optional. y may be x.
    void (*norm)(backend *, norm_form form, matrix y, matrix x, matrix weight, matrix bias);
    // Turns f32 `gradient` from dy into dx, and adds to f32 d_weight and d_bias (both optional) for
    // rising rows. `scratch` has two floats for each run of x.
    void (*norm_backward)(backend *, norm_form form, matrix gradient, matrix x, matrix weight,
                          matrix d_weight, matrix d_bias, float *scratch);

    // y = f(x), or f(gate) * up where x = [gate | up] is twice as wide as y.
    void (*activate)(backend *, activation function, matrix y, matrix x);
    // dx may be x.
    void (*activate_backward)(backend *, activation function, matrix dx, matrix dy, matrix x);
    // x has a gate and an up in turn for each column of y. Backward, it turns into its gradient.
    void (*swiglu)(backend *, swiglu_form form, matrix y, matrix x);
    void (*swiglu_backward)(backend *, swiglu_form form, matrix x, matrix dy);
    // In place: x becomes y = cap * tanh(x / cap), and `gradient` turns from dy into dx.
    void (*soft_cap)(backend *, matrix x, float cap);
    void (*soft_cap_backward)(backend *, matrix gradient, matrix y, float cap);

    // In place, in every head of x: turns the pair (i, i + frequencies.columns) by the f32 product
    // of position and frequency i, or by its negative, and multiplies it by `scale`. On the CPU, x
    // may end right after the last head's pairs.
    void (*rotate)(backend *, matrix x, int head_size, matrix frequencies, float scale,
                   const token_place *places, unsigned flags);

    // In place; the same call serves the gradient.
    void (*dropout)(backend *, dropout_form form, matrix x, const token_place *places);

    // Attention is attend_begin, any number of attend calls, then attend_end. `sums` is f32 and as
    // wide as the output; `stats` is f32 with two columns a head. Spans with the same queries are
    // adjacent, with rising keys; other spans share no query. Keys may be split between spans and
    // calls at multiples of ATTENTION_BLOCK, and queries anywhere, without changing a bit.
    void (*attend_begin)(backend *, matrix sums, matrix stats);
    void (*attend)(backend *, const attention_form *form, matrix sums, matrix stats, matrix queries,
                   const attention_span *host_spans, int64_t span_count);
    void (*attend_end)(backend *, const attention_form *form, matrix out, matrix sums,
                       matrix stats);
    // Each span is a whole sequence, whose key gradients go to its queries' rows. `gradient` is f32
    // [d_queries | d_keys | d_values]. `stats` is as attend_end left it, and is used up.
    void (*attend_backward)(backend *, const attention_form *form, matrix gradient, matrix d_out,
                            matrix out, matrix stats, matrix queries,
                            const attention_span *host_spans, int64_t span_count);
    // A sink is one more score of a head, which has no value. They come right after attend_begin.
    void (*attend_sinks)(backend *, matrix stats, matrix sinks);
    // Turns each head's f32 d_out . out into that query's term of its sink's gradient. `stats` is
    // as attend_end left it.
    void (*attend_sinks_backward)(backend *, matrix dots, matrix stats, matrix sinks);

    // These are NULL but on the CPU. First, for queries from `position` on, whose f32 `dots` with
    // the groups from first_group on have a row for each head: keeps each query's best whole
    // groups, by the sum of the positive dots, and the earlier of equals. Groups come in rising
    // order, split anywhere. `scores` is f32 and as wide as choice.groups, which is ready after a
    // query's last.
    void (*choose_groups)(backend *, key_choice choice, matrix scores, matrix dots,
                          int64_t first_group, int64_t position);
    // to = from', in f32.
    void (*transpose)(backend *, matrix to, matrix from);
    // y[t] = the sum of taps[i] * x[t - (taps.rows - 1 - i)], column by column. x may start with
    // more rows than y has; those before its first are zero.
    void (*convolve)(backend *, matrix y, matrix x, matrix taps);
    // Turns a whole sequence's x into dx, and adds to f32 d_taps (optional) for rising rows.
    void (*convolve_backward)(backend *, matrix x, matrix dy, matrix taps, matrix d_taps);
    // Takes every head's state through some tokens of a sequence, which may be split anywhere.
    // `inputs` is [queries | keys | values]; it and `out` are f32.
    void (*delta_rule)(backend *, const delta_form *form, matrix out, float *state, matrix inputs,
                       matrix gates);
    // For a whole sequence, in f32 but for `gates`, which turn into their gradient. Adds to `sums`.
    void (*delta_rule_backward)(backend *, const delta_form *form, matrix d_inputs,
                                delta_gradients sums, matrix d_out, matrix inputs, matrix gates,
                                float *scratch);

    // Folds f32 logits of the ids from `first_id`, a multiple of LOSS_BLOCK, into each row's state;
    // a first_id of 0 starts afresh. A negative target is none.
    void (*loss_scan)(backend *, loss_state *states, matrix logits, int64_t first_id,
                      const int32_t *targets);
    // d_logits = scale * (softmax - one-hot), and zero in rows without a target.
    void (*loss_backward)(backend *, matrix d_logits, matrix logits, int64_t first_id,
                          const int32_t *targets, const loss_state *states, float scale);

    void (*master_store)(backend *, master to, matrix from);
    void (*master_load)(backend *, matrix to, master from);
    // The moments are f32.
    void (*adam)(backend *, const adam_step *step, master value, matrix first_moment,
                 matrix second_moment, matrix gradient);
    // The same, for an f32 value whose 16-bit `mirror` others may change. Where the value does not
    // round to the mirror's bits, it first becomes the mirror's. NULL but on the CPU.
    void (*adam_mirrored)(backend *, const adam_step *step, matrix value, matrix mirror,
                          matrix first_moment, matrix second_moment, matrix gradient);
    // As adam, with both moments of an element in one 16-bit word, and rows padded to whole blocks
    // of PACKED_BLOCK words. Bit 15 of a block's word i is bit i of (unit << 8 | floor). Then
    //   v = the f32 whose bits are (floor << 23) + (bits 0 to 7 << 20)
    //   m = (bits 8 to 14, signed) * (the f32 whose bits are unit << 23) * sqrt(v)
    // so zero words are zero moments. The weight moves by the new moments before they are rounded.
    // Rounding is unbiased, by a hash of the salt and the element's own numbers; but a v below its
    // block's floor, 2^-31 of the largest v's power of two, is raised to that.
    void (*adam_packed)(backend *, const adam_step *step, master value, matrix moments,
                        matrix gradient);
} backend_ops;

struct backend {
    backend_ops ops;
    const char *name;   // such as "cpu avx2"
    int threads;        // that share an op; 0 on a GPU
    int64_t host_bytes; // RAM that it may touch: stacks and packing buffers
    // Nominal speed of a product, by the type of a, or of a weight whose a b' is in integers;
    // else 0. It guides the plan and is never measured, so that a dry run and a run agree.
    double flops[DTYPES];
    struct gpu *gpu; // NULL where its memory is the host's
    void (*close)(backend *);
};

// The best kernel level that this CPU has, or the one that OVERSPILL_CPU names.
backend *cpu_backend_open(int threads, osp_error *error);

// Its ops do nothing. A pass runs on it first, to tell the store what it will ask for.
extern const backend idle_backend;
