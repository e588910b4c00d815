// The cases. Each draws its own sizes and types, one to a statement so that their order is fixed.
#include "trial.h"

#include <math.h>

#define ROUNDING 2e-5 // of f32 sums in another order

static int64_t random_size(void) {
    static const int sizes[] = {1, 2, 3, 7, 31, 32, 33, 64, 100, 129, 300};
    return sizes[random_below(COUNT_OF(sizes))];
}

static matrix any_matrix(int64_t rows, int64_t columns, double range) {
    return random_matrix(random_type(), rows, columns, range);
}

static matrix any_shape(double range) {
    int64_t rows = random_size();
    return any_matrix(rows, random_size(), range);
}

// From -1, which is none.
static const int32_t *random_indices(int64_t count, int64_t bound) {
    int32_t host[1024];
    for (int64_t i = 0; i < count; i++)
        host[i] = (int32_t)random_below(bound + 1) - 1;
    return on_device(host, count * (int64_t)sizeof *host);
}

static void move_rows(int variant) {
    // The first has more rows than a grid does.
    matrix a = variant ? any_shape(4) : any_matrix(600000, 1, 4);
    matrix b = any_matrix(variant % 2 ? 1 : a.rows, a.columns, 4);
    matrix to = any_matrix(a.rows, a.columns, 1);
    RUN(convert, to, a);
    expect_same_bits("convert", to);
    RUN(add, to, a, b);
    expect_same_bits("add", to);
    RUN(scale, to, to, 0.3f);
    expect_same_bits("scale", to);
    RUN(zero, to);
    expect_same_bits("zero", to);
    to = any_matrix(random_size(), a.columns, 1);
    RUN(gather_rows, to, a, random_indices(to.rows, a.rows));
    expect_same_bits("gather_rows", to);
}

// A GPU makes small copies together, unless one depends on another.
static void chained_copies(int variant) {
    const bool tangled = variant % 2;
    const matrix all = random_matrix(variant % 3, 400, random_size(), 4);
    for (int i = 0; i < 300; i++) {
        const int64_t place = tangled ? random_below(198) : i % 150, rows = 1 + tangled;
        const matrix low = matrix_rows(all, tangled ? random_below(198) : place, rows);
        const matrix high = matrix_rows(all, 200 + place, rows);
        const bool back = tangled && random_below(2);
        if (i % 7)
            RUN(convert, back ? low : high, back ? high : low);
        else
            RUN(zero, high);
    }
    expect_same_bits("the copies", all);
}

static void sum_rows(int variant) {
    matrix from = variant ? any_shape(4) : any_matrix(1000, 40, 4);
    matrix table = random_matrix(DTYPE_F32, random_size(), from.columns, 1);
    RUN(scatter_add_rows, table, from, random_indices(from.rows, table.rows));
    expect_same_bits("scatter_add_rows", table);
    from = variant ? from : any_matrix(20000, 3, 4);
    matrix sums = random_matrix(DTYPE_F32, 1, from.columns, 1);
    RUN(sum_rows, sums, from);
    expect_close("sum_rows", sums, ROUNDING);
    double total = -1, *held = on_device(&total, sizeof total);
    RUN(sum_squares, held, from, variant % 2 ? -1 : 3);
    RUN(download, &total, held, sizeof total);
    expect_number("sum_squares", total, 1e-12);
}

static void runs(int variant) {
    int64_t count = 1 + variant % 3, run = variant % 4 ? random_size() : 1;
    matrix a = any_matrix(random_size(), count * run, 2);
    matrix b = any_matrix(a.rows, a.columns, 2);
    matrix dots = random_matrix(DTYPE_F32, a.rows, count, 1);
    RUN(dot_runs, dots, a, b);
    expect_close("dot_runs", dots, ROUNDING);
    RUN(scale_runs, a, a, any_matrix(variant % 2 ? 1 : a.rows, count, 2));
    expect_same_bits("scale_runs", a);
}

