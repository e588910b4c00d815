#include "model/experts/experts.h"

#include "backend/cpu/threads.h"
#include "backend/gpu.h"
#include "model/experts/balance.h"
#include "model/experts/biases.h"
#include "model/parallelism.h"
#include "model/weights.h"

#include <math.h>

enum { ROUTING_ELEMENTS = 16 }; // a router's work for each logit, in those of a plain op

// A wave of so many rows keeps the threads busy, and its buffers still fit their caches.
static int64_t enough_rows(const model *owner) {
    return max64(256, 16 * (int64_t)owner->device->threads);
}

// ---- Parameters and memory

static int add_bank(builder *parts, const char *name, const experts_design *design, int64_t inputs,
                    int64_t outputs, int sections) {
    const int count = design->router.experts;
    return add_parameter(parts, name,
                         (parameter_shape){.rows = count * (design->transposed ? inputs : outputs),
                                           .columns = design->transposed ? outputs : inputs,
                                           .leading = count,
                                           .decayed = true,
                                           .transposed = design->transposed,
                                           .experts = count,
                                           .expert_sections = design->transposed ? 1 : sections});
}

experts add_experts(builder *parts, const experts_design *design) {
    const int64_t width = parts->shape->width, inner = design->inner_width;
    const parameter_shape for_each = {.rows = 1,
                                      .columns = design->router.experts,
                                      .vector = true,
                                      .in_f32 = true,
                                      .constant = true};
    experts self = {.design = *design};
    self.choice_bias = add_parameter(parts, design->names.choice_bias, for_each);
    self.gate_up = add_bank(parts, design->names.gate_up, design, width, 2 * inner, 2);
    self.down = add_bank(parts, design->names.down, design, inner, width, 1);
    parameter_shape biases = {
        .rows = design->router.experts, .columns = 2 * inner, .transposed = true, .bare = true};
    self.gate_up_bias = add_parameter(parts, design->names.gate_up_bias, biases);
    if (design->names.gate_up_bias && design->swiglu.halves)
        self.gate_up_bias = split_parameter(parts, design->router.experts, inner);
    biases.columns = width;
    self.down_bias =
        (projection){add_parameter(parts, design->names.down_bias, biases), NO_PARAMETER};
    self.scales = add_parameter(
        parts, design->names.scales,
        (parameter_shape){.rows = 1, .columns = for_each.columns, .vector = true, .decayed = true});
    parts->shape->experts = (int)max64(parts->shape->experts, design->router.experts);
    return self;
}

double experts_token_weights(const experts *self, const model *owner) {
    return 3 *
           (double)(self->design.router.per_token * self->design.inner_width * owner->shape.width);
}

static bool has_biases(const experts *self) {
    return self->gate_up_bias != NO_PARAMETER;
}

static void carve_host(const experts *self, expert_buffers *own, block_room *room) {
    const router_form *router = &self->design.router;
    const parameter *all = room->model->parameters;
    const int64_t rows = own->projected.rows;
    arena *memory = &room->host_scratch;
    own->host_logits = ARENA_ARRAY(memory, float, room->tokens * router->experts);
    own->host_choice_bias = ARENA_ARRAY(memory, float, router->experts);
    own->host_scales = ARENA_ARRAY(memory, float, own->by_expert.columns);
    own->host_by_expert = ARENA_ARRAY(memory, float, room->tokens * own->by_expert.columns);
    own->routes.experts = ARENA_ARRAY(memory, int32_t, rows);
    own->routes.weights = ARENA_ARRAY(memory, float, rows);
    own->row_of = ARENA_ARRAY(memory, int32_t, rows);
    own->host_tokens = ARENA_ARRAY(memory, int32_t, rows);
    own->host_weights = ARENA_ARRAY(memory, float, rows);
    own->walk =
        bank_walk_carve((const parameter *[]){&all[self->gate_up], &all[self->down]}, rows, memory);
}

static int64_t rank_of(const parameter *bank) {
    return bank->down ? parameter_rows(bank->down) : 0;
}

static bool are_divided(const experts *self, const model *owner) {
    const parameter *gate_up = &owner->parameters[self->gate_up];
    const parameter *factor = gate_up->down ? gate_up->down : owner->parameters[self->down].down;
    return bank_is_divided(owner, gate_up) || (factor && bank_is_divided(owner, factor));
}

