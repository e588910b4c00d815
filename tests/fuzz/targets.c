#include "targets.h"

#include "base/random.h"
#include "base/sizes.h"
#include "base/utf8.h"
#include "engine/engine.h"
#include "formats/model_folder.h"
#include "formats/rows.h"
#include "formats/weights.h"
#include "text/chat/template.h"

#include <assert.h>
#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

#define INPUT "input" // the folder of the input's files
#define MODEL "model" // a sound model, with a tokenizer and a chat template

enum { LIMIT_BYTES = 4 << 20 }; // of memory, for a row or a tokenizer

static buffer contents_of(const char *path) {
    buffer contents = {0};
    FILE *file = fopen(path, "rbe");
    if (file) {
        buffer_append_file(&contents, file, SIZE_MAX);
        fclose(file);
    }
    return contents;
}

static void write_file(const char *name, const char *data, size_t bytes) {
    char path[64];
    snprintf(path, sizeof path, INPUT "/%s", name);
    unlink(path);
    if (!bytes)
        return;
    FILE *file = fopen(path, "wbe");
    if (!file || !fwrite(data, bytes, 1, file) || fclose(file))
        abort();
}

// ---- Weights

// Takes over the index.
static bool use_weights(weights *index) {
    for (int64_t i = 0; index && i < weights_count(index); i++) {
        const stored_tensor *each = weights_at(index, i);
        const stored_tensor *found = weights_find_form(index, &each->form, &(osp_error){0});
        struct stat file;
        assert(weights_has(index, each->form.name));
        assert(!found ||
               (!stat(weights_file_path(index, found->file), &file) && found->offset >= 0 &&
                found->offset + tensor_bytes(&found->form) <= file.st_size));
    }
    weights_close(index);
    return index;
}

static bool read_weights(osp_error *error) {
    return use_weights(weights_open_folder(INPUT, error));
}

#define FIRST_PART "m-00001-of-00002.gguf"

static bool read_gguf(osp_error *error) {
    gguf_file *file = gguf_open(INPUT "/" FIRST_PART, error);
    weights *index = file ? weights_open_gguf(file, error) : NULL;
    const bool lists_only = file && gguf_is_header(file);
    gguf_close(file);
    if (!lists_only)
        return use_weights(index);
    weights_close(index);
    return index;
}

// ---- Tokenizers

static void decode(const tokenizer *words, const buffer *ids, bool skip_special) {
    const int32_t *id = BUFFER_ITEMS(ids, int32_t);
    int64_t count = BUFFER_COUNT(ids, int32_t), prompt = skip_special ? count / 2 : 0;
    token_decoder decoder = token_decoder_begin(words, id, prompt, skip_special);
    buffer text = {0};
    for (int64_t i = prompt; i < count; i++)
        token_decoder_push(words, &decoder, id[i], &text);
    token_decoder_finish(words, &decoder, &text);
    assert(utf8_valid_bytes(buffer_text(&text), text.size) == text.size);
    buffer_free(&text);
}

static bool use_tokenizer(const tokenizer *words, tokenizer_worker *worker, osp_error *error) {
    buffer text = contents_of(INPUT "/text"), ids = {0}, offsets = {0};
    byte_range plain = {text.size / 2, text.size};
    tokenizer_input input = {buffer_text(&text), text.size, &plain, 1};
    int32_t size = tokenizer_describe(words)->vocabulary_size;
    bool done = tokenizer_encode(worker, &input, &ids, &offsets, error);
    const int32_t *id = BUFFER_ITEMS(&ids, int32_t), *offset = BUFFER_ITEMS(&offsets, int32_t);
    assert(!done || ids.size == offsets.size);
    for (int64_t i = 0; done && i < BUFFER_COUNT(&ids, int32_t); i++) {
        assert(id[i] >= 0 && id[i] < size);
        assert(offset[i] >= (i ? offset[i - 1] : 0) && (size_t)offset[i] <= text.size);
    }
    decode(words, &ids, true);
    for (int32_t each = (int32_t)max64(size - 300, 0); each <= size; each++)
        BUFFER_PUSH(&ids, int32_t, each); // a model may write any token
    decode(words, &ids, false);
    buffer_free(&text);
    buffer_free(&ids);
    buffer_free(&offsets);
    return done;
}