static void multiply(int64_t rows, int64_t columns, int64_t depth, unsigned flags,
                     const dtype types[3]) {
    bool turn_a = flags & MATMUL_TRANSPOSE_A, turn_b = flags & MATMUL_TRANSPOSE_B;
    matrix a = random_matrix(types[0], turn_a ? depth : rows, turn_a ? rows : depth, 1);
    matrix b = random_matrix(types[1], turn_b ? columns : depth, turn_b ? depth : columns, 1);
    matrix c = random_matrix(flags & MATMUL_ACCUMULATE ? DTYPE_F32 : types[2], rows, columns, 1);
    RUN(matmul, c, a, b, flags);
    expect_close("matmul", c, 5 * ROUNDING); // tensor cores truncate their partial sums
}

static void products(int variant) {
    const dtype types[] = {variant % 3, variant / 3 % 3, variant / 9 % 3};
    unsigned flags = variant / 27 % 3 | (variant / 81 % 2 ? MATMUL_ACCUMULATE : 0);
    int64_t rows = random_size(), columns = random_size();
    multiply(rows, columns, random_size(), flags, types);
}

// Each outgrows the scratch space.
static void large_products(int variant) {
    if (variant)
        multiply(1100, 1000, 3, 0, (dtype[]){DTYPE_BF16, DTYPE_BF16, DTYPE_F16});
    else
        multiply(5, 1900, 4000, MATMUL_TRANSPOSE_B, (dtype[]){DTYPE_F32, DTYPE_BF16, DTYPE_F32});
}

// In a b', the CPU rounds a to integers; in a b, the GPU rounds b to a's type.
static void quantized_products(int variant) {
    const bool turn_b = variant % 4;
    const int64_t rows = variant % 4 == 1 ? 17 : 1 + random_below(16), outputs = 20 + random_size();
    const int64_t inputs = variant % 5 ? 20 + random_size() : 1100;
    matrix b = random_quantized(variant / 4 % 2 ? DTYPE_INT4 : DTYPE_INT8, outputs, inputs);
    matrix a = random_matrix(variant % 3, rows, turn_b ? inputs : outputs, 1);
    unsigned flags = (turn_b ? MATMUL_TRANSPOSE_B : 0) | (variant & 8 ? MATMUL_ACCUMULATE : 0);
    matrix c = random_matrix(flags == MATMUL_TRANSPOSE_B ? a.type : DTYPE_F32, rows,
                             turn_b ? outputs : inputs, 1);
    RUN(matmul_weight, c, a, (weight_view){.codes = b}, flags);
    expect_close("matmul", c, !turn_b && a.type == DTYPE_F32 ? ROUNDING : 0x1p-6);
}

static void multiply_encoded(weight_view b, int64_t rows, dtype a_type, unsigned flags) {
    const bool turn_b = flags & MATMUL_TRANSPOSE_B;
    matrix a = random_matrix(a_type, rows, turn_b ? b.codes.columns : b.codes.rows, 1);
    matrix c = random_matrix(DTYPE_F32, rows, turn_b ? b.codes.rows : b.codes.columns, 1);
    RUN(matmul_weight, c, a, b, flags);
    // With GGUF's types, the two round different operands.
    const bool rounds_alike = a_type == DTYPE_F32 || !dtype_is_gguf_block(b.codes.type);
    expect_close("matmul", c, rounds_alike ? 5 * ROUNDING : 0x1p-6);
}

static void encoded_products(int variant) {
    const dtype type = DTYPE_FP8 + variant / 6;
    const int64_t outputs = 20 + random_size();
    weight_view b =
        random_encoded(type, outputs, round_up(200 + random_size(), dtypes[type].block_columns));
    const unsigned flags =
        (variant % 2 ? MATMUL_TRANSPOSE_B : 0) | (random_below(2) ? MATMUL_ACCUMULATE : 0);
    multiply_encoded(b, 1 + random_below(9), variant % 3, flags);
}

// Its values outgrow the scratch space.
static void large_encoded_products(int variant) {
    multiply_encoded(random_encoded(DTYPE_MXFP4, 1900, 4000), 1, DTYPE_F32,
                     variant ? MATMUL_TRANSPOSE_B : 0);
}

