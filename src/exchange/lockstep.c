// A pass that all ranks run together, stage by stage. Before the model's own stages they fetch the
// table rows that others own, and after those of a training step they complete its gradients.
#include "exchange/exchange.h"
#include "model/embedding.h"

const sequence idle_row = {.ids = (const int32_t[IDLE_TOKENS]){0},
                           .targets = (const int32_t[IDLE_TOKENS]){-1, -1},
                           .count = IDLE_TOKENS,
                           .wanted = IDLE_TOKENS};

static bool is_fetched(const model *self, table_kind kind) {
    return self->workspace->exchange->fetched[kind].rows;
}

bool lockstep_prepare(model *self, const sequence *rows, int64_t count, bool training,
                      const osp_observer *observer, osp_error *error) {
    workspace *space = self->workspace;
    int64_t chunks = space->chunk_count;
    if (!may_continue(observer, error) ||
        !comm_most(self->comm, "starting a pass", &chunks, 1, error))
        return false;
    while (space->chunk_count < chunks)
        space->chunks[space->chunk_count++] = (chunk){&idle_row, 1, IDLE_TOKENS, IDLE_TOKENS};
    for (table_kind kind = 0; kind < TABLES; kind++) {
        row_list *list = &space->looked_up[kind];
        bool needed = is_fetched(self, kind) || (training && table_is_trained(self, kind));
        list->count = needed ? list_shared_rows(self, kind, rows, count, list->host_rows) : 0;
    }
    space->exchange->training = training;
    return true;
}

typedef struct {
    model *model;
    int64_t fetches[TABLES], own_stages;
    store_stage *own_stage;
    void *context;
} joint_pass;

static void complete_gradient(pass *p, parameter *self) {
    finish_reductions(p);
    if (self->trainable && !self->gradient.shard.ranks)
        spread_gradient(p, self);
}

static void joint_stage(void *context, int64_t stage) {
    joint_pass *whole = context;
    pass p = pass_begin(whole->model);
    table_kind kind = 0;
    for (; kind < TABLES && stage >= whole->fetches[kind]; kind++)
        stage -= whole->fetches[kind];
    if (kind < TABLES)
        fetch_rows(&p, kind, stage);
    else if (stage < whole->own_stages)
        whole->own_stage(whole->context, stage);
    else
        complete_gradient(&p, &whole->model->parameters[stage - whole->own_stages]);
}

// A failure on any rank spares all of them the rest of the work.
static void watched_stage(void *context, int64_t stage) {
    model *self = ((joint_pass *)context)->model;
    joint_stage(context, stage);
    if (store_turn(self->store) != TURN_RUN)
        return;
    if (store_has_failed(self->store))
        comm_raise_alarm(self->comm);
    else if (comm_is_alarmed(self->comm))
        store_fail(self->store, &(osp_error){OSP_ERROR_STOPPED, "another rank has failed"});
}

// The observer was asked before the ranks met, and no rank may stop after that.
bool lockstep_run(model *self, int64_t stages, store_stage *stage, void *context,
                  const osp_observer *observer, osp_error *error) {
    (void)observer;
    joint_pass whole = {self, .own_stages = stages, .own_stage = stage, .context = context};
    for (table_kind kind = 0; kind < TABLES; kind++)
        stages += whole.fetches[kind] = is_fetched(self, kind) ? listed_parts(self, kind) : 0;
    if (self->workspace->exchange->training)
        stages += self->parameter_count;
    if (self->workspace->parallelism == &data_parallel)
        survey_gathers(self, stages, joint_stage, &whole);
    bool done = store_run_through(self->store, stages, watched_stage, &whole, error);
    if (comm_vote(self->comm, "ending a pass", done, error))
        return true;
    store_fail(self->store, error);
    return false;
}
