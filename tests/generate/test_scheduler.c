// Requests that come and go between passes, the KV cache's pages, and speculation by a given clock.
#include "bare_model.h"
#include "base/random.h"
#include "generate/scheduler.h"
#include "model/blocks/delta_net.h"

enum { LONGEST = 4 * PAGE_TOKENS, NEW_TOKENS = 24 };

static void add_layer(builder *parts) {
    bare_add_attention(parts, 2, 1, 16);
    bare_add_mlp(parts, 48);
}

static void add_hybrid_layer(builder *parts) {
    const delta_net_design design = {
        {{"z", "qkv", "b", "a"}, "taps", "rates", "biases", "inner_norm", "out"},
        {1, 2, 8, .value_size = 8},
        4,
        ACTIVATION_SILU,
        ACTIVATION_SILU};
    add_block(parts, &delta_net_kind, &design, (residual_names){.input_norm = "norm"}, 0);
    add_layer(parts);
}

static void add_other_layer(builder *parts) {
    bare_add_mlp(parts, 32);
}

typedef struct {
    bare_model bare;
    kv_cache cache;
} served_model;

// With a pool of so many pages, as for requests, in the smallest budget that has `more_bytes`.
static cached_model serve_from(served_model *self, const char *folder, block_adder *add_blocks,
                               int64_t slots, int64_t pool_pages, int64_t more_bytes) {
    bare_open(&self->bare, folder, add_blocks, DTYPE_F32);
    workload job = {JOB_GENERATE,
                    DTYPE_F32,
                    slots,
                    slots * LONGEST,
                    LONGEST,
                    .draft_tokens = DRAFT_LIMIT,
                    .continued = true,
                    .pool_tokens = pool_pages * PAGE_TOKENS,
                    .steps = NEW_TOKENS};
    plan least = {.budget_bytes = 1};
    OK(model_plan(&self->bare.model, &job, &least, &error));
    assert_int_equal(bare_place(&self->bare, job, least.minimum_bytes + more_bytes).batch, slots);
    OK(kv_cache_open(&self->cache, &self->bare.model, &error));
    return (cached_model){&self->bare.model, &self->cache};
}

static cached_model serve(served_model *self, const char *folder, block_adder *add_blocks,
                          int64_t slots) {
    return serve_from(self, folder, add_blocks, slots, 0, 64 * MIB);
}

static void stop_serving(served_model *self) {
    kv_cache_close(&self->cache);
    bare_close(&self->bare);
}

static generation_counts counts;
static double pass_seconds;

static double clock_of_passes(void) {
    return (double)counts.passes * pass_seconds;
}

static scheduler *open_scheduler(scheduler_setup setup, int64_t slots) {
    scheduler *self;
    counts = (generation_counts){0};
    setup.clock = clock_of_passes;
    OK(self = scheduler_open(&setup, slots, &counts, &error));
    return self;
}

typedef struct {
    sampling how;
    completion result;
    sampled_token tokens[NEW_TOKENS];
} ticket;

// Prompts of one seed start alike, and each seed samples in its own way.
static void submit(scheduler *to, ticket *self, int seed, int32_t length) {
    static const stop_strings none;
    int32_t ids[LONGEST];
    for (int32_t i = 0; i < length; i++)
        ids[i] = (int32_t)(random_derive((uint64_t)seed, (uint64_t)i) % BARE_VOCABULARY);
    *self = (ticket){.how = {.max_new_tokens = NEW_TOKENS - seed % 5,
                             .temperature = seed % 3 * 0.6,
                             .top_k = seed % 2 * 9,
                             .top_p = 1,
                             .typical_p = 1,
                             .repetition_penalty = 1},
                     .result.tokens = self->tokens};
    scheduler_add(to, &(generation_request){ids, length, (uint64_t)seed, &self->how, &none,
                                            .result = &self->result});
}

static void finish_all(scheduler *self) {
    while (!scheduler_is_idle(self))
        OK(scheduler_step(self, &error));
}

// Returns how many of the prompt's tokens the cache lacked.
static int64_t run_alone(scheduler *self, ticket *own, int seed, int32_t length) {
    int64_t before = counts.run_tokens;
    submit(self, own, seed, length);
    finish_all(self);
    return counts.run_tokens - before - (own->result.count - 1);
}

static int32_t length_of(int seed) {
    return 1 + seed * 37 % (LONGEST - NEW_TOKENS);
}