static void norms(int variant) {
    norm_form form = {variant % 2, 1e-5f, variant % 3 ? 0 : 1};
    const bool wide = variant >= 16; // a row then has a whole block of threads
    int64_t rows = wide ? 3 : random_size(),
            width = 4 + random_size() + wide * 500 * (variant % 5 + 1);
    int64_t runs = 1 + random_below(3);
    matrix x = any_matrix(rows, runs * width, 3), weight = any_matrix(1, width, 2);
    matrix y = any_matrix(rows, x.columns, 1), bias = any_matrix(1, width, 1);
    matrix gradient = random_matrix(DTYPE_F32, rows, x.columns, 1);
    matrix d_weight = random_matrix(DTYPE_F32, 1, width, 1);
    matrix d_bias = random_matrix(DTYPE_F32, 1, width, 1);
    RUN(norm_backward, form, gradient, x, weight, variant & 4 ? NO_MATRIX : d_weight,
        variant & 8 ? NO_MATRIX : d_bias, random_matrix(DTYPE_F32, 1, 2 * rows * runs, 1).data);
    expect_close("norm's dx", gradient, ROUNDING);
    expect_close("norm's d_weight", d_weight, ROUNDING);
    expect_close("norm's d_bias", d_bias, ROUNDING);
    y = variant & 2 ? x : y;
    RUN(norm, form, y, x, weight, variant & 4 ? bias : NO_MATRIX);
    expect_close("norm", y, ROUNDING);
}

static void activations(int variant) {
    matrix y = any_shape(1), x = any_matrix(y.rows, y.columns * (variant & 4 ? 2 : 1), 8);
    RUN(activate, variant % 5, y, x);
    expect_close("activate", y, ROUNDING);
    matrix dx = variant & 8 ? x : any_matrix(x.rows, x.columns, 1);
    RUN(activate_backward, variant % 5, dx, any_matrix(y.rows, y.columns, 1), x);
    expect_close("activate_backward", dx, ROUNDING);

    const swiglu_form form = {1.702f, 3, .halves = variant & 1};
    matrix pairs = any_matrix(y.rows, 2 * y.columns, 8);
    RUN(swiglu, form, y, pairs);
    expect_close("swiglu", y, ROUNDING);
    RUN(swiglu_backward, form, pairs, any_matrix(y.rows, y.columns, 1));
    expect_close("swiglu_backward", pairs, ROUNDING);
    matrix capped = any_matrix(y.rows, y.columns, 8), gradient = any_matrix(y.rows, y.columns, 1);
    RUN(soft_cap_backward, gradient, capped, 8);
    expect_close("soft_cap_backward", gradient, ROUNDING);
    RUN(soft_cap, capped, 3);
    expect_close("soft_cap", capped, ROUNDING);
}

static void rotation_and_dropout(int variant) {
    int64_t pairs = 1 + random_below(40), size = 2 * pairs + (variant & 2), rows = random_size();
    matrix x = any_matrix(rows, size * (1 + random_below(12)), 2);
    const token_place *places = random_places(rows);
    RUN(rotate, x, (int)size, random_matrix(DTYPE_F32, 2, pairs, 1), 1.2f, places,
        (unsigned)random_below(4));
    expect_close("rotate", x, ROUNDING);
    x = any_matrix(rows, random_size(), 2);
    RUN(dropout, (dropout_form){0.3f, 7}, x, places);
    expect_same_bits("dropout", x);
}

static attention_form random_form(int variant, int64_t rows) {
    static const int sizes[] = {8, 64, 80, 128, 6, 256, 136};
    rows_are_aligned = variant % 8;
    attention_form form = {.key_heads = 1 + variant % 2, .head_size = sizes[variant % 7]};
    form.heads = form.key_heads * (1 + (int)random_below(3));
    form.scale = 3 / sqrtf((float)form.head_size);
    form.window = random_below(2) ? 0 : 1 + (int)random_below(90);
    form.slopes = random_below(3) ? NULL : random_matrix(DTYPE_F32, 1, form.heads, 0.05).data;
    form.dropout = (dropout_form){random_below(3) ? 0 : 0.25f, 5};
    form.places = random_places(rows);
    return form;
}

