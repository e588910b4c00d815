// Whole rows are expanded into heads. Generation never is, not even for a prompt, so that no bit
// depends on how a row is cut. It caches [latent | shared key], and absorbs `expand`: each query
// goes back through its keys' rows, all heads attend to the latents as one shared key and value,
// and what they gather goes through their values' rows.
#include "model/blocks/latent_attention.h"

#include "base/quantized.h"
#include "model/blocks/spans.h"
#include "model/head_products.h"

// transformers does not hand these norms the config's epsilon.
static const norm_form latent_norm = {.epsilon = 1e-6f};

static int key_size(const latent_design *design) {
    return design->plain_size + design->turned_size;
}

static int cached_size(const latent_design *design) {
    return design->latent_rank + design->turned_size;
}

static int expanded_size(const latent_design *design) {
    return design->plain_size + design->value_size;
}

static head_rows key_rows(const latent_attention *self) {
    return (head_rows){self->expand.weight, self->design.heads, 0, self->design.plain_size};
}

static head_rows value_rows(const latent_attention *self) {
    const latent_design *design = &self->design;
    return (head_rows){self->expand.weight, design->heads, design->plain_size, design->value_size};
}

// ---- Parameters and memory

static void split_expand(latent_attention *self, builder *parts) {
    const latent_design *design = &self->design;
    self->expand.weight = split_parameter(parts, design->heads, design->plain_size);
    if (self->expand.weight == NO_PARAMETER)
        return;
    parameter_shape *keys =
        &BUFFER_ITEMS(&parts->parameters, parameter_shape)[self->expand.weight - 1];
    keys->rows = (int64_t)design->heads * design->latent_rank;
    keys->columns = design->plain_size;
    keys->transposed = keys->stored.flipped = true;
}

static void declare(block *base, builder *parts, const void *given) {
    latent_attention *self = (latent_attention *)base;
    const latent_design *design = given;
    const latent_names *names = &design->names;
    const int64_t width = parts->shape->width, heads = design->heads, rank = design->query_rank;
    self->design = *design;
    self->design.rotary.adjacent = design->interleaved;
    self->query_down = add_projection(parts, names->query_down, width, rank, design->biased);
    self->query_norm = add_norm(parts, names->query_norm, rank);
    self->queries =
        add_projection(parts, names->queries, rank ? rank : width, heads * key_size(design), false);
    self->compress =
        add_projection(parts, names->compress, width, cached_size(design), design->biased);
    self->latent_norm = add_norm(parts, names->latent_norm, design->latent_rank);
    self->expand = add_projection(parts, names->expand, design->latent_rank,
                                  heads * expanded_size(design), false);
    // A quantized weight can be cut into heads only between its panels.
    if (design->plain_size % QUANTIZED_PANEL || design->value_size % QUANTIZED_PANEL)
        keep_exact(parts, self->expand);
    if (design->split)
        split_expand(self, parts);
    self->output =
        add_projection(parts, names->output, heads * design->value_size, width, design->biased);
    parts->shape->cpu_only = "latent attention";
}

typedef struct {
    // Saved. What goes into a norm is f32.
    matrix query_latent, normed_query_latent;
    matrix compressed, cached; // [latent | shared key]: before, and after the norm and the turn
    matrix queries;            // as attention takes them
    matrix keys, values;       // of whole rows
    matrix attended, stats;
    // Scratch.
    float *sums, *other_sums; // whatever has to be summed in f32, one thing after another
    void *rounded;            // backward: a gradient in the compute type
    float *head_room;
    span_queue queue;
} buffers;

static bool absorbs(const block_room *room) {
    return room->model->job.kind == JOB_GENERATE;
}

