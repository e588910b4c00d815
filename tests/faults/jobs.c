#include "jobs.h"

#include "toy.h"

#include <inttypes.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>
#include <xxhash.h>
#include <zlib.h>
#include <zstd.h>

// A checkpoint says when its run began.
time_t time(time_t *now) { // NOLINT(readability-inconsistent-declaration-parameter-name)
    return now ? *now = 1700000000 : 1700000000;
}

enum { WIDTH = 16, VOCABULARY = 50 };

static const char *const inputs[][2] = {
    {"model/generation_config.json", "{\"do_sample\": true, \"top_k\": 5, \"eos_token_id\": [5]}"},
    {"model/tokenizer.json",
     "{\"added_tokens\": [{\"id\": 5, \"content\": \"<end>\", \"special\": true}],"
     " \"normalizer\": {\"type\": \"NFC\"}, \"decoder\": {\"type\": \"ByteLevel\"},"
     " \"pre_tokenizer\": {\"type\": \"ByteLevel\", \"add_prefix_space\": false},"
     " \"model\": {\"vocab\": {\"a\": 0, \"b\": 1, \"ab\": 2, \"Ġ\": 3, \"Ġab\": 4, \"1\": 6},"
     " \"merges\": [\"a b\", \"Ġ ab\"]}}"},
    {"model/tokenizer_config.json", "{\"eos_token\": \"<end>\"}"},
    {"model/chat_template.jinja",
     "{% for m in messages %}{{ ('a ' if m.role == 'user' else 'b ') + m.content | trim }}<end>"
     "{% endfor %}{% if add_generation_prompt %}b {% endif %}{# <think> <tool_call> #}"},
    {"rows.jsonl", "{\"text\": \"ab ba abba\"}\n{\"input_ids\": [7, 40, 9]}\n"
                   "{\"messages\": [{\"role\": \"user\", \"content\": \"ab\"},"
                   " {\"role\": \"assistant\", \"content\": \"ba ab\"}]}\n"},
    {"held-out.csv", "prompt,completion\nab,\" ba\"\n"},
    {"prompts.json", "[{\"prompt\": \"ab ab ab\", \"id\": 0.5},\n"
                     " {\"messages\": [{\"role\": \"user\", \"content\": \"ba\"}]},\n"
                     " {\"prompt\": \"b\", \"top_logprobs\": 2, \"logit_bias\": {\"1\": 1},"
                     " \"json_schema\": {\"anyOf\": [{\"enum\": [11]}, {\"required\": [\"a\"], "
                     "\"type\": \"object\"}]}}]"},
};

static void write_archives(void) {
    buffer rows = contents_of("rows.jsonl");
    gzFile file = gzopen("rows.jsonl.gz", "w");
    assert_int_equal(gzwrite(file, rows.data, (unsigned)rows.size), rows.size);
    assert_int_equal(gzclose(file), Z_OK);
    char packed[1024];
    put_file("rows.jsonl.zst", packed,
             ZSTD_compress(packed, sizeof packed, rows.data, rows.size, 1));
    buffer_free(&rows);
}

int jobs_prepare(void **state) {
    // Most of the time would go on clearing huge pages, and on waking other cores.
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
    if (chdir("/dev/shm") || make_scratch_folder(state))
        return -1;
    const char *folder = *state;
    // However the folder "model" fails, it must not be looked for on a hub.
    assert_false(setenv("HF_HUB_OFFLINE", "1", 1) || setenv("HF_HOME", folder, 1));
    toy_make(folder, WIDTH, VOCABULARY, DTYPE_BF16);
    for (size_t i = 0; i < sizeof inputs / sizeof *inputs; i++)
        put_under(folder, inputs[i][0], inputs[i][1]);
    write_archives();
    toy_write_gguf("model.gguf");
    heap_job_prepare();
    return 0;
}

// ---- The jobs

#define ADAPTER "work/adapter"
#define RESULTS "work/results.jsonl"

static bool fit(osp_engine *engine, outcome *result) {
    return osp_fit(engine, &(osp_rows){.path = "rows.jsonl"}, &(osp_rows){.path = "held-out.csv"},
                   OUT, &result->error);
}

