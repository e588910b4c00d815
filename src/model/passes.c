// A pass is a list of phases, each of some stages. The order is block by block, and within a block
// chunk by chunk, so that a block's tiles serve every token of the step before they go.
#include "base/random.h"
#include "model/exchange.h"

#include <assert.h>

const sequence idle_row = {.ids = (const int32_t[IDLE_TOKENS]){0},
                           .targets = (const int32_t[IDLE_TOKENS]){-1, -1},
                           .count = IDLE_TOKENS,
                           .length = IDLE_TOKENS,
                           .wanted = IDLE_TOKENS};

pass pass_begin(model *self) {
    bool rehearsing = store_is_rehearsing(self->store);
    bool idle = rehearsing || store_has_failed(self->store);
    return (pass){.model = self,
                  .space = self->workspace,
                  .store = self->store,
                  .device = idle ? (backend *)&idle_backend : self->device,
                  .compute = self->job.compute,
                  .turn = store_is_surveying(self->store) ? TURN_SURVEY
                          : rehearsing                    ? TURN_REHEARSAL
                                                          : TURN_RUN};
}

void pass_enter_chunk(pass *p, int64_t index) {
    p->chunk = p->space->chunks[index];
    p->chunk_index = index;
    int64_t long_after = p->model->shape.rotaries[0].long_after;
    token_place *next = p->space->host_places;
    for (int64_t i = 0; i < p->chunk.count && is_running(p); i++) {
        const sequence *row = &p->chunk.rows[i];
        for (int32_t position = row->position; position < row->position + row->count; position++)
            *next++ = (token_place){position, long_after && row->length > long_after,
                                    random_derive(row->random_key, (uint64_t)position)};
    }
    OP(p, upload, p->space->places, p->space->host_places, p->chunk.tokens * (int64_t)sizeof *next);
}

matrix stream_acquire(pass *p, tile_access access) {
    tensor *stream = &p->space->stream;
    if (access == ACCESS_REPLACE)
        return store_fill(p->store, stream, p->chunk_index, 0, p->chunk.tokens);
    return matrix_rows(store_acquire(p->store, stream, p->chunk_index, access), 0, p->chunk.tokens);
}

void stream_release(pass *p) {
    store_release(p->store, &p->space->stream, p->chunk_index);
}

void drop(pass *p, dropout_form form, matrix x) {
    if (form.probability > 0)
        OP(p, dropout, form, x, p->space->places);
}

typedef struct program program;

typedef struct {
    void (*run)(pass *p, program *whole, int64_t stage);
    int64_t stages;
} phase;

struct program {
    model *model;
    bool training;
    const phase *phases;
    int64_t chunks, head_groups;
    float loss_scale;
    double loss;
};

static void run_stage(void *context, int64_t stage) {
    program *whole = context;
    const phase *current = whole->phases;
    for (; stage >= current->stages; current++)
        stage -= current->stages;
    pass p = pass_begin(whole->model);
    p.training = whole->training;
    current->run(&p, whole, stage);
}

// A failure on any rank spares all of them the rest of the work.
static void run_stage_in_step(void *context, int64_t stage) {
    model *self = ((program *)context)->model;
    run_stage(context, stage);
    if (store_is_rehearsing(self->store))
        return;
    if (store_has_failed(self->store))
        comm_raise_alarm(self->comm);
    else if (comm_is_alarmed(self->comm))
        store_fail(self->store, &(osp_error){OSP_ERROR_STOPPED, "another rank has failed"});
}

static bool run_in_step(program *whole, int64_t stages, osp_error *error) {
    model *self = whole->model;
    if (self->job.kind != JOB_GENERATE)
        survey_gathers(self, stages, run_stage, whole);
    bool done = store_run_through(self->store, stages, run_stage_in_step, whole, error);
    if (comm_vote(self->comm, "ending a pass", done, error))
        return true;
    store_fail(self->store, error);
    return false;
}

static bool run(program *whole, const phase *phases, int count, const osp_observer *observer,
                osp_error *error) {
    int64_t stages = 0;
    for (int i = 0; i < count; i++)
        stages += phases[i].stages;
    whole->phases = phases;
    bool done = model_is_in_step(whole->model)
                    ? run_in_step(whole, stages, error)
                    : store_run(whole->model->store, stages, run_stage, whole, observer, error);
    whole->phases = NULL;
    return done;
}

static void enter(pass *p, const program *whole, int64_t stage) {
    pass_enter_chunk(p, stage % whole->chunks);
    p->first = p->chunk_index == 0;
    p->last = p->chunk_index == whole->chunks - 1;
}

static int64_t table_parts(const model *self, table_kind kind) {
    return divide_up(self->workspace->rows_used[kind], self->geometry.chunk_tokens);
}