// One expert may get every token. Processes that divide the experts add up their results, which has
// to happen equally often on each, so they have a single wave.
expert_buffers experts_carve(const experts *self, block_room *room) {
    const router_form *router = &self->design.router;
    const parameter *gate_up = &room->model->parameters[self->gate_up];
    const int64_t width = room->model->shape.width, inner = self->design.inner_width;
    const int64_t rows = room->tokens * router->per_token;
    const int64_t wave_rows = are_divided(self, room->model)
                                  ? rows
                                  : min64(rows, max64(room->tokens, enough_rows(room->model)));
    const int64_t rank = max64(rank_of(gate_up), rank_of(&room->model->parameters[self->down]));
    const bool aside =
        bank_sums_in_steps(room->model, gate_up) || gate_up->down || has_biases(self);
    const int64_t summed = max64(aside ? 2 * inner : inner, rank);
    expert_buffers own = {.logits = room_saved(room, DTYPE_F32, router->experts)};
    own.projected =
        matrix_dense(room_saved(room, room->compute, 2 * inner * router->per_token).data,
                     room->compute, rows, 2 * inner);
    own.tokens = ARENA_ARRAY(&room->scratch, int32_t, rows);
    own.weights = room_rows(room, DTYPE_F32, rows, 1);
    own.d_weights = room_rows(room, DTYPE_F32, room->training ? rows : 0, 1);
    own.low = room_rows(room, room->compute, rows, rank).data;
    own.gathered = room_rows(room, room->compute, wave_rows, width);
    own.activated = room_rows(room, room->compute, wave_rows, inner);
    own.weighted = room_rows(room, room->compute, room->training ? wave_rows : 0, inner);
    own.sums = room_rows(room, DTYPE_F32, wave_rows, max64(width, summed)).data;
    own.fetched = room_rows(room, DTYPE_F32, 1, router->experts);
    if (has_biases(self))
        own.all_weights = room_scratch(room, room->compute, router->experts);
    if (has_biases(self) || self->scales != NO_PARAMETER)
        own.by_expert = room_scratch(room, DTYPE_F32, router->experts);
    carve_host(self, &own, room);
    return own;
}

// ---- Routing

static route route_of(const experts *self, const expert_buffers *own, int64_t token) {
    const int64_t first = token * self->design.router.per_token;
    return (route){own->routes.experts + first, own->routes.weights + first};
}

static void download(pass *p, float *host_to, matrix from) {
    OP(p, download, host_to, from.data, from.rows * from.stride_bytes);
}

static void upload(pass *p, matrix to, const float *host_from) {
    OP(p, upload, to.data, host_from, to.rows * to.stride_bytes);
}

// Returns host_to, or NULL for a parameter that the model lacks.
static const float *fetch_vector(pass *p, const expert_buffers *own, int index, float *host_to) {
    parameter *vector = parameter_at(p, index);
    if (!vector)
        return NULL;
    OP(p, convert, own->fetched, weight_acquire(p, vector, 0).codes);
    weight_release(p, vector, 0);
    download(p, host_to, own->fetched);
    return host_to;
}

static float scale_of(const experts *self, const expert_buffers *own, int32_t expert) {
    return self->scales == NO_PARAMETER ? 1 : own->host_scales[expert];
}

// Gives each token a weight for every expert, which is zero unless it chose that one.
static void list_all_weights(pass *p, const experts *self, expert_buffers *own) {
    const router_form *router = &self->design.router;
    memset(own->host_by_expert, 0, (size_t)(own->by_expert.rows * own->by_expert.stride_bytes));
    for (int64_t i = 0; i < own->projected.rows; i++)
        own->host_by_expert[i / router->per_token * router->experts + own->routes.experts[i]] =
            own->host_weights[own->row_of[i]];
    upload(p, own->by_expert, own->host_by_expert);
    OP(p, convert, own->all_weights, own->by_expert);
}

// How many of a sequence's tokens count to the balancing loss.
static int64_t balanced_tokens(const pass *p, const sequence *row) {
    return p->training && p->space->balance.experts ? min64(row->count, row->length) : 0;
}

typedef struct {
    const pass *p;
    const experts *self;
    expert_buffers *own;
    const float *bias;
} routing_job;

// Shares the chunk's tokens among the host's threads.
static void share_tokens(cpu_range_task *task, routing_job job) {
    cpu_split(backend_on_host(job.p->model->device), job.p->chunk.tokens, 1,
              ROUTING_ELEMENTS * (int64_t)job.self->design.router.experts, task, &job);
}

static void choose_experts(const void *context, int64_t first, int64_t end) {
    const routing_job *job = context;
    const router_form *router = &job->self->design.router;
    for (int64_t token = first; token < end; token++)
        router_choose(router, job->own->host_logits + token * router->experts, job->bias,
                      route_of(job->self, job->own, token));
}