static bool step_and_save(osp_engine *engine, outcome *result) {
    osp_error *error = &result->error;
    for (int step = 0; step < 2; step++) {
        if (!osp_train_batch(engine, TOY_ROWS(step, 1), &(osp_step){0}, error) ||
            !osp_save_checkpoint(engine, OUT "/checkpoint-1", error))
            return false;
        result->told.saved_step = 1;
    }
    return osp_load_checkpoint(engine, OUT "/checkpoint-1", error) &&
           osp_save_pretrained(engine, OUT, error);
}

void outcome_hash(outcome *self, const void *data, size_t bytes) {
    self->output_hash = XXH3_64bits_withSeed(data, bytes, self->output_hash);
}

static bool hash_row(void *context, const char *json) {
    outcome_hash(context, json, strlen(json));
    return true;
}

static bool score_archives(osp_engine *engine, outcome *result) {
    static const char *const paths[] = {"rows.jsonl.gz", "rows.jsonl.zst", NULL};
    return osp_evaluate_rows(engine, &(osp_rows){.paths = paths},
                             &(osp_sink){result, .row = hash_row}, &(osp_score){0}, &result->error);
}

static bool generate(osp_engine *engine, outcome *result) {
    return osp_generate(engine, &(osp_rows){.path = "prompts.json"},
                        &(osp_sink){result, .row = hash_row}, &result->error);
}

static bool generate_file(osp_engine *engine, outcome *result) {
    return osp_generate_file(engine, &(osp_rows){.path = "prompts.json"}, RESULTS, true,
                             &result->error);
}

static bool step_and_export_adapter(osp_engine *engine, outcome *result) {
    return osp_train_batch(engine, TOY_ROWS(0, 1), &(osp_step){0}, &result->error) &&
           osp_save_pretrained(engine, ADAPTER, &result->error);
}

static bool merge(osp_engine *engine, outcome *result) {
    return osp_merge(engine, OUT, &result->error);
}

#define RECIPE                                                                                     \
    "max-steps=3 per-device-train-batch-size=1 save-steps=1 save-total-limit=1 resume=true "
#define MODEL_FILES .config_name = "config.json", .weights_name = "model.safetensors"
#define ADAPTER_FILES                                                                              \
    .config_name = "adapter_config.json", .weights_name = "adapter_model.safetensors"
static const job training = {"train", RECIPE "deepspeed=resident.json", fit, MODEL_FILES,
                             .logs = true};
static const job resuming = {
    "resume", RECIPE "deepspeed=offload.json", fit, &training, MODEL_FILES, .logs = true};
static const job finishing = {
    "finished", RECIPE "deepspeed=resident.json", fit, &training, MODEL_FILES, .logs = true};
// The greatest loss is that of step 1, so the best is neither of the newest two.
#define CHOOSING                                                                                   \
    RECIPE "eval-steps=1 load-best-model-at-end=true greater-is-better=true learning-rate=0.01 "   \
           "report-to=tensorboard deepspeed=offload.json "
static const job choosing = {"best", CHOOSING, fit, MODEL_FILES, .logs = true, .best_step = 1};
static const job beginning = {"begin", CHOOSING "max-steps=2", fit, .logs = true}; // for the next
static const job extending = {"extend",    CHOOSING,     fit,           &beginning,
                              MODEL_FILES, .logs = true, .best_step = 1};
static const job saving = {"save", "lora-rank=2 lora-target-modules=q_proj quantize=int8",
                           step_and_save, ADAPTER_FILES};
static const job generating = {
    .name = "generate", .options = "max-new-tokens=3 deepspeed=offload.json", .run = generate};
static const job writing = {.name = "write", .options = "max-new-tokens=3", .run = generate_file};
static const job appending = {
    .name = "append", .options = "max-new-tokens=3", .run = generate_file, .after = &writing};

#define ON_EXPERTS                                                                                 \
    "lora-rank=2 lora-target-modules=kv_b_proj lora-target-parameters=gate_up_proj,down_proj "
static const job mixture_training = {"mixture-train", "deepspeed=offload.json", step_and_save,
                                     MODEL_FILES, .mixture = true};