static bool read_tokenizer(osp_error *error) {
    tokenizer *words;
    tokenizer_worker *worker = NULL;
    bool done = tokenizer_load(INPUT, LIMIT_BYTES, &words, error) &&
                (!words || (tokenizer_worker_create(words, &worker, error) &&
                            use_tokenizer(words, worker, error)));
    tokenizer_worker_free(worker);
    tokenizer_free(words);
    return done;
}

// ---- Rows and chat templates

static void check_row(bool encoded, const encoded_row *row, int32_t vocabulary) {
    const int32_t *id = BUFFER_ITEMS(&row->ids, int32_t);
    for (int64_t i = 0; encoded && i < BUFFER_COUNT(&row->ids, int32_t); i++)
        assert(id[i] >= 0 && id[i] < vocabulary);
    assert(!encoded || !row->labels.size || row->labels.size == row->ids.size);
    assert(!encoded || row->memory_bytes <= LIMIT_BYTES);
}

static bool encode_rows(encoder_worker *worker, int32_t vocabulary, const char *path,
                        text_reading reading, osp_error *error) {
    row_reader *reader =
        rows_open(&(osp_rows){.path = path}, reading, (row_options){0}, LIMIT_BYTES, error);
    encoded_row ids = {0};
    bool done = reader;
    for (input_row row; done && (done = rows_next(reader, &row, error)) && row.fields;) {
        if (row.running) {
            done = encode_piece(worker, row.fields, row.first, row.last, LIMIT_BYTES, &ids, error);
        } else if (reading == TEXT_AS_PROMPTS) {
            done = encode_prompt(worker, row.fields, NULL, LIMIT_BYTES, &ids, error);
        } else {
            done = encode_example(worker, row.fields, 200, LIMIT_BYTES, &ids, error);
        }
        check_row(done, &ids, vocabulary);
        json_object_put(row.fields);
    }
    encoded_row_free(&ids);
    rows_close(reader);
    return done;
}

// Accepts rows that are fit for training or for generation.
static bool encode_file(const char *template_folder, const char *path, osp_error *error) {
    static tokenizer *words; // never changes, and so is loaded once
    if (!words && !tokenizer_load(MODEL, LIMIT_BYTES, &words, error))
        return false;
    int32_t vocabulary = tokenizer_describe(words)->vocabulary_size;
    encoder *shared = encoder_open(template_folder, words, vocabulary, error);
    encoder_worker *worker = shared ? encoder_worker_open(shared, error) : NULL;
    bool generates = worker && encode_rows(worker, vocabulary, path, TEXT_AS_PROMPTS, error);
    bool trains = worker && encode_rows(worker, vocabulary, path, TEXT_AS_RUNNING, error);
    encoder_worker_close(worker);
    encoder_close(shared);
    return generates || trains;
}

static bool read_rows(osp_error *error) {
    return encode_file(MODEL, path_exists(INPUT "/rows") ? INPUT "/rows" : INPUT "/rows.txt",
                       error);
}

static bool read_template(osp_error *error) {
    return encode_file(INPUT, path_exists(INPUT "/rows") ? INPUT "/rows" : MODEL "/rows", error);
}

static bool read_gguf_text(osp_error *error) {
    gguf_file *file = gguf_open(INPUT "/m.gguf", error);
    tokenizer *words = NULL;
    tokenizer_worker *worker = NULL;
    chat_template template = {0};
    bool done = file && tokenizer_load_gguf(file, LIMIT_BYTES, &words, error) &&
                (!words || (tokenizer_worker_create(words, &worker, error) &&
                            use_tokenizer(words, worker, error) &&
                            chat_template_load(&template, gguf_path(file), words, error)));
    chat_template_free(&template);
    tokenizer_worker_free(worker);
    tokenizer_free(words);
    gguf_close(file);
    return done;
}

// ---- A row's settings, its schema and its reply