// Tensor cores take the weights rounded to the type.
static double attention_tolerance(dtype type) {
    return type == DTYPE_F32 ? ROUNDING : type == DTYPE_BF16 ? 0x1p-7 : 0x1p-10;
}

static void attention_in_rows(int variant) {
    const int64_t lengths[] = {1 + variant, 135, 64}, rows = 200 + variant;
    const attention_form form = random_form(variant, rows);
    const dtype type = variant % 3;
    const int64_t width = (int64_t)form.heads * form.head_size;
    const int64_t key_width = (int64_t)form.key_heads * form.head_size;
    matrix mixed = random_matrix(type, rows, width + 2 * key_width, 1);
    matrix queries = matrix_columns(mixed, 0, width), out = random_matrix(type, rows, width, 1);
    matrix sums = random_matrix(DTYPE_F32, rows, width, 1);
    matrix stats = random_matrix(DTYPE_F32, rows, (int64_t)2 * form.heads, 1);
    attention_span spans[3];
    for (int64_t i = 0, first = 0; i < 3; first += lengths[i++]) {
        matrix own = matrix_rows(mixed, first, lengths[i]);
        spans[i] =
            (attention_span){first, lengths[i], .keys = matrix_columns(own, width, key_width),
                             .values = matrix_columns(own, width + key_width, key_width)};
    }
    RUN(attend_begin, sums, stats);
    const matrix sinks = random_matrix(type, 1, form.heads, 3);
    if (variant % 3 == 0)
        RUN(attend_sinks, stats, sinks);
    RUN(attend, &form, sums, stats, queries, spans, 3);
    RUN(attend_end, &form, out, sums, stats);
    expect_close("attention", out, attention_tolerance(type));
    if (variant % 3 == 0) {
        matrix dots = random_matrix(DTYPE_F32, rows, form.heads, 1);
        RUN(attend_sinks_backward, dots, stats, sinks);
        expect_close("the sinks' gradient", dots, attention_tolerance(type));
    }
    matrix gradient = random_matrix(DTYPE_F32, rows, mixed.columns, 1);
    RUN(attend_backward, &form, gradient, random_matrix(type, rows, width, 1), out, stats, queries,
        spans, 3);
    expect_close("attention's gradient", gradient, attention_tolerance(type));
}

// Rows that decode or go on with a prompt, against pages that come in two calls.
static void attention_through_pages(int variant) {
    const bool far = variant >= 21; // the keys are then shared out among blocks of threads
    const int64_t counts[] = {1, far ? 2 : 70, 3}, rows = 4 + counts[1];
    const int64_t positions[] = {variant == 21 ? 4400
                                 : far         ? 600
                                               : 150 + variant,
                                 far ? 319 : 61, 0};
    const attention_form form = random_form(variant, rows);
    const int64_t width = (int64_t)form.heads * form.head_size;
    const int64_t key_width = (int64_t)form.key_heads * form.head_size;
    const dtype type = variant % 3, page_type = variant % 5 ? type : random_type();
    matrix queries = random_matrix(type, rows, width, 1), out = random_matrix(type, rows, width, 1);
    matrix sums = random_matrix(DTYPE_F32, rows, width, 1);
    matrix stats = random_matrix(DTYPE_F32, rows, (int64_t)2 * form.heads, 1);
    attention_span spans[80];
    int64_t count = 0;
    for (int64_t i = 0, first = 0; i < 3; first += counts[i++]) {
        for (int64_t at = 0, end = positions[i] + counts[i]; at < end; at += ATTENTION_BLOCK) {
            matrix page =
                random_matrix(page_type, min64(end - at, ATTENTION_BLOCK), 2 * key_width, 1);
            spans[count++] = (attention_span){first,
                                              counts[i],
                                              positions[i],
                                              at,
                                              matrix_columns(page, 0, key_width),
                                              matrix_columns(page, key_width, key_width)};
        }
    }
    int64_t split = random_below(variant == 21 ? 3 : count);
    RUN(attend_begin, sums, stats);
    RUN(attend, &form, sums, stats, queries, spans, split);
    RUN(attend, &form, sums, stats, queries, spans + split, count - split);
    RUN(attend_end, &form, out, sums, stats);
    expect_close("attention", out, attention_tolerance(type));
}