static void count_choices(pass *p, const experts *self, const expert_buffers *own) {
    const router_form *router = &self->design.router;
    int64_t first = 0;
    for (const sequence *row = p->chunk.rows; row < p->chunk.rows + p->chunk.count;
         first += row++->count)
        for (int64_t token = first; token < first + balanced_tokens(p, row); token++)
            balance_count(&p->space->balance, router, own->host_logits + token * router->experts,
                          route_of(self, own, token));
}

static void sort_rows(const experts *self, expert_buffers *own) {
    int32_t *first_rows = own->walk.first_rows;
    for (int64_t i = 0; i < own->projected.rows; i++)
        first_rows[own->routes.experts[i]]++;
    for (int expert = 1; expert <= self->design.router.experts; expert++)
        first_rows[expert] += first_rows[expert - 1];
    for (int64_t i = own->projected.rows - 1; i >= 0; i--) {
        const int32_t row = own->row_of[i] = --first_rows[own->routes.experts[i]];
        own->host_tokens[row] = (int32_t)(i / self->design.router.per_token);
        own->host_weights[row] =
            own->routes.weights[i] * scale_of(self, own, own->routes.experts[i]);
    }
}

// In a rehearsal, no expert has any rows.
void experts_route(pass *p, const experts *self, expert_buffers *own, const block_room *room) {
    parameter *const banks[] = {parameter_at(p, self->gate_up), parameter_at(p, self->down)};
    const int64_t rows = own->projected.rows;
    const float *bias = fetch_vector(p, own, self->choice_bias, own->host_choice_bias);
    fetch_vector(p, own, self->scales, own->host_scales);
    memset(own->walk.first_rows, 0, (size_t)(self->design.router.experts + 1) * sizeof(int32_t));
    if (is_running(p)) {
        download(p, own->host_logits, own->logits);
        share_tokens(choose_experts, (routing_job){p, self, own, bias});
        if (!room->again)
            count_choices(p, self, own);
        sort_rows(self, own);
        OP(p, upload, own->tokens, own->host_tokens, rows * (int64_t)sizeof(int32_t));
        upload(p, own->weights, own->host_weights);
        if (has_biases(self))
            list_all_weights(p, self, own);
    }
    bank_walk_begin(p, &own->walk, banks, own->gathered.rows,
                    are_divided(self, p->model) ? rows : enough_rows(p->model));
}

// The weights that every token uses get memory first, so a cache with any room means that they fit.
// A GPU or other ranks would have to be waited for.
bool experts_are_awaited(const pass *p) {
    const double share = store_cache_share(p->store, STATE_EXPERT_CACHE);
    return share > 0 && share < 1 && !p->model->device->gpu && p->space->parallelism == &on_its_own;
}

// A wrong guess holds up the right reads, so only the better half of the choices is read.
void experts_expect(pass *p, const experts *self, expert_buffers *own, double weights) {
    const router_form *router = &self->design.router;
    parameter *const banks[] = {parameter_at(p, self->gate_up), parameter_at(p, self->down)};
    const float *bias = fetch_vector(p, own, self->choice_bias, own->host_choice_bias);
    if (!is_running(p))
        return;
    download(p, own->host_logits, own->logits);
    router_choose(router, own->host_logits, bias, own->routes);
    const double arriving =
        router->per_token * weights / experts_token_weights(self, p->model) / DISK_SLOWDOWN;
    bank_expect(p, &own->walk, banks, own->routes.experts, router->per_token,
                (router->per_token + 1) / 2, (int)fmin(ceil(arriving), router->per_token));
}

// ---- Forward

static matrix gather_tokens(pass *p, const expert_buffers *own, wave part, matrix from) {
    matrix rows = matrix_rows(own->gathered, 0, part.rows);
    OP(p, gather_rows, rows, from, own->tokens + part.first_row);
    return rows;
}

static matrix sums_of(const expert_buffers *own, wave part, int64_t columns) {
    return matrix_dense(own->sums, DTYPE_F32, part.rows, columns);
}

static matrix rows_in(matrix all, wave part) {
    return matrix_rows(all, part.first_row, part.rows);
}

static void add_up_parts(pass *p, const parameter *bank, matrix sums) {
    if (bank_is_divided(p->model, bank))
        p->space->parallelism->add_up(p, sums);
}