static buffers take_buffers(const latent_attention *self, block_room *room) {
    const latent_design *design = &self->design;
    const int64_t heads = design->heads, cached = cached_size(design);
    const int64_t keys = heads * key_size(design), values = heads * design->value_size;
    buffers own = {0};
    own.query_latent = room_saved(room, DTYPE_F32, design->query_rank);
    own.normed_query_latent = room_saved(room, room->compute, design->query_rank);
    own.compressed = room_saved(room, DTYPE_F32, cached);
    own.cached = room_saved(room, room->compute, cached);
    own.queries = room_saved(room, room->compute, absorbs(room) ? heads * cached : keys);
    own.attended = room_saved(room, room->compute, values);
    own.stats = room_saved(room, DTYPE_F32, 2 * heads);
    own.queue = span_queue_carve(room);
    if (absorbs(room)) {
        own.sums = room_scratch(room, DTYPE_F32, max64(keys, heads * design->latent_rank)).data;
        own.other_sums =
            room_scratch(room, DTYPE_F32, max64(heads * design->plain_size, values)).data;
        own.head_room =
            room_scratch(room, DTYPE_F32, head_products_room(room->model, key_rows(self))).data;
        return own;
    }
    const int64_t widest = max64(keys, heads * expanded_size(design));
    own.keys = room_saved(room, room->compute, keys);
    own.values = room_saved(room, room->compute, values);
    own.sums = room_scratch(room, DTYPE_F32, room->training ? 2 * keys + values : widest).data;
    if (room->training) {
        const int64_t latents = max64(cached, design->query_rank);
        own.other_sums = room_scratch(room, DTYPE_F32, latents).data;
        own.rounded = room_scratch(room, room->compute, max64(widest, latents)).data;
    }
    return own;
}

static void carve(const block *base, block_room *room) {
    take_buffers((const latent_attention *)base, room);
}

static page_shape cache_page(const block *base, dtype compute) {
    return (page_shape){compute, PAGE_TOKENS,
                        cached_size(&((const latent_attention *)base)->design)};
}

// ---- Parts of a row

static matrix latent_of(const latent_design *design, matrix compressed) {
    return matrix_columns(compressed, 0, design->latent_rank);
}

// Of a query, a key, or what is compressed.
static matrix turned_of(const latent_design *design, matrix whole) {
    return matrix_columns(whole, whole.columns - design->turned_size, design->turned_size);
}

static matrix plain_of(const latent_design *design, matrix whole) {
    return matrix_columns(whole, 0, design->plain_size);
}

static matrix head_of(const latent_design *design, matrix all, int64_t head) {
    const int64_t size = all.columns / design->heads;
    return matrix_columns(all, head * size, size);
}

// Turns the last columns of each of the heads, which have `size` columns.
static void rotate(pass *p, const latent_design *design, matrix heads, int size, bool inverse) {
    const int64_t plain = size - design->turned_size;
    rotate_at(p, &design->rotary, matrix_columns(heads, plain, heads.columns - plain), size,
              p->space->places, inverse);
}

// ---- Forward

// Returns the f32 queries, in own->sums.
static matrix project_inputs(pass *p, const latent_attention *self, const buffers *own, matrix x) {
    const latent_design *design = &self->design;
    const matrix queries =
        per_token(p, own->sums, DTYPE_F32, (int64_t)design->heads * key_size(design));
    if (design->query_rank) {
        project(p, self->query_down, own->query_latent, x);
        normalize_as(p, latent_norm, self->query_norm, own->normed_query_latent, own->query_latent);
    }
    project(p, self->queries, queries, design->query_rank ? own->normed_query_latent : x);
    rotate(p, design, queries, key_size(design), false);

    project(p, self->compress, own->compressed, x);
    normalize_as(p, latent_norm, self->latent_norm, latent_of(design, own->cached),
                 latent_of(design, own->compressed));
    rotate(p, design, turned_of(design, own->compressed), design->turned_size, false);
    OP(p, convert, turned_of(design, own->cached), turned_of(design, own->compressed));
    return queries;
}

