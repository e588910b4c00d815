// A loss works on one run of a token's logits at a time. One sweep over the vocabulary finds
// each token's softmax sum. In training, a second forms the logits' gradient: it has them back from
// the store, or computes them again.
#include "model/head.h"

#include "model/layers.h"
#include "model/weights.h"

#include <math.h>

enum { LOGIT_COLUMNS = 512 };

// Each run reads and writes all of the hidden rows' gradient, which a GPU would spend its time on.
static int64_t run_columns(const model *owner) {
    return owner->device->gpu ? round_up(2 * owner->shape.width, LOGIT_COLUMNS) : LOGIT_COLUMNS;
}

int64_t head_logit_columns(const model *owner) {
    return min64(owner->shape.vocabulary, run_columns(owner));
}

static bool keeps_logits(const model *owner) {
    return owner->geometry.keeps == KEEP_LOGITS_TOO;
}

head_buffers head_carve(const model *owner, arena *memory, arena *host_memory) {
    const workload *job = &owner->job;
    int64_t tokens = owner->workspace->head_tokens;
    int64_t columns = owner->parameters[owner->shape.head.weight].shape.columns;
    int64_t logits =
        job->kind == JOB_GENERATE ? owner->shape.vocabulary : head_logit_columns(owner);
    head_buffers own = {0};
    own.hidden = take_elements(memory, job->compute, tokens * columns);
    own.logits = take_elements(memory, DTYPE_F32, keeps_logits(owner) ? 0 : tokens * logits);
    own.states = ARENA_ARRAY(memory, loss_state, tokens);
    own.host_states = ARENA_ARRAY(host_memory, loss_state, tokens);
    own.targets = ARENA_ARRAY(memory, int32_t, tokens);
    if (job->kind == JOB_TRAIN) {
        own.d_hidden = take_elements(memory, DTYPE_F32, tokens * columns);
        own.d_hidden_run = take_elements(memory, DTYPE_F32, tokens * columns);
        own.d_logits = take_elements(memory, job->compute, tokens * logits);
    }
    return own;
}

// Tokens are scored in pairs, so that the weight's gradient pairs them alike in every chunk.
static bool is_scored(const sequence *row, int32_t token) {
    return token >= row->count - row->wanted ||
           (row->targets && (row->targets[token & ~1] >= 0 || row->targets[token | 1] >= 0));
}

int64_t head_scored_tokens(const sequence *row) {
    int64_t count = 0;
    for (int32_t token = 0; token < row->count; token++)
        count += is_scored(row, token);
    return count;
}

// Uploads, for each scored token of the chunk, its row in the stream or its target.
static void list_scored(pass *p, int32_t *to, bool targets) {
    int32_t *next = p->space->host_index, first = 0;
    for (int64_t i = 0; i < p->chunk.count && is_running(p); first += p->chunk.rows[i++].count) {
        const sequence *row = &p->chunk.rows[i];
        for (int32_t token = 0; token < row->count; token++)
            if (is_scored(row, token))
                *next++ = targets ? row->targets[token] : first + token;
    }
    OP(p, upload, to, p->space->host_index, p->chunk.scored * (int64_t)sizeof *to);
}

static parameter *head_weight(const pass *p) {
    return parameter_at(p, p->model->shape.head.weight);
}

static bool projects_out(const pass *p) {
    return p->model->shape.head.project_out.weight != NO_PARAMETER;
}

static matrix normalized_stream(pass *p, matrix stream) {
    matrix x = per_token(p, p->space->operand, p->compute, stream.columns);
    normalize(p, p->model->shape.head.norm, x, stream);
    return x;
}

// The head's input for the chunk's scored tokens.
static void gather_hidden(pass *p, matrix hidden) {
    matrix stream = matrix_columns(stream_acquire(p, p->training ? ACCESS_READ : ACCESS_CONSUME), 0,
                                   p->model->shape.width);
    matrix x = normalized_stream(p, stream);
    stream_release(p);
    if (projects_out(p)) {
        matrix projected = per_token(p, p->space->branch, DTYPE_F32, hidden.columns);
        project(p, p->model->shape.head.project_out, projected, x);
        x = projected;
    }
    list_scored(p, p->space->index, false);
    OP(p, gather_rows, hidden, x, p->space->index);
}