// Under a schema, a walk through random tokens that it allows, which must never be stuck, and must
// end in JSON. Otherwise the tokens of the file "reply".
static void write_reply(completion *result, const request_rules *rules, const buffer *reply_ids) {
    const tokenizer *words = rules->defaults->words;
    const int32_t size = tokenizer_describe(words)->vocabulary_size;
    result->decoder = token_decoder_begin(words, NULL, 0, true);
    uint8_t *allowed = malloc((size_t)size);
    for (int64_t i = 0, taken = 0; !result->finish; i++) {
        const bool walks = result->constraint;
        if (walks ? i - taken == 400 : taken == BUFFER_COUNT(reply_ids, int32_t))
            break;
        int32_t id = walks ? (int32_t)(random_derive(rules->seed, (uint64_t)i) % (uint64_t)size)
                           : BUFFER_ITEMS(reply_ids, int32_t)[taken++];
        if (walks) {
            constraint_mask(result->constraint, allowed, size);
            if (!memchr(allowed, 1, (size_t)size)) {
                assert(rules->sampling.eos_count); // which may be any of the bytes
                break;
            }
            while (!allowed[id])
                id = (id + 1) % size;
        }
        completion_add(result, (sampled_token){id, 0}, words, &rules->stops);
        if (walks && sampling_ends_row(&rules->sampling, id))
            break;
    }
    json_object *value = NULL;
    assert(!result->finish || result->met_stop_string || result->form != AS_TEXT ||
           json_parse(result->text.data, result->text.size, &value, &(osp_error){0}));
    json_object_put(value);
    completion_finish(result, FINISH_STOP, words);
    free(allowed);
}

static bool answer(request_defaults *defaults, encoder_worker *worker, json_object *row,
                   osp_error *error) {
    request_rules rules;
    encoded_row prompt = {0};
    completion result = {0};
    tokenizer_worker *speller = NULL;
    buffer text = contents_of(INPUT "/reply"), ids = {0}, line = {0};
    bool done = request_rules_read(&rules, defaults, row, LIMIT_BYTES, error) &&
                request_encode(defaults, worker, row, LIMIT_BYTES, &prompt, error) &&
                tokenizer_worker_create(defaults->words, &speller, error) &&
                tokenizer_encode(speller,
                                 &(tokenizer_input){.text = buffer_text(&text), .bytes = text.size},
                                 &ids, NULL, error) &&
                completion_begin(&result, &rules, prompt.is_reply ? AS_REPLY : AS_TEXT,
                                 BUFFER_ITEMS(&prompt.ids, int32_t),
                                 BUFFER_COUNT(&prompt.ids, int32_t), error);
    if (done) {
        write_reply(&result, &rules, &ids);
        buffer_append_text(&line, "{\"id\":0}");
        done = completion_format(&result, NULL, &line, error);
        assert(utf8_valid_bytes(line.data, line.size) == line.size);
    }
    tokenizer_worker_free(speller);
    completion_free(&result);
    encoded_row_free(&prompt);
    request_rules_free(&rules);
    buffer_free(&text);
    buffer_free(&ids);
    buffer_free(&line);
    return done;
}

static bool read_settings(osp_error *error) {
    static tokenizer *words;
    static osp_options options;
    static request_defaults defaults;
    if (!words && !tokenizer_load(MODEL, LIMIT_BYTES, &words, error))
        return false;
    const int32_t vocabulary = tokenizer_describe(words)->vocabulary_size;
    json_object *row = NULL;
    encoder_worker *worker = NULL;
    options_init(&options);
    bool done =
        settings_resolve_requests(&defaults, &options, NULL, NULL, vocabulary, NULL, error) &&
        (defaults.encoder = encoder_open(path_exists(INPUT "/chat_template.jinja") ? INPUT : MODEL,
                                         words, vocabulary, error)) &&
        (worker = encoder_worker_open(defaults.encoder, error)) &&
        json_read_file(INPUT "/row", &row, error);
    defaults.words = words;
    done = done && answer(&defaults, worker, row, error);
    json_object_put(row);
    encoder_worker_close(worker);
    encoder_close(defaults.encoder);
    request_defaults_close(&defaults);
    return done;
}

// ---- Configurations

static bool read_deepspeed(osp_error *error) {
    static osp_options options;
    static settings job;
    options_init(&options);
    if (!osp_options_set(&options, "deepspeed", INPUT "/deepspeed.json", error) ||
        !settings_resolve(&job, &options, SETTINGS_FOR_INFERENCE, NULL, error) ||
        !settings_resolve(&job, &options, SETTINGS_FOR_TRAINING, NULL, error) ||
        !recipe_settle(&job.recipe, 1000, error))
        return false;
    loss_scale scale = loss_scale_begin(&job.recipe.loss_scale);
    for (int64_t update = 1; update < 1000; update *= 3) {
        schedule_rate(&job.recipe.schedule, update);
        loss_scale_update(&scale, &job.recipe.loss_scale, update < 10);
    }
    return true;
}

