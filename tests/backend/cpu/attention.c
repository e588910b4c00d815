#include "harness.h"

enum { ROW_LIMIT = 300, HEAD_LIMIT = 1024 };

// Two sequences, one after the other. `in` and `gradient` are [queries | keys | values].
typedef struct {
    attention_form form;
    matrix in, queries, keys, values, d_out;
    attention_span spans[2];
    matrix kept; // with dropout: a factor for each row, head and key position
    matrix sinks;
} problem;

typedef struct {
    matrix out, stats, gradient;
} outcome;

static outcome blank_outcome(const problem *of) {
    return (outcome){random_matrix(DTYPE_F32, of->in.rows, of->d_out.columns, 1),
                     random_matrix(DTYPE_F32, of->in.rows, 2 * of->form.heads, 1),
                     random_matrix(DTYPE_F32, of->in.rows, of->in.columns, 1)};
}

static outcome attend_whole(backend *on, const problem *of) {
    outcome got = blank_outcome(of);
    matrix sums = copy_of(got.out);
    RUN(on, attend_begin, sums, got.stats);
    if (of->sinks.columns)
        RUN(on, attend_sinks, got.stats, of->sinks);
    RUN(on, attend, &of->form, sums, got.stats, of->queries, of->spans, 2);
    RUN(on, attend_end, &of->form, got.out, sums, got.stats);
    return got;
}

// A few queries at a time, as in decoding. The keys come in pieces: two spans, then another call.
static outcome attend_in_pieces(const problem *of) {
    outcome got = blank_outcome(of);
    matrix sums = copy_of(got.out);
    RUN(serial, attend_begin, sums, got.stats);
    if (of->sinks.columns)
        RUN(serial, attend_sinks, got.stats, of->sinks);
    for (const attention_span *whole = of->spans; whole < of->spans + 2; whole++)
        for (int64_t first = 0, count; first < whole->queries; first += count) {
            count = min64(random_below(4) ? 1 : 1 + random_below(20), whole->queries - first);
            attention_span spans[3];
            int made = 0;
            for (int64_t key = 0, keys; key < first + count; key += keys, made++) {
                keys = min64(made < 2 ? ATTENTION_BLOCK : ROW_LIMIT, first + count - key);
                spans[made] = (attention_span){whole->first_query + first,
                                               count,
                                               first,
                                               key,
                                               matrix_rows(whole->keys, key, keys),
                                               matrix_rows(whole->values, key, keys)};
            }
            RUN(serial, attend, &of->form, sums, got.stats, of->queries, spans, min64(made, 2));
            RUN(serial, attend, &of->form, sums, got.stats, of->queries, spans + 2, made > 2);
        }
    RUN(serial, attend_end, &of->form, got.out, sums, got.stats);
    return got;
}

// With zero queries and one-hot values, the output shows which keys were dropped.
static matrix reveal_dropout(problem of) {
    const int size = of.form.head_size;
    of.form.slopes = NULL;
    of.form.window = 0;
    of.queries = random_matrix(DTYPE_F32, of.in.rows, of.queries.columns, 0);
    for (attention_span *span = of.spans; span < of.spans + 2; span++) {
        EXPECT(span->queries <= size);
        span->values = random_matrix(DTYPE_F32, span->queries, of.values.columns, 0);
        for (int64_t key = 0; key < span->queries; key++)
            for (int64_t j = key; j < of.values.columns; j += size)
                put(span->values, key, j, 1);
    }
    matrix kept = attend_whole(serial, &of).out;
    double seen = 0, dropped = 0, probability = of.form.dropout.probability;
    for (int64_t row = 0; row < kept.rows; row++)
        for (int64_t j = 0; j < kept.columns; j++) {
            bool visible = j % size <= of.form.places[row].position;
            seen += visible;
            dropped += visible && get(kept, row, j) == 0;
            put(kept, row, j, get(kept, row, j) == 0 ? 0 : 1 / (1 - probability));
        }
    EXPECT(fabs(dropped - seen * probability) < 5 * sqrt(seen * probability));
    return kept;
}

static void add_to(matrix sums, int64_t row, int64_t column, double value) {
    put(sums, row, column, get(sums, row, column) + value);
}

static bool is_chosen(const key_choice *choice, int64_t row, int64_t position, int64_t key) {
    if (!choice->group_size)
        return true;
    const int64_t whole = (position + 1) / choice->group_size, group = key / choice->group_size;
    bool chosen = whole <= choice->groups.columns || group == whole;
    for (int64_t i = 0; i < choice->groups.columns; i++)
        chosen |= get(choice->groups, row, i) == (double)group;
    return chosen;
}