static void scatter_hidden_gradient(pass *p, matrix d_hidden) {
    const architecture *shape = &p->model->shape;
    const matrix whole = stream_acquire(p, ACCESS_UPDATE);
    matrix stream = matrix_columns(whole, 0, shape->width);
    if (shape->passed_columns)
        OP(p, zero, passed_columns(p, whole));
    matrix gradient = per_token(p, p->space->branch, DTYPE_F32, d_hidden.columns);
    OP(p, zero, gradient);
    list_scored(p, p->space->index, false);
    OP(p, scatter_add_rows, gradient, d_hidden, p->space->index);
    if (projects_out(p)) {
        matrix dy = per_token(p, p->space->spare_operand, p->compute, d_hidden.columns);
        OP(p, convert, dy, gradient);
        gradient = per_token(p, p->space->branch, DTYPE_F32, shape->width);
        project_backward(p, shape->head.project_out, gradient, false, dy,
                         normalized_stream(p, stream));
    }
    normalize_backward(p, shape->head.norm, gradient, stream);
    OP(p, convert, stream, gradient);
    stream_release(p);
}

static matrix hidden_rows(const pass *p, int64_t count) {
    return matrix_dense(p->space->head.hidden, p->compute, count, head_weight(p)->shape.columns);
}

static void finish_logits(pass *p, matrix logits) {
    if (p->model->shape.head.scale != 1)
        OP(p, scale, logits, logits, p->model->shape.head.scale);
    if (p->model->shape.head.cap > 0)
        OP(p, soft_cap, logits, p->model->shape.head.cap);
}

void head_logits(pass *p) {
    if (!p->chunk.scored)
        return;
    matrix hidden = hidden_rows(p, p->chunk.scored);
    gather_hidden(p, hidden);
    matrix logits =
        matrix_dense(p->space->head.logits, DTYPE_F32, hidden.rows, p->model->shape.vocabulary);
    project(p, (projection){p->model->shape.head.weight, NO_PARAMETER}, logits, hidden);
    finish_logits(p, logits);
    if (p->device->gpu)
        OP(p, download, p->space->host_logits, logits.data, logits.rows * logits.stride_bytes);
}

// A walk over the vocabulary, in pieces that lie within one tile of the weight and one run of ids.
typedef struct {
    matrix hidden;
    matrix run; // of logits
    int64_t id; // the piece's first
    weight_view weights;
    matrix logits;
} sweep;

static bool ends_run(const pass *p, const sweep *self) {
    int64_t end = self->id + self->logits.columns;
    return end % run_columns(p->model) == 0 || end == p->model->shape.vocabulary;
}

static matrix run_acquire(pass *p, int64_t index, int64_t tokens, bool again) {
    tensor *kept = &p->space->logits;
    if (!keeps_logits(p->model))
        return matrix_dense(p->space->head.logits, DTYPE_F32, tokens, head_logit_columns(p->model));
    if (p->training && !again)
        return store_fill(p->store, kept, index, 0, tokens);
    // An evaluation between steps computes in the tile, and keeps nothing.
    return matrix_rows(store_acquire(p->store, kept, index, ACCESS_CONSUME), 0, tokens);
}

// The next piece starts at `row` of the tile. `again` says that this is the second sweep.
static void piece_begin(pass *p, sweep *self, weight_view tile, int64_t row, bool again) {
    int64_t column = self->id % run_columns(p->model);
    if (!column)
        self->run = run_acquire(p, self->id / run_columns(p->model), self->hidden.rows, again);
    self->weights =
        weight_rows(tile, row, min64(run_columns(p->model) - column, tile.codes.rows - row));
    self->logits = matrix_columns(self->run, column, self->weights.codes.rows);
    if (again && keeps_logits(p->model))
        return;
    OP(p, matmul_weight, self->logits, self->hidden, self->weights, MATMUL_TRANSPOSE_B);
    finish_logits(p, self->logits);
}

static void piece_end(pass *p, sweep *self) {
    if (keeps_logits(p->model) && ends_run(p, self))
        store_release(p->store, &p->space->logits, self->id / run_columns(p->model));
    self->id += self->logits.columns;
}

static void scan_vocabulary(pass *p, matrix hidden) {
    parameter *weight = head_weight(p);
    sweep piece = {.hidden = hidden};
    for (int64_t tile = 0; tile < parameter_tiles(weight); tile++) {
        weight_view w = weight_acquire(p, weight, tile);
        for (int64_t row = 0; row < w.codes.rows; row += piece.logits.columns) {
            piece_begin(p, &piece, w, row, false);
            OP(p, loss_scan, p->space->head.states, piece.logits, piece.id, p->space->head.targets);
            piece_end(p, &piece);
        }
        weight_release(p, weight, tile);
    }
}

