// A pass is a list of phases, each of some stages. The order is block by block, and within a block
// chunk by chunk, so that a block's tiles serve every token of the step before they go.
#include "model/blocks/block.h"
#include "model/embedding.h"
#include "model/experts/balance.h"
#include "model/head.h"
#include "model/parallelism.h"
#include "model/update.h"

#include <assert.h>

typedef struct program program;

typedef struct {
    void (*run)(pass *p, program *whole, int64_t stage);
    int64_t stages;
} phase;

struct program {
    model *model;
    bool training;
    const phase *phases;
    int64_t head_groups;
    double scale, targets;
    target_sums sums;
    double balance;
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

static bool run(program *whole, const phase *phases, int count, const osp_observer *observer,
                osp_error *error) {
    model *self = whole->model;
    int64_t stages = 0;
    for (int i = 0; i < count; i++)
        stages += phases[i].stages;
    whole->phases = phases;
    bool done = self->workspace->parallelism->run(self, stages, run_stage, whole, observer, error);
    whole->phases = NULL;
    return done;
}

// ---- The phases

// For a phase that goes through the chunks again and again. Returns which time this is.
static int enter(pass *p, int64_t stage) {
    int64_t chunks = p->space->chunk_count;
    pass_enter_chunk(p, stage % chunks);
    p->first = p->chunk_index == 0;
    p->last = p->chunk_index == chunks - 1;
    return (int)(stage / chunks);
}

static void embed(pass *p, program *whole, int64_t stage) {
    (void)whole;
    enter(p, stage);
    embedding_forward(p);
}

static void forward(pass *p, program *whole, int64_t stage) {
    (void)whole;
    block_forward(p, enter(p, stage));
}

static void predict(pass *p, program *whole, int64_t stage) {
    (void)whole;
    enter(p, stage);
    head_logits(p);
}

static void score(pass *p, program *whole, int64_t stage) {
    const int64_t *groups = p->space->head_groups;
    head_loss(p, groups[stage], groups[stage + 1], (float)(whole->scale / whole->targets),
              &whole->sums);
}

static void balance(pass *p, program *whole, int64_t stage) {
    (void)stage;
    if (is_running(p))
        whole->balance = balance_settle(p, whole->scale);
}

// The disk has little to do in the backward pass, so the tables are updated alongside it.
static void backward(pass *p, program *whole, int64_t stage) {
    int blocks = whole->model->shape.block_count;
    block_backward(p, blocks - 1 - enter(p, stage));
    embedding_sweep(p, stage, blocks * p->space->chunk_count);
}

static void back_to_positions(pass *p, program *whole, int64_t stage) {
    (void)whole;
    enter(p, stage);
    embedding_backward_to_positions(p);
}

static void back_to_tokens(pass *p, program *whole, int64_t stage) {
    (void)whole;
    enter(p, stage);
    embedding_backward_to_tokens(p);
}

static void into_positions(pass *p, program *whole, int64_t stage) {
    (void)whole;
    table_backward(p, TABLE_POSITIONS, stage);
}

static void into_tokens(pass *p, program *whole, int64_t stage) {
    (void)whole;
    table_backward(p, TABLE_TOKENS, stage);
}

static int64_t trained_parts(const model *self, table_kind kind) {
    return table_is_trained(self, kind) ? listed_parts(self, kind) : 0;
}

// The tables whose rows go into the passed columns, one after another.
static void into_passed_tables(pass *p, program *whole, int64_t stage) {
    table_kind kind = TABLE_LAYER_INPUTS;
    for (; stage >= trained_parts(whole->model, kind); kind++)
        stage -= trained_parts(whole->model, kind);
    table_backward(p, kind, stage);
}

static int64_t passed_table_parts(const model *self) {
    int64_t parts = 0;
    for (table_kind kind = TABLE_LAYER_INPUTS; kind < TABLES; kind++)
        parts += trained_parts(self, kind);
    return parts;
}

// ---- Dividing the work

static void pack_chunks(model *self, const sequence *rows, int64_t count) {
    workspace *space = self->workspace;
    chunk *open = NULL;
    space->chunk_count = 0;
    space->with_places = NULL;
    for (int64_t i = 0; i < count; i++) {
        assert(rows[i].count > 0 && rows[i].count <= self->geometry.chunk_tokens);
        if (!open || open->tokens + rows[i].count > self->geometry.chunk_tokens) {
            assert(space->chunk_count < space->chunk_limit);
            open = &space->chunks[space->chunk_count++];
            *open = (chunk){.rows = &rows[i]};
        }
        open->count++;
        open->tokens += rows[i].count;
        open->scored += head_scored_tokens(&rows[i]);
    }
}

// The head takes several chunks at once, since each group reads all of its weight. Processes that
// work together must form the same groups, so they count every chunk as full.
static void group_for_head(program *whole) {
    workspace *space = whole->model->workspace;
    bool as_if_full = space->parallelism != &on_its_own && !space->one_head_group;
    for (int64_t i = 0, scored = 0; i < space->chunk_count; i++) {
        int64_t more = as_if_full ? whole->model->geometry.chunk_tokens : space->chunks[i].scored;
        assert(more <= space->head_tokens);
        if (!i || scored + more > space->head_tokens) {
            space->head_groups[whole->head_groups++] = i;
            scored = 0;
        }
        scored += more;
    }
    space->head_groups[whole->head_groups] = space->chunk_count;
}

static bool divide(program *whole, const sequence *rows, int64_t count,
                   const osp_observer *observer, osp_error *error) {
    model *self = whole->model;
    pack_chunks(self, rows, count);
    if (!self->workspace->parallelism->prepare(self, rows, count, whole->training, observer, error))
        return false;
    group_for_head(whole);
    return true;
}

// ---- The passes

int64_t model_kv_pages(const model *self) {
    return self->workspace->kv_pages;
}

int64_t model_recurrent_states(const model *self) {
    return self->workspace->recurrent_states;
}

tier model_cache_tier(const model *self, state_kind kind, int64_t index) {
    int64_t slowest = TIER_GPU;
    for (int i = 0; i < self->shape.block_count; i++) {
        const tensor *cache = &self->workspace->blocks[i].cache;
        if (cache->rows && cache->kind == kind)
            slowest = max64(slowest, store_tier(self->store, cache, index));
    }
    return (tier)slowest;
}

int64_t model_logit_rows(const model *self) {
    return self->workspace->head_tokens;
}

bool model_extend(model *self, const sequence *rows, int64_t count, const osp_observer *observer,
                  osp_error *error) {
    program whole = {.model = self};
    const phase phases[] = {{embed, 1}, {forward, self->shape.block_count}, {predict, 1}};
    return divide(&whole, rows, count, observer, error) &&
           run(&whole, phases, COUNT_OF(phases), observer, error);
}

const float *model_logits(const model *self, int64_t index) {
    const workspace *space = self->workspace;
    return (self->device->gpu ? space->host_logits : space->head.logits) +
           index * self->shape.vocabulary;
}

bool model_score(model *self, const sequence *rows, int64_t count, target_sums *sums,
                 const osp_observer *observer, osp_error *error) {
    program whole = {.model = self, .targets = 1, .sums = *sums};
    const phase phases[] = {{embed, 1}, {forward, self->shape.block_count}, {score, 1}};
    if (!model_flush(self, error) || !divide(&whole, rows, count, observer, error) ||
        (self->workspace->chunk_count && !run(&whole, phases, COUNT_OF(phases), observer, error)))
        return false;
    *sums = whole.sums;
    return true;
}

static void clear_squares(model *self) {
    int64_t floats = self->parameter_count * (int64_t)(sizeof(square_sums) / sizeof(float));
    self->device->ops.zero(self->device,
                           matrix_dense(self->workspace->squares, DTYPE_F32, 1, floats));
}

static double total_squares(model *self) {
    double total = 0;
    square_sums some[512]; // a GPU is waited for at each download
    for (int64_t first = 0; first < self->parameter_count; first += COUNT_OF(some)) {
        const int64_t count = min64(self->parameter_count - first, COUNT_OF(some));
        self->device->ops.download(self->device, some, self->workspace->squares + first,
                                   count * (int64_t)sizeof *some);
        for (const square_sums *own = some; own < some + count; own++)
            total += own->counted + own->taken_back + own->counted_again;
    }
    return total;
}

bool model_differentiate(model *self, const sequence *rows, int64_t count, double scale,
                         double targets, gradient_totals *totals, osp_error *error) {
    program whole = {.model = self, .training = true, .scale = scale, .targets = targets};
    if (!divide(&whole, rows, count, NULL, error))
        return false;
    clear_squares(self);
    balance_begin(self);

    int64_t chunks = self->workspace->chunk_count, blocks = self->shape.block_count;
    const phase phases[] = {
        {embed, chunks},
        {forward, blocks * chunks},
        {score, whole.head_groups},
        {balance, self->workspace->balance.experts > 0},
        {backward, blocks * chunks},
        {into_passed_tables, passed_table_parts(self)},
        {back_to_positions, chunks},
        {into_positions, trained_parts(self, TABLE_POSITIONS)},
        {back_to_tokens, chunks},
        {into_tokens, trained_parts(self, TABLE_TOKENS)},
    };
    if (!run(&whole, phases, COUNT_OF(phases), NULL, error))
        return false;
    finish_update(self);
    *totals =
        (gradient_totals){whole.sums.loss, total_squares(self), whole.balance, whole.sums.correct};
    return true;
}