// Checks one head of one query's output, and adds its part of every gradient. Returns that of
// its sink's.
static double expect_head(const problem *of, matrix out, matrix gradient, int64_t row, int head) {
    const attention_form *form = &of->form;
    const int size = form->head_size, position = form->places[row].position;
    const int key_head = head / (form->heads / form->key_heads);
    const int own = head * size, shared = key_head * size, value_size = attention_value_size(form);
    const int own_out = head * value_size, shared_value = key_head * value_size;
    const int64_t start = row - position, first = form->window ? position - form->window + 1 : 0;
    double weights[ROW_LIMIT], slopes[ROW_LIMIT], bends[ROW_LIMIT], wanted[HEAD_LIMIT] = {0};
    const double sink = of->sinks.columns ? exp(get(of->sinks, 0, head)) : 0;
    double sum = sink, mean_slope = 0;
    for (int64_t key = max64(first, 0); key <= position; key++) {
        double dot = 0, bias = form->slopes ? form->slopes[head] * (double)(key - position) : 0;
        slopes[key] = 0;
        for (int j = 0; j < size; j++)
            dot += get(of->queries, row, own + j) * get(of->keys, start + key, shared + j);
        for (int j = 0; j < value_size; j++)
            slopes[key] +=
                get(of->d_out, row, own_out + j) * get(of->values, start + key, shared_value + j);
        slopes[key] *= of->kept.columns ? get(of->kept, row, own + key) : 1;
        const double score = form->scale * dot;
        bends[key] = form->cap > 0 ? tanh(score / form->cap) : 0;
        if (!is_chosen(&form->choice, row, position, key))
            bias = -INFINITY;
        sum += weights[key] = exp((form->cap > 0 ? form->cap * bends[key] : score) + bias);
        mean_slope += weights[key] * slopes[key];
    }
    for (int64_t key = max64(first, 0); key <= position; key++) {
        double weight = weights[key] / sum * (of->kept.columns ? get(of->kept, row, own + key) : 1);
        double d_dot = form->scale * weights[key] / sum * (slopes[key] - mean_slope / sum);
        d_dot *= 1 - bends[key] * bends[key];
        int64_t d_key = of->queries.columns + shared;
        int64_t d_value = of->queries.columns + of->keys.columns + shared_value;
        for (int j = 0; j < size; j++) {
            add_to(gradient, row, own + j, d_dot * get(of->keys, start + key, shared + j));
            add_to(gradient, start + key, d_key + j, d_dot * get(of->queries, row, own + j));
        }
        for (int j = 0; j < value_size; j++) {
            wanted[j] += weight * get(of->values, start + key, shared_value + j);
            add_to(gradient, start + key, d_value + j, weight * get(of->d_out, row, own_out + j));
        }
    }
    for (int j = 0; j < value_size; j++)
        EXPECT_NEAR(out, row, own_out + j, wanted[j], 2e-6);
    return -sink / sum * mean_slope / sum;
}

static void check_problem(const problem *of) {
    outcome whole = attend_whole(threaded, of), pieces = attend_in_pieces(of);
    EXPECT(same_bits(whole.out, pieces.out) && same_bits(whole.stats, pieces.stats));
    matrix d_sinks = random_matrix(DTYPE_F32, of->in.rows, of->form.heads, 0);
    if (of->sinks.columns) {
        RUN(threaded, dot_runs, d_sinks, of->d_out, whole.out);
        RUN(threaded, attend_sinks_backward, d_sinks, whole.stats, of->sinks);
    }
    RUN(threaded, attend_backward, &of->form, whole.gradient, of->d_out, whole.out, whole.stats,
        of->queries, of->spans, 2);
    for (int i = 0; i < 2; i++)
        RUN(serial, attend_backward, &of->form, pieces.gradient, of->d_out, pieces.out,
            pieces.stats, of->queries, &of->spans[i], 1);
    EXPECT(same_bits(whole.gradient, pieces.gradient));

    matrix wanted = random_matrix(DTYPE_F32, of->in.rows, of->in.columns, 0);
    for (int64_t row = 0; row < wanted.rows; row++)
        for (int head = 0; head < of->form.heads; head++)
            EXPECT_NEAR(d_sinks, row, head, expect_head(of, whole.out, wanted, row, head), 2e-6);
    for (int64_t row = 0; row < wanted.rows; row++)
        for (int64_t j = 0; j < wanted.columns; j++)
            EXPECT_NEAR(whole.gradient, row, j, get(wanted, row, j), 2e-5);
}

static void check_with(attention_form form, dtype type, int first_length, int second_length,
                       bool sinks) {
    describe("attention, %d of %d heads of %d, %s", form.key_heads, form.heads, form.head_size,
             dtype_name(type));
    const int rows = first_length + second_length, width = form.heads * form.head_size;
    const int key_width = form.key_heads * form.head_size, value_size = attention_value_size(&form);
    token_place places[ROW_LIMIT];
    for (int i = 0; i < rows; i++)
        places[i] = (token_place){i < first_length ? i : i - first_length, 0, (uint64_t)i};
    form.places = places;
    form.scale = 3 / sqrtf((float)form.head_size);
    problem of = {
        form, .in = random_matrix(type, rows, width + key_width + form.key_heads * value_size, 1),
        .d_out = random_matrix(type, rows, form.heads * value_size, 1)};
    of.queries = matrix_columns(of.in, 0, width);
    of.keys = matrix_columns(of.in, width, key_width);
    of.values = matrix_columns(of.in, width + key_width, form.key_heads * value_size);
    for (int i = 0; i < 2; i++) {
        int first = i ? first_length : 0, length = i ? second_length : first_length;
        of.spans[i] = (attention_span){first,
                                       length,
                                       0,
                                       0,
                                       matrix_rows(of.keys, first, length),
                                       matrix_rows(of.values, first, length)};
    }
    if (form.dropout.probability > 0)
        of.kept = reveal_dropout(of);
    if (sinks)
        of.sinks = random_matrix(type, 1, form.heads, 3);
    check_problem(&of);
    free_matrices();
}