static void activate(pass *p, const experts *self, matrix activated, matrix projected) {
    if (self->design.swiglu.limit > 0)
        OP(p, swiglu, self->design.swiglu, activated, projected);
    else
        OP(p, activate, self->design.function, activated, projected);
}

// With biases, `projected` starts from those.
static void project_in(pass *p, const experts *self, expert_buffers *own, wave part, matrix x) {
    parameter *bank = parameter_at(p, self->gate_up);
    const matrix projected = rows_in(own->projected, part);
    const bool aside = bank_sums_in_steps(p->model, bank) || has_biases(self);
    const matrix sums = aside ? sums_of(own, part, projected.columns) : projected;
    bank_multiply(p, &own->walk, bank, part, sums, gather_tokens(p, own, part, x));
    add_up_parts(p, bank, sums);
    if (has_biases(self))
        OP(p, add, projected, projected, sums);
    else if (aside)
        OP(p, convert, projected, sums);
}

static matrix activate_rows(pass *p, const experts *self, expert_buffers *own, wave part) {
    const matrix activated = matrix_rows(own->activated, 0, part.rows);
    activate(p, self, activated, rows_in(own->projected, part));
    OP(p, scale_runs, activated, activated, rows_in(own->weights, part));
    return activated;
}

static void project_out(pass *p, const experts *self, expert_buffers *own, wave part, matrix y) {
    const matrix sums = sums_of(own, part, y.columns);
    bank_multiply(p, &own->walk, parameter_at(p, self->down), part, sums,
                  activate_rows(p, self, own, part));
    OP(p, scatter_add_rows, y, sums, own->tokens + part.first_row);
}

static matrix low_rows(const pass *p, const expert_buffers *own, const parameter *bank, wave part) {
    return rows_in(matrix_dense(own->low, p->compute, own->projected.rows, rank_of(bank)), part);
}

static matrix multiply_factor(pass *p, expert_buffers *own, parameter *factor, wave part,
                              matrix x) {
    const matrix sums = sums_of(own, part, parameter_outputs(factor));
    bank_multiply(p, &own->walk, factor, part, sums, x);
    add_up_parts(p, factor, sums);
    return sums;
}

// Adds LoRA's term: that of gate_up to `projected`, or that of down to y. Each factor has a round
// of the waves to itself, so that the order of the tiles does not depend on the routing.
static void adapt(pass *p, const experts *self, expert_buffers *own, int index, matrix stream) {
    parameter *bank = parameter_at(p, index);
    const wave *waves = own->walk.waves, *end = waves + (bank->down ? own->walk.wave_count : 0);
    for (const wave *part = waves; part < end; part++) {
        const matrix x = index == self->down ? activate_rows(p, self, own, *part)
                                             : gather_tokens(p, own, *part, stream);
        OP(p, scale, low_rows(p, own, bank, *part), multiply_factor(p, own, bank->down, *part, x),
           bank->lora_scale);
    }
    for (const wave *part = waves; part < end; part++) {
        const matrix term = multiply_factor(p, own, bank->up, *part, low_rows(p, own, bank, *part));
        const matrix projected = rows_in(own->projected, *part);
        if (index == self->down)
            OP(p, scatter_add_rows, stream, term, own->tokens + part->first_row);
        else
            OP(p, add, projected, projected, term);
    }
}

void experts_forward(pass *p, const experts *self, expert_buffers *own, matrix y, matrix x) {
    if (has_biases(self))
        biases_spread(p, parameter_at(p, self->gate_up_bias), own->walk.first_rows, own->projected);
    for (int i = 0; i < own->walk.wave_count; i++)
        project_in(p, self, own, own->walk.waves[i], x);
    adapt(p, self, own, self->gate_up, x);
    if (!y.columns)
        return;
    OP(p, zero, y);
    for (int i = 0; i < own->walk.wave_count; i++)
        project_out(p, self, own, own->walk.waves[i], y);
    add_up_parts(p, parameter_at(p, self->down), y);
    adapt(p, self, own, self->down, y);
    if (has_biases(self)) {
        const matrix biases = per_token(p, own->sums, DTYPE_F32, y.columns);
        project(p, self->down_bias, biases, own->all_weights);
        OP(p, add, y, y, biases);
    }
}

// ---- Backward