static bool is_fetched(const model *self, table_kind kind) {
    return self->comm && self->workspace->exchange->fetched[kind].rows;
}

static bool is_trained(const model *self, table_kind kind) {
    return table_of(self, kind) && table_of(self, kind)->trainable;
}

static int64_t fetched_parts(const model *self, table_kind kind) {
    return is_fetched(self, kind) ? table_parts(self, kind) : 0;
}

static int64_t fetches(const model *self) {
    return fetched_parts(self, TABLE_TOKENS) + fetched_parts(self, TABLE_POSITIONS);
}

static void fetch(pass *p, program *whole, int64_t stage) {
    int64_t of_tokens = fetched_parts(whole->model, TABLE_TOKENS);
    if (stage < of_tokens)
        fetch_rows(p, TABLE_TOKENS, stage);
    else
        fetch_rows(p, TABLE_POSITIONS, stage - of_tokens);
}

static void embed(pass *p, program *whole, int64_t stage) {
    enter(p, whole, stage);
    embedding_forward(p);
}

static void forward(pass *p, program *whole, int64_t stage) {
    enter(p, whole, stage);
    block_forward(p, (int)(stage / whole->chunks));
}

static void predict(pass *p, program *whole, int64_t stage) {
    enter(p, whole, stage);
    head_logits(p);
}

static void score(pass *p, program *whole, int64_t stage) {
    const int64_t *groups = p->space->head_groups;
    head_loss(p, groups[stage], groups[stage + 1], whole->chunks, whole->loss_scale, &whole->loss);
}

// The disk has little to do in the backward pass, so the tables are updated alongside it.
static void backward(pass *p, program *whole, int64_t stage) {
    int blocks = p->model->shape.block_count;
    enter(p, whole, stage);
    block_backward(p, blocks - 1 - (int)(stage / whole->chunks));
    embedding_sweep(p, stage, blocks * whole->chunks);
}

static void back_to_positions(pass *p, program *whole, int64_t stage) {
    enter(p, whole, stage);
    embedding_backward_to_positions(p);
}

static void back_to_tokens(pass *p, program *whole, int64_t stage) {
    enter(p, whole, stage);
    embedding_backward_to_tokens(p);
}

static int64_t trained_parts(const model *self, table_kind kind) {
    return is_trained(self, kind) ? table_parts(self, kind) : 0;
}

static void into_positions(pass *p, program *whole, int64_t stage) {
    table_backward(p, TABLE_POSITIONS, stage, whole->chunks);
}

static void into_tokens(pass *p, program *whole, int64_t stage) {
    table_backward(p, TABLE_TOKENS, stage, whole->chunks);
}

static void settle(pass *p, program *whole, int64_t stage) {
    (void)whole, (void)stage;
    finish_reductions(p);
}

static void spread(pass *p, program *whole, int64_t stage) {
    parameter *each = &whole->model->parameters[stage];
    if (each->trainable && !each->gradient.shard.ranks)
        spread_gradient(p, each);
}

static int64_t pack_chunks(model *self, const sequence *rows, int64_t count) {
    workspace *space = self->workspace;
    int64_t chunks = 0;
    chunk *open = NULL;
    for (int64_t i = 0; i < count; i++) {
        assert(rows[i].count > 0 && rows[i].count <= self->geometry.chunk_tokens);
        if (!open || open->tokens + rows[i].count > self->geometry.chunk_tokens) {
            assert(chunks < space->chunk_limit);
            open = &space->chunks[chunks++];
            *open = (chunk){.rows = &rows[i]};
        }
        open->count++;
        open->tokens += rows[i].count;
        open->scored += head_scored_tokens(&rows[i]);
    }
    return chunks;
}

// Ranks that are in step must all form the same groups, whatever their chunks hold.
static void group_for_head(program *whole) {
    workspace *space = whole->model->workspace;
    bool as_if_full = space->in_step && !space->one_head_group;
    for (int64_t i = 0, scored = 0; i < whole->chunks; i++) {
        int64_t more = as_if_full ? whole->model->geometry.chunk_tokens : space->chunks[i].scored;
        assert(more <= space->head_tokens);
        if (!i || scored + more > space->head_tokens) {
            space->head_groups[whole->head_groups++] = i;
            scored = 0;
        }
        scored += more;
    }
    space->head_groups[whole->head_groups] = whole->chunks;
}

static void list_table_rows(const program *whole, const sequence *rows, int64_t count) {
    model *self = whole->model;
    workspace *space = self->workspace;
    for (table_kind kind = TABLE_TOKENS; kind <= TABLE_POSITIONS; kind++) {
        space->rows_used[kind] = 0;
        if (is_fetched(self, kind) || (whole->training && is_trained(self, kind)))
            space->rows_used[kind] = (space->in_step ? list_shared_rows : table_rows_used)(
                self, kind, rows, count, space->looked_up[kind]);
    }
}

