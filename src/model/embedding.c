#include "model/embedding.h"

#include "model/layers.h"
#include "model/parallelism.h"
#include "model/update.h"
#include "model/weights.h"

#include <stdlib.h>

// NULL for a table of any other kind.
static const ngram_hash *hash_of(const model *self, table_kind kind) {
    return kind < TABLE_NGRAMS ? NULL : &self->shape.embedding.ngrams[kind - TABLE_NGRAMS];
}

parameter *table_of(const model *self, table_kind kind) {
    const ngram_hash *hash = hash_of(self, kind);
    if (hash)
        return hash->heads ? &self->parameters[hash->table] : NULL;
    const int index = kind == TABLE_TOKENS      ? self->shape.embedding.tokens
                      : kind == TABLE_POSITIONS ? self->shape.embedding.positions
                                                : self->shape.embedding.layer_inputs;
    return index == NO_PARAMETER ? NULL : &self->parameters[index];
}

bool table_is_trained(const model *self, table_kind kind) {
    return table_of(self, kind) && table_of(self, kind)->trainable;
}

bool is_lookup_only(const model *self, const parameter *which) {
    for (table_kind kind = 0; kind < TABLES; kind++)
        if (which == table_of(self, kind))
            return which != &self->parameters[self->shape.head.weight];
    return false;
}

bool is_ngram_table(const model *self, const parameter *which) {
    for (table_kind kind = TABLE_NGRAMS; kind < TABLES; kind++)
        if (which == table_of(self, kind))
            return true;
    return false;
}

int table_heads(const model *self, table_kind kind) {
    return hash_of(self, kind) ? hash_of(self, kind)->heads : 1;
}

int most_table_heads(const model *self) {
    return (int)max64(table_heads(self, TABLE_NGRAMS), 1); // all tables of n-grams are alike
}

int32_t table_row(const model *self, table_kind kind, int head, const sequence *row,
                  int32_t token) {
    if (hash_of(self, kind))
        return ngram_row(hash_of(self, kind), head, row->ids + token, row->position + token);
    return kind != TABLE_POSITIONS ? row->ids[token]
                                   : row->position + token + self->shape.embedding.position_offset;
}