static attention_operands expanded_operands(const pass *p, const latent_attention *self,
                                            const buffers *own) {
    const latent_design *design = &self->design;
    const attention_form form = {
        .heads = design->heads,
        .key_heads = design->heads,
        .head_size = key_size(design),
        .value_size = design->value_size,
        .scale = design->scale,
        .dropout = dropout_at(p, design->dropout, self->output.weight, DROP_ATTENTION),
        .places = p->space->places};
    return (attention_operands){.form = form,
                                .queue = own->queue,
                                .queries = own->queries,
                                .keys = own->keys,
                                .values = own->values,
                                .stats = own->stats,
                                .attended = own->attended};
}

static void attend(pass *p, attention_operands *all, const buffers *own) {
    all->sums = per_token(p, own->sums, DTYPE_F32, all->attended.columns);
    OP(p, attend_begin, all->sums, all->stats);
    attend_chunk(p, all);
    OP(p, attend_end, &all->form, all->attended, all->sums, all->stats);
}

static void attend_expanded(pass *p, const latent_attention *self, const buffers *own,
                            matrix queries) {
    const latent_design *design = &self->design;
    const int64_t heads = design->heads;
    OP(p, convert, own->queries, queries);
    const matrix expanded = per_token(p, own->sums, DTYPE_F32, heads * expanded_size(design));
    (design->split ? project_parts : project)(p, self->expand, expanded,
                                              latent_of(design, own->cached));
    OP(p, convert, plain_of(design, by_head(own->keys, heads)),
       plain_of(design, by_head(expanded, heads)));
    OP(p, convert, by_head(own->values, heads),
       matrix_columns(by_head(expanded, heads), design->plain_size, design->value_size));
    for (int64_t head = 0; head < heads; head++)
        OP(p, convert, turned_of(design, head_of(design, own->keys, head)),
           turned_of(design, own->cached));
    attention_operands all = expanded_operands(p, self, own);
    attend(p, &all, own);
}

// The queries stay in f32 on their way back: a tile may cut a head's rows at an odd place.
static void attend_absorbed(pass *p, const latent_attention *self, const buffers *own,
                            matrix queries, tensor *cache) {
    const latent_design *design = &self->design;
    const int64_t heads = design->heads, latents = heads * design->latent_rank;
    const matrix plain = per_token(p, own->other_sums, DTYPE_F32, heads * design->plain_size);
    const matrix absorbed = per_token(p, own->sums, DTYPE_F32, latents);
    OP(p, convert, by_head(plain, heads), plain_of(design, by_head(queries, heads)));
    OP(p, convert, turned_of(design, by_head(own->queries, heads)),
       turned_of(design, by_head(queries, heads)));
    project_heads_back(p, key_rows(self), absorbed, plain, own->head_room);
    OP(p, convert, latent_of(design, by_head(own->queries, heads)), by_head(absorbed, heads));

    attention_operands all = {.form = {.heads = design->heads,
                                       .key_heads = 1,
                                       .head_size = cached_size(design),
                                       .value_size = design->latent_rank,
                                       .scale = design->scale},
                              .queue = own->queue,
                              .queries = own->queries,
                              .keys = own->cached,
                              .values = latent_of(design, own->cached),
                              .stats = own->stats,
                              .attended = per_token(p, own->queries.data, p->compute, latents),
                              .cache = cache,
                              .cached = own->cached};
    attend(p, &all, own);
    const matrix values = per_token(p, own->other_sums, DTYPE_F32, own->attended.columns);
    project_heads(p, value_rows(self), values, all.attended, own->head_room);
    OP(p, convert, own->attended, values);
}

static void forward(pass *p, const block *base, block_room room, matrix y, matrix x) {
    const latent_attention *self = (const latent_attention *)base;
    const buffers own = take_buffers(self, &room);
    const matrix queries = project_inputs(p, self, &own, x);
    if (absorbs(&room))
        attend_absorbed(p, self, &own, queries, room.cache);
    else
        attend_expanded(p, self, &own, queries);
    if (y.columns)
        project(p, self->output, y, own.attended);
}

// ---- Backward

// A gradient as the next product takes it. It lasts until the next call.
static matrix rounded(pass *p, const buffers *own, matrix gradient) {
    const matrix copy = per_token(p, own->rounded, p->compute, gradient.columns);
    OP(p, convert, copy, gradient);
    return copy;
}