static void check_case(attention_form form, dtype type, int first_length, int second_length) {
    check_with(form, type, first_length, second_length, false);
}

// Whole numbers add up exactly, and often tie.
static double score_of(matrix dots, int heads, int64_t row, int64_t group) {
    double score = 0;
    for (int head = 0; head < heads; head++)
        score += fmax(get(dots, row * heads + head, group), 0);
    return score;
}

// The groups that a sequence's queries choose, by random dot products that come in pieces.
static key_choice checked_choice(int rows, int group_size, int count) {
    enum { HEADS = 3 };
    describe("choosing %d groups of %d", count, group_size);
    const int groups = rows / group_size;
    const matrix dots = random_matrix(DTYPE_F32, (int64_t)rows * HEADS, groups, 0);
    const matrix scores = random_matrix(DTYPE_F32, rows, count, 1);
    const key_choice choice = {group_size, copy_of(scores)};
    for (int64_t i = 0; i < dots.rows * groups; i++)
        put(dots, i / groups, i % groups, (double)(random_below(9) - 4));
    for (int64_t first = 0, some; first < groups; first += some) {
        some = 1 + random_below(groups - first);
        RUN(threaded, choose_groups, choice, scores, matrix_columns(dots, first, some), first, 0);
    }
    for (int row = 0; row < rows; row++)
        for (int group = 0, whole = (row + 1) / group_size, found = 0; group < whole; group++) {
            int better = 0;
            for (int other = 0; other < whole; other++)
                better += score_of(dots, HEADS, row, other) + (other < group ? 0.5 : 0) >
                          score_of(dots, HEADS, row, group);
            if (better < count)
                EXPECT(get(choice.groups, row, found++) == group);
        }
    return choice;
}

static void check_sparse(attention_form form, dtype type, int length, int group_size, int count) {
    form.choice = checked_choice(length + 1, group_size, count);
    check_case(form, type, length, 1);
}

// More sequences than one batch of tasks holds. A lone key's value comes out unchanged.
static void check_many_sequences(void) {
    describe("attention, many sequences");
    static attention_span spans[600];
    const attention_form form = {1, 1, 5, .scale = 1};
    matrix values = random_matrix(DTYPE_F32, COUNT_OF(spans), 5, 1), sums = copy_of(values);
    matrix stats = random_matrix(DTYPE_F32, values.rows, 2, 1);
    for (int i = 0; i < values.rows; i++)
        spans[i] =
            (attention_span){i, 1, 0, 0, matrix_rows(values, i, 1), matrix_rows(values, i, 1)};
    RUN(threaded, attend_begin, sums, stats);
    RUN(threaded, attend, &form, sums, stats, values, spans, values.rows);
    RUN(threaded, attend_end, &form, sums, sums, stats);
    EXPECT(same_bits(sums, values));
    free_matrices();
}

void check_attention(void) {
    static const float slopes[] = {0.5f, 0.1f, 0.02f, 0.004f};
    check_case((attention_form){1, 1, .head_size = 1}, DTYPE_F32, 1, 2);
    check_case((attention_form){3, 1, .head_size = 10}, DTYPE_F32, 201, 7);
    check_case((attention_form){2, 2, .head_size = 64}, DTYPE_BF16, 64, 65);
    check_case((attention_form){7, 1, .head_size = 5}, DTYPE_BF16, 3, 140);
    check_case((attention_form){2, 1, .head_size = 512}, DTYPE_F16, 35, 2);
    check_case((attention_form){4, 2, 6, .window = 70, .slopes = slopes}, DTYPE_BF16, 270, 20);
    check_case((attention_form){2, 1, 8, .window = 1}, DTYPE_F32, 130, 1);
    check_case((attention_form){2, 1, 80, .dropout = {0.3f, 9}}, DTYPE_F32, 77, 5);
    check_case((attention_form){4, 2, 6, .window = 70, .cap = 1.5f}, DTYPE_F32, 140, 3);
    check_case((attention_form){4, 2, 9, .value_size = 21}, DTYPE_F32, 140, 3);
    check_case((attention_form){3, 1, 1024, .value_size = 7}, DTYPE_BF16, 25, 2);
    check_with((attention_form){19, 1, 4, .window = 9}, DTYPE_BF16, 70, 3, true);
    check_sparse((attention_form){4, 2, .head_size = 6}, DTYPE_F32, 200, 4, 7);
    check_sparse((attention_form){3, 1, .head_size = 33}, DTYPE_BF16, 90, 1, 5);
    check_sparse((attention_form){1, 1, .head_size = 2}, DTYPE_BF16, 200, 64, 1);
    check_many_sequences();
}
