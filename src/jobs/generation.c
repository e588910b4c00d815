#include "jobs/generation.h"

#include "base/random.h"
#include "base/sizes.h"
#include "base/streams.h"
#include "formats/row_sources.h"
#include "generate/relay.h"
#include "jobs/batch_file.h"
#include "jobs/results.h"
#include "placing/reading.h"

enum { USUAL_TOKEN_BYTES = 5 };

// The size of a conversation, as JSON. More would be beyond the context, or too large to tokenize.
enum {
    LEAST_CHAT_BYTES = 64 * 1024,
    CHAT_BYTES_PER_TOKEN = 64,
    BUDGET_BYTES_PER_CHAT_BYTE = 128,
    CHAT_COPIES = 4,
};

// ---- Placing

// Ranks that hold only shares of the weights work on every prompt together.
static bool divides_prompts(const generation_session *self) {
    return self->runtime->comm && !self->runtime->options.tensor_parallel &&
           self->runtime->settings.zero_stage != 3 && !self->loaded->model.shards_state;
}

static workload workload_of(const generation_session *self, const generation *job) {
    bool divided = divides_prompts(self);
    prompts most = prompts_of_rank(job->prompts, 0, comm_ranks(self->runtime->comm));
    generation part = *job;
    part.prompts = divided ? &most : job->prompts;
    workload bounds = generation_workload(&part);
    bounds.other_bytes *= divided ? 2 : 1; // finished rows go through a second spool
    bounds.zero_stage = self->runtime->comm && !divided ? 3 : 0;
    bounds.most_batch = self->runtime->options.batch_size;
    return placed_workload(self->placed, bounds);
}

// Then each weight is read once, and fresh pages to keep it in can cost more than the read.
static bool is_one_pass(const workload *job) {
    return job->steps == 1 && job->tokens <= LARGEST_PROMPT_CHUNK &&
           (!job->most_batch || job->rows <= job->most_batch);
}

// A new placement reads the resident weights again, and starts with an empty KV cache. A caller who
// has had to take one is likely to come back with yet longer prompts, so it gets room to grow.
static bool place_for_generation(generation_session *self, const generation *job,
                                 osp_error *error) {
    workload exact = workload_of(self, job);
    if (!self->placed->has_generated && !self->runtime->options.context_length) {
        exact.parameters_on_disk |= is_one_pass(&exact);
        return placed_ensure(self->placed, &exact, NULL, error);
    }
    prompts longer = *job->prompts;
    int64_t grown =
        self->placed->has_generated ? 2 * longer.longest + ASSUMED_PROMPT_TOKENS : longer.longest;
    longer.longest = min64(max64(grown, self->runtime->options.context_length),
                           self->loaded->model.shape.context);
    longer.tokens = longer.count * longer.longest;
    generation later = *job;
    later.prompts = &longer;
    workload larger = workload_of(self, &later);
    larger.reading_bytes = row_reading_bytes(USUAL_TOKEN_BYTES * longer.longest);
    larger.other_bytes += larger.reading_bytes;
    larger.continued = true;
    larger.usual_tokens = exact.tokens; // pages that are still empty must not displace weights
    return placed_ensure(self->placed, &exact, &larger, error);
}

// ---- Generating

static bool run_generation(generation_session *self, const generation *job, osp_error *error) {
    self->placed->has_generated = true;
    if (!divides_prompts(self))
        return generate(job, &self->counts, error) &&
               source_check_unchanged(&self->loaded->source, error);
    spool *waiting = spool_open(self->runtime->io, self->runtime->spill_folder.text, error);
    bool done =
        waiting && generate_divided(job, self->runtime->comm, waiting, &self->counts, error);
    spool_close(waiting);
    return done && source_check_unchanged(&self->loaded->source, error);
}

// Describes all of a job but its prompts. Notices on the sampling go to `told`. The caller closes
// the defaults, whatever the outcome.
static bool begin_generation(generation_session *self, const osp_observer *told, generation *job,
                             request_defaults *defaults, osp_error *error) {
    const bool done = generation_begin(self, defaults, told, error);
    *job = (generation){.defaults = defaults,
                        .is_chat = self->runtime->chat_bytes,
                        .setup = generation_setup(self)};
    return done;
}

// Every rank chooses tokens and spells them out, from the files of its own host.
static bool check_same_generation(generation_session *self, const generation *job,
                                  osp_error *error) {
    return placed_check_same_inference(self->placed, error) &&
           loaded_check_same_tokenizer(self->loaded, error) &&
           runtime_check_same(self->runtime,
                              random_derive(random_derive(request_defaults_hash(job->defaults),
                                                          job->setup.speculates),
                                            self->runtime->options.tensor_parallel),
                              "their generation settings",
                              "all need the same flags and generation_config.json", error);
}