// Returns the f32 [d_queries | d_keys | d_values], in own->sums.
static matrix attend_backward(pass *p, const latent_attention *self, const buffers *own,
                              matrix dy) {
    const matrix d_attended = per_token(p, own->sums, DTYPE_F32, own->attended.columns);
    project_backward(p, self->output, d_attended, false, dy, own->attended);
    attention_operands all = expanded_operands(p, self, own);
    all.d_attended = rounded(p, own, d_attended);
    all.gradient = per_token(p, own->sums, DTYPE_F32, 2 * own->keys.columns + own->values.columns);
    attend_chunk(p, &all);
    return all.gradient;
}

static void keys_and_values_backward(pass *p, const latent_attention *self, const buffers *own,
                                     matrix dx, matrix gradient, matrix x) {
    const latent_design *design = &self->design;
    const int64_t keys = own->keys.columns;
    const matrix d_keys = matrix_columns(gradient, keys, keys);
    const matrix d_values = matrix_columns(gradient, 2 * keys, own->values.columns);
    const matrix d_expanded =
        per_token(p, own->rounded, p->compute, (int64_t)design->heads * expanded_size(design));
    const matrix d_compressed = per_token(p, own->other_sums, DTYPE_F32, cached_size(design));
    const matrix d_shared = turned_of(design, d_compressed);
    OP(p, zero, d_shared);
    for (int64_t head = 0; head < design->heads; head++) {
        const matrix d_key = head_of(design, d_keys, head), to = head_of(design, d_expanded, head);
        OP(p, add, d_shared, d_shared, turned_of(design, d_key));
        OP(p, convert, plain_of(design, to), plain_of(design, d_key));
        OP(p, convert, matrix_columns(to, design->plain_size, design->value_size),
           head_of(design, d_values, head));
    }
    rotate(p, design, d_shared, design->turned_size, true);
    const matrix d_latent = latent_of(design, d_compressed),
                 latent = latent_of(design, own->cached);
    if (design->split)
        project_parts_backward(p, self->expand, d_latent, d_expanded, latent);
    else
        project_backward(p, self->expand, d_latent, false, d_expanded, latent);
    normalize_as_backward(p, latent_norm, self->latent_norm, d_latent,
                          latent_of(design, own->compressed), p->space->norm_sums);
    project_backward(p, self->compress, dx, false, rounded(p, own, d_compressed), x);
}

// It adds to dx.
static void queries_backward(pass *p, const latent_attention *self, const buffers *own, matrix dx,
                             matrix d_queries, matrix x) {
    const latent_design *design = &self->design;
    rotate(p, design, d_queries, key_size(design), true);
    if (!design->query_rank) {
        project_backward(p, self->queries, dx, true, rounded(p, own, d_queries), x);
        return;
    }
    const matrix d_latent = per_token(p, own->other_sums, DTYPE_F32, design->query_rank);
    project_backward(p, self->queries, d_latent, false, rounded(p, own, d_queries),
                     own->normed_query_latent);
    normalize_as_backward(p, latent_norm, self->query_norm, d_latent, own->query_latent,
                          p->space->norm_sums);
    project_backward(p, self->query_down, dx, true, rounded(p, own, d_latent), x);
}

static void backward(pass *p, const block *base, block_room room, matrix dx, matrix dy) {
    const latent_attention *self = (const latent_attention *)base;
    const buffers own = take_buffers(self, &room);
    const matrix gradient = attend_backward(p, self, &own, dy), x = dy; // which is used up
    block_input(p, base, &room, x);
    keys_and_values_backward(p, self, &own, dx, gradient, x);
    queries_backward(p, self, &own, dx, matrix_columns(gradient, 0, own.queries.columns), x);
}

const block_kind latent_attention_kind = {.bytes = sizeof(latent_attention),
                                          .declare = declare,
                                          .carve = carve,
                                          .cache_page = cache_page,
                                          .token_weights = all_block_weights,
                                          .forward = forward,
                                          .backward = backward};