static int compare_rows(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

int64_t list_table_rows(const model *self, table_kind kind, const sequence *rows, int64_t count,
                        int32_t *listed) {
    int64_t total = 0, distinct = 0;
    for (int64_t i = 0; i < count; i++)
        for (int32_t token = 0; token < rows[i].count; token++)
            for (int head = 0; head < table_heads(self, kind); head++)
                listed[total++] = table_row(self, kind, head, &rows[i], token);
    qsort(listed, (size_t)total, sizeof *listed, compare_rows);
    for (int64_t i = 0; i < total; i++)
        if (!distinct || listed[i] != listed[distinct - 1])
            listed[distinct++] = listed[i];
    return distinct;
}

int64_t listed_parts(const model *self, table_kind kind) {
    return divide_up(self->workspace->looked_up[kind].count, self->geometry.chunk_tokens);
}

row_list listed_part(const model *self, table_kind kind, int64_t part) {
    const row_list *all = &self->workspace->looked_up[kind];
    int64_t limit = self->geometry.chunk_tokens;
    return (row_list){all->host_rows + part * limit, min64(limit, all->count - part * limit)};
}

int64_t operand_columns(const model *self) {
    return max64(self->shape.width, table_of(self, TABLE_TOKENS)->shape.columns);
}

table_buffers table_carve(const model *owner, arena *memory) {
    const parameter *trained = table_of(owner, TABLE_TOKENS);
    int64_t columns = operand_columns(owner);
    for (table_kind kind = TABLE_LAYER_INPUTS; kind < TABLES; kind++) {
        const parameter *table = table_of(owner, kind);
        columns = max64(columns, table ? table->shape.columns * table_heads(owner, kind) : 0);
        trained = table && table->trainable ? table : trained;
    }
    const int64_t elements = owner->geometry.chunk_tokens * columns;
    table_buffers own = {0};
    own.values = take_elements(memory, DTYPE_F32, elements);
    own.other = take_elements(memory, DTYPE_F32, elements);
    if (owner->job.kind == JOB_TRAIN && trained->trainable) {
        own.low_half =
            take_elements(memory, trained->low_half.type, trained->low_half.rows ? elements : 0);
        own.gradient = take_elements(memory, owner->job.compute, elements);
        for (int i = 0; i < 2; i++)
            own.moments[i] = take_elements(memory, DTYPE_F32, elements);
    }
    return own;
}

// ---- Forward

static float table_scale(const model *self, table_kind kind) {
    return kind == TABLE_TOKENS         ? self->shape.embedding.scale
           : kind == TABLE_LAYER_INPUTS ? self->shape.embedding.layer_input_scale
                                        : 1;
}

// Where a table's rows go in the stream, and where their gradient comes back.
static matrix table_columns(const pass *p, table_kind kind, matrix stream) {
    const ngram_hash *hash = hash_of(p->model, kind);
    return matrix_columns(kind >= TABLE_LAYER_INPUTS ? passed_columns(p, stream) : stream,
                          hash ? hash->column : 0,
                          table_of(p->model, kind)->shape.columns * table_heads(p->model, kind));
}

// For each of the chunk's tokens, where its table row is in `rows`; -1 if absent or `left_out`.
static const int32_t *index_among(pass *p, table_kind kind, int head, const int32_t *rows,
                                  int64_t count, int32_t left_out) {
    int32_t *next = p->space->host_index;
    for (int64_t i = 0; i < p->chunk.count && is_running(p); i++) {
        for (int32_t token = 0; token < p->chunk.rows[i].count; token++) {
            int32_t row = table_row(p->model, kind, head, &p->chunk.rows[i], token);
            const int32_t *found = bsearch(&row, rows, (size_t)count, sizeof row, compare_rows);
            *next++ = found && row != left_out ? (int32_t)(found - rows) : -1;
        }
    }
    OP(p, upload, p->space->index, p->space->host_index, p->chunk.tokens * (int64_t)sizeof *next);
    return p->space->index;
}

static void look_up(pass *p, table_kind kind, matrix to) {
    if (!is_running(p))
        return;
    int32_t *rows = p->space->host_rows;
    int64_t count = list_table_rows(p->model, kind, p->chunk.rows, p->chunk.count, rows);
    matrix values = p->space->parallelism->look_up(p, kind, rows, count);
    for (int head = 0; head < table_heads(p->model, kind); head++)
        OP(p, gather_rows, matrix_columns(to, head * values.columns, values.columns), values,
           index_among(p, kind, head, rows, count, -1));
    if (table_scale(p->model, kind) != 1)
        OP(p, scale, to, to, table_scale(p->model, kind));
}

static bool projects_in(const pass *p) {
    return p->model->shape.embedding.project_in.weight != NO_PARAMETER;
}

static matrix unprojected_tokens(pass *p) {
    int64_t columns = table_of(p->model, TABLE_TOKENS)->shape.columns;
    matrix tokens = per_token(p, p->space->operand, p->compute, columns);
    look_up(p, TABLE_TOKENS, tokens);
    return tokens;
}

// What the norm is applied to.
static matrix summed_tables(pass *p) {
    matrix sum = per_token(p, p->space->branch, DTYPE_F32, p->model->shape.width);
    if (projects_in(p))
        project(p, p->model->shape.embedding.project_in, sum, unprojected_tokens(p));
    else
        look_up(p, TABLE_TOKENS, sum);
    if (table_of(p->model, TABLE_POSITIONS)) {
        matrix positions = per_token(p, p->space->table.other, DTYPE_F32, sum.columns);
        look_up(p, TABLE_POSITIONS, positions);
        OP(p, add, sum, sum, positions);
    }
    return sum;
}

static dropout_form embedding_dropout(const pass *p) {
    const architecture *shape = &p->model->shape;
    return dropout_at(p, shape->embedding.dropout, shape->embedding.tokens, DROP_OUTPUT);
}

void embedding_forward(pass *p) {
    matrix sum = summed_tables(p);
    const matrix whole = stream_acquire(p, ACCESS_REPLACE);
    matrix stream = matrix_columns(whole, 0, sum.columns);
    normalize(p, p->model->shape.embedding.norm, stream, sum);
    drop(p, embedding_dropout(p), stream);
    if (p->model->shape.passed_columns)
        OP(p, zero, passed_columns(p, whole));
    for (table_kind kind = TABLE_LAYER_INPUTS; kind < TABLES; kind++)
        if (table_of(p->model, kind))
            look_up(p, kind, table_columns(p, kind, whole));
    stream_release(p);
}

// ---- Backward

void embedding_sweep(pass *p, int64_t part, int64_t parts) {
    for (table_kind kind = 0; kind < TABLES; kind++) {
        parameter *table = table_of(p->model, kind);
        if (!table_is_trained(p->model, kind) || !is_lookup_only(p->model, table))
            continue;
        int64_t tiles = parameter_tiles(table);
        for (int64_t tile = tiles * part / parts; tile < tiles * (part + 1) / parts; tile++) {
            apply_update(p, table, tile);
            if (!tensor_held(&table->gradient, tile).count)
                continue;
            OP(p, zero, store_acquire(p->store, &table->gradient, tile, ACCESS_REPLACE));
            store_release(p->store, &table->gradient, tile);
        }
    }
}

void embedding_backward_to_positions(pass *p) {
    normalizer norm = p->model->shape.embedding.norm;
    matrix gradient = matrix_columns(stream_acquire(p, ACCESS_UPDATE), 0, p->model->shape.width);
    drop(p, embedding_dropout(p), gradient);
    if (norm.weight != NO_PARAMETER)
        normalize_backward(p, norm, gradient, summed_tables(p));
    stream_release(p);
}

void embedding_backward_to_tokens(pass *p) {
    if (!projects_in(p))
        return;
    matrix stream = stream_acquire(p, ACCESS_UPDATE), tokens = unprojected_tokens(p);
    matrix dy = per_token(p, p->space->spare_operand, p->compute, p->model->shape.width);
    OP(p, convert, dy, matrix_columns(stream, 0, dy.columns));
    project_backward(p, p->model->shape.embedding.project_in,
                     matrix_columns(stream, 0, tokens.columns), false, dy, tokens);
    stream_release(p);
}

// Adds the chunk's gradient to the sums of the listed rows. Few heads have any of those.
static void add_to_listed(pass *p, table_kind kind, row_list listed, matrix sums) {
    const bool by_id = kind == TABLE_TOKENS || kind == TABLE_LAYER_INPUTS;
    const int32_t padding = by_id ? p->model->shape.embedding.padding_id : -1;
    const ngram_hash *hash = hash_of(p->model, kind);
    const int32_t *rows = listed.host_rows;
    const matrix gradient = table_columns(p, kind, stream_acquire(p, ACCESS_READ));
    for (int head = 0; head < table_heads(p->model, kind); head++)
        if (!hash || (rows[0] < hash->offsets[head] + hash->sizes[head] &&
                      rows[listed.count - 1] >= hash->offsets[head]))
            OP(p, scatter_add_rows, sums,
               matrix_columns(gradient, head * sums.columns, sums.columns),
               index_among(p, kind, head, rows, listed.count, padding));
    stream_release(p);
}

// The stored rows hold zeros, or a tied head's gradient. The squares of that have been counted
// already, so they are taken back before the sum's are counted.
void table_backward(pass *p, table_kind kind, int64_t part) {
    const row_list listed = listed_part(p->model, kind, part);
    const int32_t *rows = listed.host_rows;
    parameter *table = table_of(p->model, kind);
    matrix sums =
        matrix_dense(p->space->table.other, DTYPE_F32, listed.count, table->shape.columns);
    OP(p, zero, sums);
    for (int64_t i = 0; i < p->space->chunk_count; i++) {
        pass_enter_chunk(p, i);
        add_to_listed(p, kind, listed, sums);
    }
    if (table_scale(p->model, kind) != 1)
        OP(p, scale, sums, sums, table_scale(p->model, kind));
    if (p->space->parallelism->complete_rows)
        sums = p->space->parallelism->complete_rows(p, table, &rows, sums);
    if (!sums.rows)
        return;

    matrix stored =
        matrix_dense(p->space->table.gradient, table->gradient.type, sums.rows, sums.columns);
    store_read_rows(p->store, &table->gradient, rows, stored);
    OP(p, sum_squares, &squares_of(p, table)->taken_back, stored, -1);
    OP(p, add, stored, stored, sums);
    OP(p, sum_squares, &squares_of(p, table)->counted_again, stored, 1);
    store_write_rows(p->store, &table->gradient, rows, stored);
}