// A run that goes on in `file` reads its prompts as of the day on which it began.
static bool read_prompts(generation_session *self, const osp_rows *rows, const results *file,
                         generation *job, osp_error *error) {
    if (file && !placed_open_text(self->placed, error))
        return false;
    if (file)
        encoder_set_time(self->loaded->text.encoder, (time_t)file->job.began_at);
    bool done = placed_read_prompts(self->placed, rows, job->defaults, job->prompts, error);
    if (file)
        encoder_set_time(self->loaded->text.encoder, time(NULL));
    job->source = rows_only_source(rows) ? rows_only_source(rows) : "prompt";
    job->setup.tokenizer = self->loaded->text.tokenizer;
    return done && generation_complete_defaults(self, job->is_chat, job->defaults, error) &&
           check_same_generation(self, job, error) &&
           (!job->prompts->needs.parses || generation_check_reply_format(self, error));
}

static bool run_prompts(generation_session *self, const generation *job, results *file,
                        osp_error *error) {
    if (file && !results_inspect(file, job, error))
        return false;
    int64_t kept = file ? file->next : 0;
    bool done = comm_most(self->runtime->comm, "kept rows", &kept, 1, error);
    prompts_skip(job->prompts, kept);
    // A prompt that is too long fails the job, even if all its rows are written already.
    bool all_kept = kept && !job->prompts->count && !job->prompts->too_long;
    if (job->prompts->is_batch_file)
        done = done && (all_kept ||
                        batch_file_run(self, job, file ? file->job.began_at : time(NULL), error));
    else
        done = done &&
               (all_kept || (place_for_generation(self, job, error) &&
                             (self->runtime->options.dry_run || run_generation(self, job, error))));
    return file ? results_finish(file, done, error) : done;
}

// `file` is NULL, or what the sink writes to.
static bool generate_rows(generation_session *self, const osp_rows *rows, const osp_sink *sink,
                          results *file, osp_error *error) {
    prompts all = {0};
    generation job;
    request_defaults defaults;
    bool done =
        begin_generation(self, self->placed->has_generated ? NULL : &self->runtime->observer, &job,
                         &defaults, error);
    job.prompts = &all;
    job.sink = sink;
    // Ranks may have to admit the same rows, so none decides this for itself.
    job.has_no_disk = done && !self->runtime->comm &&
                      !disk_allows_spills(self->runtime->spill_folder.text, &(osp_error){0});
    done =
        done && read_prompts(self, rows, file, &job, error) && run_prompts(self, &job, file, error);
    prompts_close(&all);
    request_defaults_close(&defaults);
    return done;
}

bool generation_to_sink(generation_session *self, const osp_rows *rows, const osp_sink *sink,
                        osp_error *error) {
    return generate_rows(self, rows, sink, NULL, error);
}

// The ranks may have stopped at different places, and their KV caches have to be alike.
void generation_recover(generation_session *self) {
    if (self->runtime->comm && self->loaded->model.job.kind == JOB_GENERATE)
        (void)placed_release(self->placed, &(osp_error){0});
}

static bool check_not_the_rows(const char *path, const osp_rows *rows, osp_error *error) {
    return !rows_include(rows, path) ||
           FAIL(error, OSP_ERROR_USAGE, "cannot write %s: it holds the rows, which are only read",
                path);
}

bool generation_to_file(generation_session *self, const osp_rows *rows, const char *path,
                        bool resume, int64_t steps_trained, osp_error *error) {
    if (!runtime_is_leader(self->runtime) || self->runtime->options.dry_run)
        return generation_to_sink(self, rows, &(osp_sink){0}, error);
    reserve_standard_streams();
    if (!check_not_the_rows(path, rows, error) ||
        !loaded_check_destination(self->loaded, path, error))
        return false;
    results file;
    const osp_sink sink = results_sink(&file);
    bool done = results_open(&file, self->placed, path, resume || self->runtime->options.resume,
                             steps_trained, error) &&
                generate_rows(self, rows, &sink, &file, error);
    results_close(&file);
    return done;
}

// ---- Chats

// The smallest chat has one message, of the length that a dry run assumes.
static bool plan_chat(generation_session *self, request_defaults *defaults, osp_error *error) {
    generation job;
    self->runtime->chat_bytes = CHAT_COPIES * (int64_t)LEAST_CHAT_BYTES;
    if (!begin_generation(self, NULL, &job, defaults, error) ||
        !placed_open_text(self->placed, error) ||
        !generation_complete_defaults(self, true, defaults, error))
        return false;
    int64_t context = self->loaded->model.shape.context,
            tokens = min64(ASSUMED_PROMPT_TOKENS, context);
    prompts one = {.count = 1,
                   .tokens = tokens,
                   .longest = tokens,
                   .longest_bytes = USUAL_TOKEN_BYTES * tokens};
    job.prompts = &one;
    self->placed->reading_bytes = row_reading_bytes(one.longest_bytes);
    workload least = workload_of(self, &job);
    if (!placed_plan(self->placed, &least, error))
        return false;
    int64_t slack = self->runtime->budget_bytes - self->placed->plan.minimum_bytes;
    self->runtime->chat_bytes +=
        CHAT_COPIES * min64(slack / BUDGET_BYTES_PER_CHAT_BYTE, CHAT_BYTES_PER_TOKEN * context);
    return true;
}

bool generation_plan_chat(generation_session *self, size_t *most_bytes, osp_error *error) {
    request_defaults defaults;
    bool done = plan_chat(self, &defaults, error);
    request_defaults_close(&defaults);
    *most_bytes = (size_t)self->runtime->chat_bytes / CHAT_COPIES;
    return done;
}