static const job mixture_adapting = {"mixture-lora", ON_EXPERTS "quantize=int8", step_and_save,
                                     ADAPTER_FILES, .mixture = true};
// It only leaves an adapter for the next two.
static const job mixture_preparing = {"mixture-adapter", ON_EXPERTS, step_and_export_adapter,
                                      .mixture = true};
static const job mixture_generating = {"mixture-generate",
                                       "max-new-tokens=3 deepspeed=offload.json adapter=" ADAPTER,
                                       generate, &mixture_preparing, .mixture = true};
static const job mixture_merging = {"mixture-merge",    "adapter=" ADAPTER, merge,
                                    &mixture_preparing, MODEL_FILES,        .mixture = true};

static const job gguf_generating = {.name = "gguf-generate",
                                    .options =
                                        "model=model.gguf max-new-tokens=3 deepspeed=offload.json",
                                    .run = generate};
static const job gguf_adapting = {"gguf-lora", "model=model.gguf lora-rank=2", step_and_save,
                                  ADAPTER_FILES};
static const job unpacking = {.name = "archives", .options = "", .run = score_archives};
static const job serving = {.name = "requests", .options = "", .run = answer_requests};
static const job offloading = {.name = "heap", .run = train_in_heap};

const job *const all_jobs[] = {&training,
                               &resuming,
                               &finishing,
                               &saving,
                               &generating,
                               &writing,
                               &appending,
                               &mixture_training,
                               &mixture_adapting,
                               &mixture_generating,
                               &mixture_merging,
                               &choosing,
                               &extending,
                               &gguf_generating,
                               &gguf_adapting,
                               &unpacking,
                               &serving,
                               &offloading,
                               NULL};

static void hear(void *context, const char *text) {
    static const char saved[] = "Saved " OUT "/checkpoint-";
    if (!strncmp(text, saved, strlen(saved)))
        ((outcome *)context)->told.saved_step = (int)strtol(text + strlen(saved), NULL, 10);
}

static void open_and_run(void *argument) {
    outcome *result = argument;
    if (!result->of->options) {
        result->told.done = result->of->run(NULL, result);
        return;
    }
    path_text options =
        path_format("offload-dir=work/spill memory=256MiB threads=2 %s", result->of->options);
    osp_engine *engine = toy_try_open(options.text, &(osp_observer){result, .notice = hear},
                                      &io_system_calls, &result->error);
    result->told.done = engine && result->of->run(engine, result);
    osp_close(engine);
}

static long pass(void *context, file_call call) {
    (void)context;
    return tap_perform(call);
}

const char *job_run(const job *self, const tap *hand, outcome *result) {
    result->of = self;
    return tap_run(hand ? hand : &(tap){.file = pass}, open_and_run, result);
}

static outcome run_cleanly(const job *self) {
    outcome result = {0};
    job_run(self, NULL, &result); // the libraries keep a little from their first use
    if (!result.told.done)
        fail_msg("%s: %s", self->name, result.error.message);
    return result;
}

static void tear_last_row(void) {
    struct stat file;
    assert_false(stat(RESULTS, &file) || truncate(RESULTS, file.st_size - 10));
}

void baseline_measure(baseline *self, const job *of) {
    *self = (baseline){.of = of};
    OK(path_remove("work", &error) && folder_make("work", &error));
    (of->mixture ? toy_write_mixture : toy_write_llama)(WIDTH, VOCABULARY, DTYPE_BF16);
    if (of->after)
        self->told_at_start.saved_step = run_cleanly(of->after).told.saved_step;
    if (of == &resuming) // then the run does not know that it is done, and exports over the first
        OK(path_remove(OUT "/overspill_record.json", &error));
    if (of == &appending)
        tear_last_row();
    snapshot_take(&self->start, "work");
    self->output_hash = run_cleanly(of).output_hash;
    snapshot_take(&self->end, "work");
    assert_null(check_tidy(&self->end));
    if (of->best_step)
        assert_contains(buffer_text(snapshot_find(&self->end, OUT "/overspill_record.json")),
                        path_format("\"exported_step\": %d,", of->best_step).text);
}

void baseline_clear(baseline *self) {
    snapshot_clear(&self->start);
    snapshot_clear(&self->end);
    buffer_free(&self->finished_from);
}