// A pool of pages also brings short passes and a draft model.
static void check_crowd(const char *folder, block_adder *add_blocks, int64_t pool_pages) {
    enum { REQUESTS = 16 };
    served_model target, draft;
    ticket crowd[REQUESTS], alone;
    pass_seconds = 1;
    scheduler *self = open_scheduler(
        (scheduler_setup){.target =
                              serve_from(&target, folder, add_blocks, 4, pool_pages, 64 * MIB),
                          .speculates = pool_pages,
                          .draft = serve_from(&draft, folder, add_layer, 4, pool_pages, 64 * MIB),
                          .prompt_share = pool_pages ? 20 : 0},
        4);
    for (int next = 0, step = 0; next < REQUESTS; step++) {
        if (step % 3 == 0 && scheduler_free_slots(self)) {
            submit(self, &crowd[next], next, length_of(next));
            next++;
        }
        if (step % 16 == 15)
            scheduler_cancel(self, &crowd[next - 1].result);
        OK(scheduler_step(self, &error));
    }
    finish_all(self);
    int cancelled = 0;
    for (int i = 0; i < REQUESTS; i++) {
        const completion *result = &crowd[i].result;
        run_alone(self, &alone, i, length_of(i));
        cancelled += !result->finish;
        assert_int_equal(alone.result.count, alone.how.max_new_tokens);
        assert_true(result->finish ? result->count == alone.result.count
                                   : result->count < alone.result.count);
        assert_memory_equal(crowd[i].tokens, alone.tokens,
                            (size_t)result->count * sizeof *alone.tokens);
    }
    assert_in_range(cancelled, 2, REQUESTS / 2);
    scheduler_close(self);
    stop_serving(&draft);
    stop_serving(&target);
}

static void a_request_gets_the_same_tokens_in_any_crowd(void **state) {
    for (int64_t pool_pages = 0; pool_pages < 10; pool_pages += 5) {
        check_crowd(*state, add_layer, pool_pages);
        check_crowd(*state, add_hybrid_layer, pool_pages);
    }
}

static void a_long_prompt_lets_others_decode_and_pass(void **state) {
    enum { SHARE = 16, LONG = 3 * PAGE_TOKENS + 30 };
    served_model target;
    ticket decoding, slow, twin, quick;
    scheduler *self = open_scheduler(
        (scheduler_setup){.target = serve_from(&target, *state, add_layer, 4, 16, 64 * MIB),
                          .prompt_share = SHARE},
        4);
    submit(self, &decoding, 5, 3);
    OK(scheduler_step(self, &error));
    submit(self, &slow, 1, LONG);
    submit(self, &twin, 1, LONG);
    submit(self, &quick, 2, SHARE);
    for (int step = 1; !quick.result.count; step++) {
        const int64_t before = counts.run_tokens;
        OK(scheduler_step(self, &error));
        assert_int_equal(counts.run_tokens - before, 1 + SHARE);
        assert_int_equal(decoding.result.count, 1 + step);
        assert_in_range(step, 1, 2);
    }
    finish_all(self);
    assert_int_equal(counts.run_tokens - (counts.new_tokens - 4), 3 + LONG + 30 + SHARE);
    scheduler_close(self);
    stop_serving(&target);
}

static void pages_move_to_disk_and_back(void **state) {
    enum { PROMPT = 3 * PAGE_TOKENS + 1, POOL = 256 };
    served_model target;
    ticket first, again;
    scheduler *self = open_scheduler(
        (scheduler_setup){.target = serve_from(&target, *state, add_layer, 1, POOL, 2 * MIB)}, 1);
    const pool_page *pages = target.cache.pages.pages;
    int in_memory = 0;
    while (in_memory < POOL && pages[in_memory].tier == TIER_RAM)
        in_memory++;
    assert_in_range(in_memory, 4, POOL - 8);
    run_alone(self, &first, 1, PROMPT);
    for (int seed = 2; seed < 3 + in_memory / 3; seed++)
        run_alone(self, &again, seed, PROMPT);
    const int64_t moved = store_moved_bytes(target.bare.store, STATE_KV);
    assert_true(moved > 0);
    submit(self, &again, 1, PROMPT);
    const int64_t before = counts.run_tokens;
    OK(scheduler_step(self, &error));
    assert_int_equal(counts.run_tokens - before, 1);
    for (int i = in_memory; i < POOL; i++)
        assert_int_equal(pages[i].users, 0);
    finish_all(self);
    assert_memory_equal(first.tokens, again.tokens,
                        (size_t)first.result.count * sizeof *first.tokens);
    scheduler_close(self);
    stop_serving(&target);
}

static bool always(void *context) {
    return *(bool *)context;
}

static void check_stopped_pass(const char *folder, block_adder *add_blocks) {
    served_model target;
    ticket first, again, fresh;
    bool stop = true;
    osp_observer observer = {&stop, .should_stop = always};
    scheduler_setup setup = {.target = serve(&target, folder, add_blocks, 2),
                             .observer = &observer};
    scheduler *self = open_scheduler(setup, 2);
    submit(self, &first, 1, 2 * PAGE_TOKENS + 1);
    assert_false(scheduler_step(self, &(osp_error){0}));
    assert_true(scheduler_is_idle(self));
    stop = false;
    assert_int_equal(run_alone(self, &again, 1, 2 * PAGE_TOKENS + 1), 2 * PAGE_TOKENS + 1);
    assert_int_equal(run_alone(self, &fresh, 1, 2 * PAGE_TOKENS + 1), 1);
    assert_memory_equal(again.tokens, fresh.tokens, sizeof fresh.tokens);
    scheduler_close(self);
    stop_serving(&target);
}