static void down_backward(pass *p, const experts *self, expert_buffers *own, wave part, matrix dy) {
    parameter *bank = parameter_at(p, self->down);
    const matrix projected = rows_in(own->projected, part), weights = rows_in(own->weights, part);
    const matrix activated = matrix_rows(own->activated, 0, part.rows);
    const matrix weighted = matrix_rows(own->weighted, 0, part.rows);
    const matrix gradient = sums_of(own, part, activated.columns);
    activate(p, self, activated, projected);
    if (bank->trainable || bank->down)
        OP(p, scale_runs, weighted, activated, weights);
    bank_backward(p, &own->walk, bank, part, gradient, gather_tokens(p, own, part, dy), weighted);
    OP(p, dot_runs, rows_in(own->d_weights, part), gradient, activated);
    OP(p, scale_runs, gradient, gradient, weights);
    if (self->design.swiglu.limit > 0)
        OP(p, swiglu_backward, self->design.swiglu, projected, gradient);
    else
        OP(p, activate_backward, self->design.function, projected, gradient, projected);
}

// Completes the gradient of a token's weights, given by choice, and takes it back through their
// scales. The token's row of host_by_expert turns from the biases' share into the scales' terms.
static void weights_backward(const experts *self, expert_buffers *own, int64_t token,
                             float *gradient) {
    const router_form *router = &self->design.router;
    const route chosen = route_of(self, own, token);
    float *by_expert = own->host_by_expert + token * router->experts;
    for (int j = 0; has_biases(self) && j < router->per_token; j++)
        gradient[j] += by_expert[chosen.experts[j]];
    memset(by_expert, 0, (size_t)router->experts * sizeof *by_expert);
    for (int j = 0; j < router->per_token; j++) {
        by_expert[chosen.experts[j]] = gradient[j] * chosen.weights[j];
        gradient[j] *= scale_of(self, own, chosen.experts[j]);
    }
}

static void scales_backward(pass *p, const experts *self, const expert_buffers *own) {
    parameter *scales = parameter_at(p, self->scales);
    const matrix sums = vector_gradient_acquire(p, scales);
    if (!sums.columns)
        return;
    upload(p, own->by_expert, own->host_by_expert);
    OP(p, sum_rows, sums, own->by_expert);
    vector_gradient_release(p, scales, sums);
}

// host_weights holds their gradients by now.
static void choices_backward(const void *context, int64_t first, int64_t end) {
    const routing_job *job = context;
    const router_form *router = &job->self->design.router;
    expert_buffers *own = job->own;
    const sequence *row = job->p->chunk.rows;
    float by_choice[EXPERTS_PER_TOKEN_LIMIT];
    for (int64_t token = first, row_start = 0; token < end; token++) {
        while (token >= row_start + row->count)
            row_start += row++->count;
        for (int j = 0; j < router->per_token; j++)
            by_choice[j] = own->host_weights[own->row_of[token * router->per_token + j]];
        if (own->by_expert.columns)
            weights_backward(job->self, own, token, by_choice);
        const bool balanced = token - row_start < balanced_tokens(job->p, row);
        router_backward(router, own->host_logits + token * router->experts,
                        route_of(job->self, own, token), by_choice,
                        balanced ? job->p->space->balance.d_probabilities : NULL);
    }
}

static void route_backward(pass *p, const experts *self, expert_buffers *own) {
    download(p, own->host_weights, own->d_weights);
    if (has_biases(self))
        download(p, own->host_by_expert, own->by_expert);
    share_tokens(choices_backward, (routing_job){p, self, own, .bias = NULL});
    upload(p, own->logits, own->host_logits);
}

void experts_backward_from(pass *p, const experts *self, expert_buffers *own, matrix dy) {
    for (int i = 0; i < own->walk.wave_count; i++)
        down_backward(p, self, own, own->walk.waves[i], dy);
    if (has_biases(self)) {
        project_backward(p, self->down_bias, own->by_expert, false, dy, own->all_weights);
        biases_backward(p, parameter_at(p, self->gate_up_bias), own->walk.first_rows,
                        own->projected, own->sums);
    }
    if (is_running(p))
        route_backward(p, self, own);
    scales_backward(p, self, own);
}

void experts_backward_to(pass *p, const experts *self, expert_buffers *own, matrix dx, matrix x) {
    parameter *bank = parameter_at(p, self->gate_up);
    for (int i = 0; i < own->walk.wave_count; i++) {
        const wave part = own->walk.waves[i];
        const matrix sums = sums_of(own, part, dx.columns);
        const matrix inputs =
            bank->trainable || bank->down ? gather_tokens(p, own, part, x) : own->gathered;
        bank_backward(p, &own->walk, bank, part, sums, rows_in(own->projected, part), inputs);
        OP(p, scatter_add_rows, dx, sums, own->tokens + part.first_row);
    }
}