static bool read_adapter_config(const architecture *shape, osp_error *error) {
    adapter_config adapter;
    if (!adapter_config_read(&adapter, INPUT, shape->family, error))
        return false;
    adapter_targets(&adapter, shape->parameters[shape->parameter_count / 2].name, true);
    buffer text = {0};
    json_object *written = NULL;
    assert(adapter_config_format(&adapter, MODEL, false, &text, error) &&
           json_parse(text.data, text.size, &written, error));
    json_object_put(written);
    buffer_free(&text);
    adapter_config_free(&adapter);
    return true;
}

static bool read_generation_config(json_object *config, osp_error *error) {
    static osp_options options;
    const char *path = INPUT "/generation_config.json";
    json_object *defaults = NULL;
    options_init(&options);
    bool done = (!path_exists(path) || json_read_file(path, &defaults, error)) &&
                settings_resolve_sampling(&(sampling){0}, &options, defaults, config, NULL, error);
    json_object_put(defaults);
    return done;
}

static bool read_configs(osp_error *error) {
    json_object *config;
    architecture shape;
    bool done =
        model_folder_read_config(INPUT, &config, error) && architecture_read(&shape, config, error);
    if (done) {
        done = read_generation_config(config, error) &&
               (!path_exists(INPUT "/" ADAPTER_CONFIG_FILE) || read_adapter_config(&shape, error));
        architecture_free(&shape);
    }
    json_object_put(config);
    return done;
}

// ---- Through an engine

static osp_engine *open_engine(const char *folder, const char *option, const char *value,
                               osp_error *error) {
    static osp_options options;
    options_init(&options);
    return osp_options_set(&options, "threads", "1", error) &&
                   osp_options_set(&options, "memory", "256MiB", error) &&
                   osp_options_set(&options, "offload-dir", "spill", error) &&
                   osp_options_set(&options, "max-steps", "2", error) &&
                   osp_options_set(&options, option, value, error)
               ? osp_open(folder, &options, NULL, error)
               : NULL;
}

static bool plan_job(osp_engine *engine, job_kind kind, osp_error *error) {
    int64_t longest = engine->loaded.model.shape.context;
    workload job = placed_workload(
        &engine->placed,
        (workload){.kind = kind, .rows = 4, .tokens = 4 * longest, .longest = longest, .steps = 9});
    return placed_plan(&engine->placed, &job, error);
}

// What a config.json that is well formed, but absurd, does to the arithmetic of a plan. A whole dry
// run would spend its time in measuring the machine.
static bool plan_jobs(osp_error *error) {
    osp_engine *engine = open_engine("./" INPUT, "dry-run", "true", error);
    bool loaded = engine && osp_prepare(engine, false, error);
    bool generates = loaded && plan_job(engine, JOB_GENERATE, error);
    bool trains = loaded && osp_prepare(engine, true, error) && plan_job(engine, JOB_TRAIN, error);
    osp_close(engine);
    return generates && trains;
}

static bool plan_gguf(osp_error *error) {
    osp_engine *engine = open_engine(INPUT "/m.gguf", "dry-run", "true", error);
    bool done =
        engine && osp_prepare(engine, false, error) && plan_job(engine, JOB_GENERATE, error);
    osp_close(engine);
    return done;
}

// Damage would never get past the checksums, so an input that brings none gets the right ones.
static void write_checksums(void) {
    buffer list = {0};
    const char *names[] = {"state.json", "master.safetensors", "optimizer.safetensors"};
    for (int i = 0; i < COUNT_OF(names); i++) {
        buffer contents = contents_of(path_join(INPUT, names[i]).text);
        XXH128_hash_t hash = XXH3_128bits(contents.data, contents.size);
        buffer_format(&list, "%016llx%016llx  %s\n", (unsigned long long)hash.high64,
                      (unsigned long long)hash.low64, names[i]);
        buffer_free(&contents);
    }
    write_file("checksums.xxh128", list.data, list.size);
    buffer_free(&list);
}

static bool resume(osp_error *error) {
    if (!path_exists(INPUT "/checksums.xxh128"))
        write_checksums();
    osp_engine *engine = open_engine("./" MODEL, "dtype", "f16", error);
    bool done = engine && osp_load_checkpoint(engine, INPUT, error) &&
                osp_train_batch(engine, &(osp_rows){.path = MODEL "/ids"}, &(osp_step){0}, error);
    osp_close(engine);
    return done;
}

