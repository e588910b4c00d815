// Keys are kept a page at a time, with a row for each token. A token's own key is needed only until
// its group is whole, so the group's key takes the row of its last token. The other rows stay, and
// serve again if that token was a wrong guess.
#include "model/blocks/indexer.h"

#include "model/blocks/spans.h"
#include "model/parallelism.h"
#include "model/weights.h"

enum { GROUPS_AT_ONCE = 4 * PAGE_TOKENS, QUERIES_AT_ONCE = 32 }; // that are scored

typedef struct {
    block base;
    indexer_design design;
    projection projection; // [queries | key]
    normalizer query_norm, key_norm;
} indexer;

static int64_t query_columns(const indexer *self) {
    return (int64_t)self->design.heads * self->design.head_size;
}

static void declare(block *base, builder *parts, const void *given) {
    indexer *self = (indexer *)base;
    const indexer_design *design = given;
    architecture *shape = parts->shape;
    self->design = *design;
    self->projection = add_projection(parts, design->names.projection, shape->width,
                                      query_columns(self) + design->head_size, false);
    keep_exact(parts, self->projection);
    keep_constant(parts, self->projection.weight);
    if (design->split)
        self->projection.weight = split_parameter(parts, 1, query_columns(self));
    self->query_norm = add_norm(parts, design->names.query_norm, design->head_size);
    self->key_norm = add_norm(parts, design->names.key_norm, design->head_size);
    keep_constant(parts, self->query_norm.weight);
    keep_constant(parts, self->key_norm.weight);
    shape->passed_columns =
        max64(shape->passed_columns, design->selection.column + design->selection.groups);
    shape->cpu_only = "the attention indexer";
}

static page_shape cache_page(const block *base, dtype compute) {
    return (page_shape){compute, PAGE_TOKENS, ((const indexer *)base)->design.head_size};
}

typedef struct {
    matrix projected, queries, keys; // f32, and then its parts in the compute type
    matrix key_scales, means;        // f32: the weight of the keys' norm; a page's groups
    token_place *places, *host_places;
    matrix group_keys; // that wait to be scored
    float *dots;
    matrix chosen, scores; // f32: of each query's best groups so far
} buffers;

static buffers take_buffers(const indexer *self, block_room *room) {
    const key_selection *selection = &self->design.selection;
    const int64_t size = self->design.head_size, groups = PAGE_TOKENS / selection->group_size;
    const bool chooses = job_may_select(room->model, selection);
    buffers own = {.projected = room_scratch(room, DTYPE_F32, query_columns(self) + size)};
    own.queries = room_scratch(room, room->compute, chooses ? query_columns(self) : 0);
    own.keys = room_scratch(room, room->compute, size);
    own.key_scales = room_rows(room, DTYPE_F32, 1, size);
    own.means = room_rows(room, DTYPE_F32, groups, size);
    own.places = ARENA_ARRAY(&room->scratch, token_place, groups);
    own.host_places = ARENA_ARRAY(&room->host_scratch, token_place, groups);
    if (!chooses)
        return own;
    own.group_keys = room_rows(room, room->compute, GROUPS_AT_ONCE, size);
    own.dots = room_rows(room, DTYPE_F32, min64(room->tokens, QUERIES_AT_ONCE) * self->design.heads,
                         GROUPS_AT_ONCE)
                   .data;
    own.chosen = matrix_columns(room->passed, selection->column, selection->groups);
    own.scores = room_scratch(room, DTYPE_F32, selection->groups);
    return own;
}

static void carve(const block *base, block_room *room) {
    take_buffers((const indexer *)base, room);
}

// One row of the chunk, on its way through the pages.
typedef struct {
    const indexer *indexer;
    const buffers *own;
    const sequence *row;
    int64_t first;           // its first token, in the chunk
    int64_t scored, waiting; // groups
} row_walk;

static bool selects(const indexer *self, const sequence *row) {
    return row->position + row->count > selection_limit(&self->design.selection);
}

// ---- Keys

// Gives a key to each group of the page at `position` that has become whole since its row `kept`.
static void compress(pass *p, const row_walk *walk, matrix page, int64_t position, int64_t kept) {
    const indexer_design *design = &walk->indexer->design;
    const buffers *own = walk->own;
    const int64_t size = design->selection.group_size, start = round_down(kept, size);
    const matrix whole = matrix_rows(page, start, round_down(page.rows, size) - start);
    const matrix means = matrix_rows(own->means, 0, whole.rows / size);
    if (!means.rows || !is_running(p))
        return;
    OP(p, convert, means, matrix_every(whole, 0, size));
    for (int64_t i = 1; i < size; i++)
        OP(p, add, means, means, matrix_every(whole, i, size));
    OP(p, scale, means, means, 1 / (float)size);
    OP(p, norm, p->model->shape.norm, means, means, own->key_scales, NO_MATRIX);
    for (int64_t i = 0; i < means.rows; i++) {
        own->host_places[i] = p->space->host_places[walk->first];
        own->host_places[i].position = (int32_t)(position + start + i * size);
    }
    OP(p, upload, own->places, own->host_places, means.rows * (int64_t)sizeof *own->places);
    rotate_at(p, &design->rotary, means, design->head_size, own->places, false);
    OP(p, convert, matrix_every(whole, size - 1, size), means);
}