// Packs whole sequences into chunks, as many as on any other rank that is in step.
static bool divide(program *whole, const sequence *rows, int64_t count,
                   const osp_observer *observer, osp_error *error) {
    model *self = whole->model;
    int64_t own = whole->chunks = pack_chunks(self, rows, count);
    if (model_is_in_step(self) &&
        (!may_continue(observer, error) ||
         !comm_most(self->comm, "starting a pass", &whole->chunks, 1, error)))
        return false;
    for (int64_t i = own; i < whole->chunks; i++)
        self->workspace->chunks[i] = (chunk){&idle_row, 1, IDLE_TOKENS, IDLE_TOKENS};
    group_for_head(whole);
    list_table_rows(whole, rows, count);
    return true;
}

bool model_extend(model *self, const sequence *rows, int64_t count, const osp_observer *observer,
                  osp_error *error) {
    program whole = {.model = self};
    if (!divide(&whole, rows, count, observer, error))
        return false;
    const phase phases[] = {
        {fetch, fetches(self)}, {embed, 1}, {forward, self->shape.block_count}, {predict, 1}};
    return run(&whole, phases, COUNT_OF(phases), observer, error);
}

void model_logits(model *self, int64_t index, float *host_logits) {
    int64_t count = self->shape.vocabulary;
    self->device->ops.download(self->device, host_logits,
                               self->workspace->head.logits + index * count,
                               count * (int64_t)sizeof *host_logits);
}

bool model_score(model *self, const sequence *rows, int64_t count, double *loss,
                 const osp_observer *observer, osp_error *error) {
    program whole = {.model = self, .loss = *loss};
    if (!model_flush(self, error) || !divide(&whole, rows, count, observer, error))
        return false;
    const phase phases[] = {
        {fetch, fetches(self)}, {embed, 1}, {forward, self->shape.block_count}, {score, 1}};
    if (whole.chunks && !run(&whole, phases, COUNT_OF(phases), observer, error))
        return false;
    *loss = whole.loss;
    return true;
}

static double total_squares(model *self) {
    double total = 0, parts[3];
    for (int64_t i = 0; i < self->parameter_count; i++) {
        self->device->ops.download(self->device, parts, self->workspace->squares + 3 * i,
                                   sizeof parts);
        total += parts[0] + parts[1] + parts[2];
    }
    return total;
}

bool model_differentiate(model *self, const sequence *rows, int64_t count, float loss_scale,
                         gradient_totals *totals, osp_error *error) {
    program whole = {.model = self, .training = true, .loss_scale = loss_scale};
    if (!divide(&whole, rows, count, NULL, error))
        return false;
    self->device->ops.zero(self->device, matrix_dense(self->workspace->squares, DTYPE_F32, 1,
                                                      (int64_t)6 * self->parameter_count));

    int64_t chunks = whole.chunks, blocks = self->shape.block_count;
    const phase phases[] = {
        {fetch, fetches(self)},
        {embed, chunks},
        {forward, blocks * chunks},
        {score, whole.head_groups},
        {backward, blocks * chunks},
        {back_to_positions, chunks},
        {into_positions, trained_parts(self, TABLE_POSITIONS)},
        {back_to_tokens, chunks},
        {settle, model_is_in_step(self)},
        {into_tokens, trained_parts(self, TABLE_TOKENS)},
        {spread, model_is_in_step(self) ? self->parameter_count : 0},
    };
    if (!run(&whole, phases, COUNT_OF(phases), NULL, error))
        return false;
    finish_update(self);
    double sums[] = {whole.loss, total_squares(self)};
    if (!comm_sum(self->comm, "adding up a step", sums, COUNT_OF(sums), error))
        return false;
    // Rows' squares are added and taken away in different orders.
    *totals = (gradient_totals){sums[0], sums[1] < 0 ? 0 : sums[1]};
    return true;
}

void model_update(model *self, adam_step plain, adam_step decayed) {
    assert(!self->update_pending);
    self->update_pending = true;
    self->update[0] = plain;
    self->update[1] = decayed;
    forget_copies(self);
}

static void update_parameter(void *context, int64_t stage) {
    pass p = pass_begin(context);
    parameter *each = &p.model->parameters[stage];
    for (int64_t tile = 0; each->trainable && tile < parameter_tiles(each); tile++)
        apply_update(&p, each, tile);
}

// Not in step with other ranks: one may have to give up its placement on its own.
bool model_flush(model *self, osp_error *error) {
    if (self->update_pending &&
        !store_run(self->store, self->parameter_count, update_parameter, self, NULL, error))
        return false;
    finish_update(self);
    return true;
}