// ---- Requests

// A response, or each event of a stream, is JSON.
static void check_response(osp_response part) {
    const char *prefix = part.is_stream ? "data: " : "", *end = part.data + part.bytes;
    for (const char *line = part.data, *next; line < end; line = next + 2) {
        json_object *value = NULL;
        next = part.is_stream ? strstr(line, "\n\n") : end;
        assert(next && !strncmp(line, prefix, strlen(prefix)));
        line += strlen(prefix);
        assert(!strncmp(line, "[DONE]", 6) ||
               json_parse(line, (size_t)(next - line), &value, &(osp_error){0}));
        json_object_put(value);
    }
}

// What is not answered within some passes is cancelled.
static bool read_request(osp_error *error) {
    static osp_engine *engine; // which no request may change
    if (!engine && !(engine = open_engine("./served", "max-new-tokens", "3", error)))
        return false;
    const bool is_chat = path_exists(INPUT "/chat");
    buffer body = contents_of(is_chat ? INPUT "/chat" : INPUT "/text");
    osp_request *request =
        osp_submit_openai(engine, is_chat ? "/v1/chat/completions" : "/v1/completions",
                          buffer_text(&body), body.size, error);
    buffer_free(&body);
    osp_response part = {0};
    for (int pass = 0; request && !part.is_last; pass++) {
        if (pass == 12)
            osp_cancel(request);
        assert(osp_advance(engine, error));
        if (osp_next_response(request, &part))
            check_response(part);
    }
    if (request && part.status != 200)
        *error = request->failure;
    osp_request_free(request);
    return part.status == 200;
}

// ---- The targets

struct fuzz_target {
    const char *name;
    bool (*read)(osp_error *error);
    const char *files[8];
};

static const fuzz_target targets[] = {
    {"safetensors",
     read_weights,
     {"model.safetensors", "model.safetensors.index.json", "a.safetensors", "b.safetensors"}},
    {"pickle", read_weights, {"pytorch_model.bin"}},
    {"gguf", read_gguf, {FIRST_PART, "m-00002-of-00002.gguf"}},
    {"gguf_text", read_gguf_text, {"text", "m.gguf"}},
    {"sentencepiece", read_tokenizer, {"text", "tokenizer.model", "tokenizer_config.json"}},
    {"tokenizer",
     read_tokenizer,
     {"text", "tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt",
      "special_tokens_map.json", "added_tokens.json"}},
    {"template",
     read_template,
     {"chat_template.jinja", "rows", "tokenizer_config.json", "generation_config.json"}},
    {"rows", read_rows, {"rows", "rows.txt"}},
    {"archive", read_rows, {"rows", "rows.txt"}},
    {"schema", read_settings, {"row"}},
    {"reply", read_settings, {"reply", "tokenizer_config.json", "row", "chat_template.jinja"}},
    {"config", read_configs, {"config.json", "generation_config.json", ADAPTER_CONFIG_FILE}},
    {"plan", plan_jobs, {"config.json"}},
    {"gguf_plan", plan_gguf, {"m.gguf"}},
    {"deepspeed", read_deepspeed, {"deepspeed.json"}},
    {"request", read_request, {"chat", "text"}},
    {"checkpoint",
     resume,
     {"state.json", "master.safetensors", "optimizer.safetensors", "checksums.xxh128"}},
};

const fuzz_target *fuzz_begin(const char *name) {
    osp_error error;
    if (!path_remove(INPUT, &error) || !folder_make(INPUT, &error))
        abort();
    for (int i = 0; name && i < COUNT_OF(targets); i++)
        if (!strcmp(name, targets[i].name))
            return &targets[i];
    fputs("no such target; tests/fuzz/targets.c lists them\n", stderr);
    abort();
}

const char *fuzz_run(const fuzz_target *target, const char *input, size_t bytes) {
    static osp_error error;
    const char *end = input + bytes;
    for (const char *const *name = target->files; *name; name++) {
        const char *next =
            memmem(input, (size_t)(end - input), FILE_SEPARATOR, strlen(FILE_SEPARATOR));
        write_file(*name, input, (size_t)((next ? next : end) - input));
        input = next ? next + strlen(FILE_SEPARATOR) : end;
    }
    error = (osp_error){0};
    if (target->read(&error))
        return "";
    assert(error.status != OSP_OK && *error.message);
    return error.message;
}