static void a_stopped_pass_cancels_all_and_leaves_no_wrong_page(void **state) {
    check_stopped_pass(*state, add_layer);
    check_stopped_pass(*state, add_hybrid_layer);
}

static void a_recurrent_row_goes_on_from_its_latest_snapshot(void **state) {
    served_model target, other;
    ticket own, fresh;
    scheduler *self =
        open_scheduler((scheduler_setup){.target = serve(&target, *state, add_hybrid_layer, 2)}, 2);
    assert_int_equal(run_alone(self, &own, 1, 2 * PAGE_TOKENS + 9), 2 * PAGE_TOKENS + 9);
    assert_int_equal(run_alone(self, &own, 1, PAGE_TOKENS + 9),
                     PAGE_TOKENS + 9); // pages, but no state
    assert_int_equal(run_alone(self, &own, 1, PAGE_TOKENS + 5), 5);
    assert_int_equal(run_alone(self, &own, 1, 3 * PAGE_TOKENS + 1), PAGE_TOKENS + 1);
    scheduler_close(self);
    self =
        open_scheduler((scheduler_setup){.target = serve(&other, *state, add_hybrid_layer, 1)}, 1);
    run_alone(self, &fresh, 1, 3 * PAGE_TOKENS + 1);
    assert_memory_equal(own.tokens, fresh.tokens, sizeof fresh.tokens);
    scheduler_close(self);
    stop_serving(&other);
    stop_serving(&target);
}

static void the_least_recently_used_pages_go_first(void **state) {
    enum { PROMPT = 3 * PAGE_TOKENS + 1 }; // three full pages, of the eight that there are
    served_model target;
    ticket own;
    scheduler *self =
        open_scheduler((scheduler_setup){.target = serve(&target, *state, add_layer, 2)}, 2);
    assert_int_equal(target.cache.pages.count, 8);
    assert_int_equal(run_alone(self, &own, 1, PROMPT), PROMPT);
    assert_int_equal(run_alone(self, &own, 2, PROMPT), PROMPT);
    for (int seed = 3; seed < 9; seed++) // these fill no page
        run_alone(self, &own, seed, 5);
    assert_int_equal(run_alone(self, &own, 1, PROMPT), 1);
    run_alone(self, &own, 9, PROMPT); // takes the two that hold nothing, and the end of prompt 2
    assert_int_equal(run_alone(self, &own, 1, PROMPT), 1);
    assert_int_equal(run_alone(self, &own, 2, PROMPT), PROMPT - PAGE_TOKENS);
    scheduler_close(self);
    stop_serving(&target);
}

// Returns the counts of a greedy request whose passes take so long, and checks its tokens.
static generation_counts speculate_with(const char *folder, block_adder *draft_blocks,
                                        double seconds) {
    served_model target, draft;
    ticket plain, drafted;
    scheduler_setup setup = {.target = serve(&target, folder, add_layer, 1)};
    scheduler *self = open_scheduler(setup, 1);
    run_alone(self, &plain, 15, 40);
    scheduler_close(self);

    setup.speculates = true;
    setup.draft = serve(&draft, folder, draft_blocks, 1);
    pass_seconds = seconds;
    self = open_scheduler(setup, 1);
    run_alone(self, &drafted, 15, 40);
    assert_memory_equal(drafted.tokens, plain.tokens, sizeof plain.tokens);
    scheduler_close(self);
    stop_serving(&draft);
    stop_serving(&target);
    return counts;
}

static void tokens_are_drafted_only_where_they_pay(void **state) {
    // The prompt and one timed pass give a token each. Then come seven drafts and a token at once.
    generation_counts slow = speculate_with(*state, add_layer, 1);
    assert_int_equal(slow.passes, 2 + divide_up(NEW_TOKENS - 2, DRAFT_LIMIT + 1));
    assert_int_equal(slow.accepted_tokens, slow.draft_tokens);
    assert_int_equal(speculate_with(*state, add_layer, 1e-9).draft_tokens, 0);
    generation_counts misled = speculate_with(*state, add_other_layer, 1);
    assert_true(misled.accepted_tokens < misled.draft_tokens);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(a_request_gets_the_same_tokens_in_any_crowd),
        scratch_test(a_long_prompt_lets_others_decode_and_pass),
        scratch_test(pages_move_to_disk_and_back),
        scratch_test(a_stopped_pass_cancels_all_and_leaves_no_wrong_page),
        scratch_test(a_recurrent_row_goes_on_from_its_latest_snapshot),
        scratch_test(the_least_recently_used_pages_go_first),
        scratch_test(tokens_are_drafted_only_where_they_pay),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