static void losses(int variant) {
    loss_state host[300] = {0};
    int64_t rows = random_size(), split = LOSS_BLOCK * (1 + random_below(4));
    matrix logits = random_matrix(DTYPE_F32, rows, split + random_size(), 20);
    matrix rest = matrix_columns(logits, split, logits.columns - split);
    const int32_t *targets = random_indices(rows, variant ? logits.columns : 0);
    loss_state *states = on_device(host, sizeof host);
    RUN(loss_scan, states, matrix_columns(logits, 0, split), 0, targets);
    RUN(loss_scan, states, rest, split, targets);
    RUN(download, host, states, sizeof host);
    for (int64_t row = 0; row < rows; row++) {
        expect_number("the largest logit", host[row].maximum, 0);
        expect_number("the target's logit", host[row].target_logit, 0);
        expect_number("the softmax's sum", host[row].sum, ROUNDING);
    }
    matrix d_logits = any_matrix(rows, rest.columns, 1);
    RUN(loss_backward, d_logits, rest, split, targets, states, 3);
    expect_close("loss_backward", d_logits, ROUNDING);
}

static const adam_step some_step = {0.7f,   0.01f, 0.9f, 0.1f,  0.99f, 0.01f,
                                    0.999f, 1e-2f, 3,    1e-8f, 77};

// Whole, in halves, or whole beside a copy in f16.
static master random_master(int variant, matrix from) {
    const dtype type = variant % 3;
    master value = {random_matrix(type, from.rows, from.columns, 1), NO_MATRIX};
    if (type != DTYPE_F32)
        value.low_half =
            random_matrix(type == DTYPE_BF16 ? type : DTYPE_F32, from.rows, from.columns, 1);
    RUN(master_store, value, from);
    return value;
}

// A row that is updated on both sides, as an embedding's is, must come out the same.
static void updates(int variant) {
    matrix plain = any_shape(1), moments[2];
    master value = random_master(variant, plain);
    for (int i = 0; i < 2; i++) {
        moments[i] = random_matrix(DTYPE_F32, plain.rows, plain.columns, 1);
        RUN(zero, moments[i]);
    }
    for (int step = 0; step < 3; step++)
        RUN(adam, &some_step, value, moments[0], moments[1],
            any_matrix(plain.rows, plain.columns, 2));
    RUN(master_load, plain, value);
    expect_same_bits("the weight", value.weight);
    expect_same_bits("the master", plain);
    expect_same_bits("the first moment", moments[0]);
    expect_same_bits("the second moment", moments[1]);
}

static void packed_updates(int variant) {
    matrix plain = any_shape(1);
    master value = random_master(variant, plain);
    matrix moments =
        random_matrix(DTYPE_BF16, plain.rows, round_up(plain.columns, PACKED_BLOCK), 1);
    RUN(zero, moments);
    for (int step = 0; step < 3; step++)
        RUN(adam_packed, &some_step, value, moments,
            any_matrix(plain.rows, plain.columns, variant % 4 ? 2 : 1e-4));
    expect_same_bits("the weight", value.weight);
    matrix copy = random_matrix(DTYPE_BF16, moments.rows, moments.columns, 1);
    RUN(convert, copy, moments);
    expect_same_bits("the moments", copy);
}

const trial trials[] = {
    {"moving rows", move_rows, 16},
    {"chained copies", chained_copies, 6},
    {"summing rows", sum_rows, 12},
    {"runs of columns", runs, 12},
    {"products", products, 2 * 162},
    {"large products", large_products, 2},
    {"quantized products", quantized_products, 48},
    {"products with published types", encoded_products, 6 * (DTYPE_IQ4_XS - DTYPE_FP8 + 1)},
    {"large ones", large_encoded_products, 2},
    {"norms", norms, 24},
    {"activations", activations, 20},
    {"rotation and dropout", rotation_and_dropout, 12},
    {"attention within rows", attention_in_rows, 21},
    {"attention through pages", attention_through_pages, 30},
    {"losses", losses, 10},
    {"updates", updates, 12},
    {"updates with 8-bit moments", packed_updates, 12},
    {0},
};