// The row's page at `position`, up to its last token in this pass. Without a cache, its keys.
static matrix keys_acquire(pass *p, const row_walk *walk, tensor *cache, int64_t position) {
    const sequence *row = walk->row;
    const matrix fresh = matrix_rows(walk->own->keys, walk->first, row->count);
    const matrix page =
        row->pages ? page_acquire(p, cache, row, position, fresh)
                   : matrix_rows(fresh, position, min64(row->count - position, PAGE_TOKENS));
    const int64_t kept = max64(row->position - position, 0);
    if (kept < page.rows)
        compress(p, walk, page, position, kept);
    return page;
}

// ---- Choosing

static void score_waiting(pass *p, row_walk *walk) {
    const indexer_design *design = &walk->indexer->design;
    const buffers *own = walk->own;
    const sequence *row = walk->row;
    const int64_t size = design->selection.group_size;
    // Earlier queries see all that there is, or none of these groups.
    const int64_t start = max64(selection_limit(&design->selection), (walk->scored + 1) * size - 1);
    for (int64_t token = max64(start - row->position, 0), count;
         walk->waiting && token < row->count; token += count) {
        count = min64(row->count - token, QUERIES_AT_ONCE);
        const int64_t at = walk->first + token, lines = count * design->heads;
        const matrix dots = matrix_dense(own->dots, DTYPE_F32, lines, walk->waiting);
        OP(p, matmul, dots,
           matrix_dense(matrix_row(own->queries, at), p->compute, lines, design->head_size),
           matrix_rows(own->group_keys, 0, walk->waiting), MATMUL_TRANSPOSE_B);
        OP(p, choose_groups,
           (key_choice){design->selection.group_size, matrix_rows(own->chosen, at, count)},
           matrix_rows(own->scores, at, count), dots, walk->scored, row->position + token);
    }
    walk->scored += walk->waiting;
    walk->waiting = 0;
}

static void walk_row(pass *p, row_walk walk, tensor *cache) {
    const sequence *row = walk.row;
    const int64_t size = walk.indexer->design.selection.group_size;
    const bool chooses = selects(walk.indexer, row);
    for (int64_t at = chooses ? 0 : round_down(row->position, PAGE_TOKENS);
         at < row->position + row->count; at += PAGE_TOKENS) {
        const matrix page = keys_acquire(p, &walk, cache, at);
        if (chooses) {
            const matrix keys = matrix_every(page, size - 1, size);
            OP(p, convert, matrix_rows(walk.own->group_keys, walk.waiting, keys.rows), keys);
            walk.waiting += keys.rows;
        }
        if (row->pages)
            store_release(p->store, cache, row->pages[at / PAGE_TOKENS]);
        if (walk.waiting == GROUPS_AT_ONCE)
            score_waiting(p, &walk);
    }
    score_waiting(p, &walk);
}

// ---- The two passes

static bool any_selects(const pass *p, const indexer *self) {
    for (int64_t i = 0; i < p->chunk.count; i++)
        if (selects(self, &p->chunk.rows[i]))
            return true;
    return false;
}

static void project_keys(pass *p, const indexer *self, matrix y, matrix x, bool with_queries) {
    const int64_t queries = query_columns(self);
    parameter *keys = parameter_at(p, self->projection.weight);
    if (!self->design.split) {
        project_from(p, self->projection, y, x, with_queries ? 0 : queries);
        return;
    }
    const parallelism *team = p->space->parallelism;
    if (with_queries || team != &on_its_own)
        multiply_by_weight(p, keys - 1, matrix_columns(y, 0, queries), false, x);
    else
        OP(p, zero, y);
    multiply_by_weight(p, keys, matrix_columns(y, queries, y.columns - queries), false, x);
    add_adapter_term(p, self->projection, y, x);
}

static void forward(pass *p, const block *base, block_room room, matrix y, matrix x) {
    const indexer *self = (const indexer *)base;
    const indexer_design *design = &self->design;
    if (room.again)
        return;
    const buffers own = take_buffers(self, &room);
    const int64_t queries = query_columns(self);
    const bool chooses = any_selects(p, self), caches = p->chunk.rows[0].pages;
    const bool alone = p->space->parallelism == &on_its_own; // other ranks may have longer rows
    OP(p, zero, y);
    if (!job_may_select(p->model, &design->selection) || (!chooses && !caches && alone))
        return;
    project_keys(p, self, own.projected, x, chooses);
    OP(p, convert, own.keys, matrix_columns(own.projected, queries, design->head_size));
    vector_fetch(p, self->key_norm.weight, own.key_scales);
    if (chooses) {
        normalize(p, self->query_norm, own.queries, matrix_columns(own.projected, 0, queries));
        rotate_at(p, &design->rotary, own.queries, design->head_size, p->space->places, false);
    }
    for (int64_t i = 0, first = 0; i < p->chunk.count; first += p->chunk.rows[i++].count)
        if (caches || selects(self, &p->chunk.rows[i]))
            walk_row(p, (row_walk){self, &own, &p->chunk.rows[i], .first = first}, room.cache);
}

static void backward(pass *p, const block *base, block_room room, matrix dx, matrix dy) {
    (void)base, (void)room, (void)dy;
    OP(p, zero, dx);
}

const block_kind indexer_kind = {.bytes = sizeof(indexer),
                                 .declare = declare,
                                 .carve = carve,
                                 .cache_page = cache_page,
                                 .token_weights = all_block_weights,
                                 .forward = forward,
                                 .backward = backward};