static void add_losses(pass *p, int64_t first, int64_t end, int64_t scored, target_sums *sums) {
    const loss_state *state = p->space->head.host_states;
    OP(p, download, p->space->head.host_states, p->space->head.states,
       scored * (int64_t)sizeof *state);
    for (const chunk *each = p->space->chunks + first; each < p->space->chunks + end; each++) {
        for (const sequence *row = each->rows; row < each->rows + each->count; row++) {
            for (int32_t token = 0; token < row->count; token++) {
                if (row->targets[token] >= 0) {
                    const double own =
                        (double)state->maximum - state->target_logit + log(state->sum);
                    sums->loss += own;
                    sums->correct += state->target_logit >= state->maximum && isfinite(own);
                    if (row->logprobs)
                        row->logprobs[token] = (float)-own;
                }
                state += is_scored(row, token);
            }
        }
    }
}

// The gradient of the hidden rows is a sum over the whole vocabulary. Added in one run, most terms
// would vanish beside the target's, so each fixed run of ids is summed on its own.
static void add_to_hidden_gradient(pass *p, matrix d_hidden, matrix d_logits, const sweep *piece) {
    matrix run =
        matrix_dense(p->space->head.d_hidden_run, DTYPE_F32, d_hidden.rows, d_hidden.columns);
    OP(p, matmul_weight, run, d_logits, piece->weights,
       piece->id % run_columns(p->model) ? MATMUL_ACCUMULATE : 0);
    if (ends_run(p, piece))
        OP(p, add, d_hidden, d_hidden, run);
}

static void vocabulary_backward(pass *p, matrix d_hidden, matrix hidden, float scale) {
    parameter *weight = head_weight(p);
    sweep piece = {.hidden = hidden};
    OP(p, zero, d_hidden);
    for (int64_t tile = 0; tile < parameter_tiles(weight); tile++) {
        weight_view w = weight_acquire(p, weight, tile);
        matrix sums = weight->trainable ? gradient_acquire(p, weight, tile) : NO_MATRIX;
        for (int64_t row = 0; row < w.codes.rows; row += piece.logits.columns) {
            piece_begin(p, &piece, w, row, true);
            matrix d_logits = matrix_dense(p->space->head.d_logits, p->compute, hidden.rows,
                                           piece.logits.columns);
            OP(p, loss_backward, d_logits, piece.logits, piece.id, p->space->head.targets,
               p->space->head.states, scale);
            if (p->model->shape.head.cap > 0)
                OP(p, soft_cap_backward, d_logits, piece.logits, p->model->shape.head.cap);
            add_to_hidden_gradient(p, d_hidden, d_logits, &piece);
            if (weight->trainable)
                OP(p, matmul, matrix_rows(sums, row, piece.logits.columns), d_logits, hidden,
                   MATMUL_TRANSPOSE_A | (p->first ? 0 : MATMUL_ACCUMULATE));
            piece_end(p, &piece);
        }
        if (weight->trainable)
            gradient_release(p, weight, tile, sums);
        weight_release(p, weight, tile);
    }
}

void head_loss(pass *p, int64_t first, int64_t end, float scale, target_sums *sums) {
    const int64_t chunks = p->space->chunk_count;
    matrix hidden = hidden_rows(p, 0);
    for (int64_t i = first; i < end; i++) {
        pass_enter_chunk(p, i);
        gather_hidden(p, matrix_rows(hidden, hidden.rows, p->chunk.scored));
        list_scored(p, p->space->head.targets + hidden.rows, true);
        hidden.rows += p->chunk.scored;
    }
    scan_vocabulary(p, hidden);
    if (is_running(p))
        add_losses(p, first, end, hidden.rows, sums);
    if (!p->training)
        return;

    matrix d_hidden = matrix_dense(p->space->head.d_hidden, DTYPE_F32, hidden.rows, hidden.columns);
    p->first = first == 0;
    p->last = end == chunks;
    vocabulary_backward(p, d_hidden, hidden, scale * p->model->shape.head.scale);
    for (int64_t i = first, row = 0; i < end; i++) {
        pass_enter_chunk(p, i);
        p->first = i == 0;
        p->last = i == chunks - 1;
        scatter_hidden_gradient(p, matrix_rows(d_hidden, row, p->chunk.scored));
        row += p->chunk.scored;
    }
}