// ---- What must hold

static bool is_checkpoint(const snapshot *left, const char *folder) {
    static const char *const names[] = {"master.safetensors", "optimizer.safetensors",
                                        "state.json"};
    const buffer *sums = snapshot_find(left, "%s/checksums.xxh128", folder);
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        const buffer *file = snapshot_find(left, "%s/%s", folder, names[i]);
        if (!sums || !file)
            return false;
        XXH128_hash_t sum = XXH3_128bits(file->data, file->size);
        path_text line = path_format("%016" PRIx64 "%016" PRIx64 "  %s\n", (uint64_t)sum.high64,
                                     (uint64_t)sum.low64, names[i]);
        if (!strstr(buffer_text(sums), line.text))
            return false;
    }
    return true;
}

static bool agrees(const snapshot *left, const snapshot *right, const char *name) {
    const buffer *ours = snapshot_find(left, OUT "/%s", name);
    const buffer *theirs = snapshot_find(right, OUT "/%s", name);
    return ours && ours->size == theirs->size && !memcmp(ours->data, theirs->data, ours->size);
}

static const char *check_export(const baseline *clean, const snapshot *left) {
    if (!clean->of->config_name || !snapshot_find(left, OUT "/%s", clean->of->config_name))
        return NULL;
    bool whole = agrees(left, &clean->end, clean->of->config_name) &&
                 agrees(left, &clean->end, clean->of->weights_name);
    // A GGUF file has no folder whose files go with the export.
    for (size_t i = 0; clean->of != &gguf_adapting && !strncmp(inputs[i][0], "model/", 6); i++)
        whole = whole && agrees(left, &clean->end, inputs[i][0] + 6);
    return whole ? NULL : "the export is not whole";
}

const char *check_whole(const baseline *clean, const snapshot *left, const promises *told) {
    int newest = 0;
    for (int step = 1; step < 4; step++) {
        path_text folder = path_format(OUT "/checkpoint-%d", step);
        bool whole = is_checkpoint(left, folder.text);
        if (!whole && snapshot_find(left, "%s", folder.text))
            return "a checkpoint is not whole";
        if (whole || is_checkpoint(left, path_format("%s.replaced", folder.text).text))
            newest = step;
    }
    if (newest < told->saved_step)
        return "the last checkpoint is gone";
    const int best = clean->of->best_step;
    if (best && newest >= best &&
        !is_checkpoint(left, path_format(OUT "/checkpoint-%d", best).text))
        return "the best checkpoint is gone";
    const buffer *log = snapshot_find(left, OUT "/log.jsonl");
    for (int step = 1; clean->of->logs && step <= newest; step++)
        if (!log || !strstr(buffer_text(log), path_format("{\"step\": %d,", step).text))
            return "the log ends before the last checkpoint";
    if (told->done && snapshot_hash(left) != snapshot_hash(&clean->end))
        return "the job is done, and its files are not the clean run's";
    return check_export(clean, left);
}

const char *check_tidy(const snapshot *left) {
    FOR_EACH_ENTRY(entry, left) {
        if (strstr(entry->path, ".partial") || strstr(entry->path, "/.") ||
            strstr(entry->path, "spill-"))
            return "a stray file is left";
    }
    return NULL;
}

const char *check_finishes(baseline *clean, const snapshot *left) {
    static snapshot end;
    static outcome result;
    uint64_t hash = snapshot_hash(left);
    for (int64_t i = 0; i < BUFFER_COUNT(&clean->finished_from, uint64_t); i++)
        if (BUFFER_ITEMS(&clean->finished_from, uint64_t)[i] == hash)
            return NULL;
    BUFFER_PUSH(&clean->finished_from, uint64_t, hash);
    snapshot_restore(left);
    result = (outcome){0};
    job_run(clean->of, NULL, &result);
    if (!result.told.done)
        return result.error.message;
    snapshot_take(&end, "work");
    bool same = snapshot_hash(&end) == snapshot_hash(&clean->end) &&
                result.output_hash == clean->output_hash;
    snapshot_clear(&end);
    return same ? NULL : "run again, it does not end as the clean run does";
}
