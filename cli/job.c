#include "job.h"

#include "chat.h"
#include "fail.h"
#include "output.h"
#include "signals.h"

#include <errno.h>
#include <inttypes.h>
#include <json.h>
#include <math.h>
#include <string.h>

typedef struct {
    const arguments *request;
    display *screen;
    osp_engine *engine;
    output results;
    bool results_on_terminal;
    size_t prompts_read;
    json_object *prompt_row; // the latest
} job;

// ---- Rows in, results out ----

static bool next_prompt(void *context, const char **json) {
    job *self = context;
    const char *prompt = self->request->prompts[self->prompts_read];
    *json = NULL;
    if (!prompt)
        return true;
    self->prompts_read++;
    json_object_put(self->prompt_row);
    self->prompt_row = json_object_new_object();
    json_object *text = self->prompt_row ? json_object_new_string(prompt) : NULL;
    return text && !json_object_object_add(self->prompt_row, "prompt", text) &&
           (*json = json_object_to_json_string(self->prompt_row));
}

static bool write_result(job *self, const char *text, size_t bytes, const char *ending) {
    if (self->results_on_terminal) {
        display_clear(self->screen);
        self->screen->bar_held = !*ending;
    }
    return output_write(&self->results, text, bytes, ending);
}

static bool write_row(void *context, const char *json) {
    return write_result(context, json, strlen(json), "\n");
}

static bool write_text(void *context, const char *text, size_t bytes) {
    return write_result(context, text, bytes, "");
}

static bool end_text(void *context, const char *json) {
    (void)json;
    return write_result(context, "", 0, "\n");
}

typedef struct {
    char text[32];
} json_number;

static json_number number_of(double value) {
    json_number number = {"null"};
    if (isfinite(value))
        snprintf(number.text, sizeof number.text, "%.17g", value);
    return number;
}

// ---- The commands ----

static bool generate(job *self, const osp_rows *rows, osp_error *error) {
    if (!self->request->prompt_count)
        return osp_generate(self->engine, rows, &(osp_sink){self, write_row, NULL}, error);
    const osp_rows prompts = {.next = next_prompt, .context = self};
    return osp_generate(self->engine, &prompts, &(osp_sink){self, end_text, write_text}, error);
}

static bool evaluate(job *self, const osp_rows *rows, osp_error *error) {
    osp_score score;
    if (!osp_evaluate(self->engine, rows, &score, error))
        return false;
    if (self->request->dry_run)
        return true;
    char json[160];
    snprintf(json, sizeof json, "{\"loss\":%s,\"perplexity\":%s,\"tokens\":%" PRId64 "}",
             number_of(score.loss).text, number_of(score.perplexity).text, score.tokens);
    write_row(self, json);
    return true;
}

static bool train(job *self, const osp_rows *rows, osp_error *error) {
    const char *const *given = self->request->given;
    const osp_rows eval_rows = {.path = given[FLAG_EVAL_DATA]};
    return osp_fit(self->engine, rows, eval_rows.path ? &eval_rows : NULL, given[FLAG_OUTPUT_DIR],
                   error);
}

static bool run_command(job *self, osp_error *error) {
    const char *const *given = self->request->given;
    const osp_rows file = {.path = given[FLAG_INPUT] ? given[FLAG_INPUT] : given[FLAG_DATA]};
    const osp_rows *rows = file.path ? &file : NULL;
    switch (self->request->command->bit) {
    case OSP_FOR_GENERATE:
        return generate(self, rows, error);
    case OSP_FOR_CHAT:
        return self->request->dry_run ? osp_generate(self->engine, NULL, &(osp_sink){0}, error)
                                      : osp_prepare_chat(self->engine, error) &&
                                            chat_run(self->engine, given[FLAG_SYSTEM], self->screen,
                                                     &self->results, error);
    case OSP_FOR_TRAIN:
        return train(self, rows, error);
    case OSP_FOR_EVAL:
        return evaluate(self, rows, error);
    case OSP_FOR_MERGE:
        return osp_save_pretrained(self->engine, given[FLAG_OUTPUT_DIR], error);
    default:
        return osp_tokenize(self->engine, rows, &(osp_sink){self, write_row, NULL}, error);
    }
}

// ---- Before and after ----

// Training makes its output folder, so a file directly inside it can be written by the end.
static bool is_in_output_dir(const arguments *request, const char *path) {
    const char *folder = request->given[FLAG_OUTPUT_DIR], *slash = strrchr(path, '/');
    if (!folder || !slash || !slash[1] || request->dry_run)
        return false;
    const size_t length = (size_t)(slash - path);
    return !strncmp(folder, path, length) && !folder[length + strspn(folder + length, "/")];
}

static bool check_destination(const arguments *request, size_t flag, osp_error *error) {
    const char *path = request->given[flag];
    if (!path)
        return true;
    for (size_t other = FLAG_INPUT; other < flag; other++)
        if (output_would_replace(path, request->given[other]))
            return FAIL(error, OSP_ERROR_USAGE, "--%s would overwrite %s, which is also --%s",
                        flag_at(flag)->name, path, flag_at(other)->name);
    return is_in_output_dir(request, path) || output_check(path, error);
}

// What a job that went well still owes: its plan, or a file that is empty if it had no rows.
static void finish_results(job *self) {
    if (!self->request->dry_run) {
        output_write(&self->results, "", 0, "");
        return;
    }
    const char *summary = osp_plan_summary(self->engine);
    const size_t bytes = strlen(summary);
    write_result(self, summary, bytes - (bytes && summary[bytes - 1] == '\n'), "\n");
}

bool job_run(const arguments *request, display *screen, osp_error *error) {
    if (!check_destination(request, FLAG_OUTPUT, error) ||
        !check_destination(request, FLAG_REPORT, error)) {
        if (osp_ranks(NULL) > 1 && !request->alone) // the others are waiting to join this one
            osp_close(osp_open(request->model, request->options, NULL, &(osp_error){0}));
        return false;
    }
    job self = {.request = request,
                .screen = screen,
                .results = {.path = request->dry_run ? NULL : request->given[FLAG_OUTPUT]}};
    self.results_on_terminal = output_is_terminal(&self.results);
    osp_observer observer = display_observer(screen);
    observer.should_stop = signals_asked_to_stop;
    self.engine = osp_open(request->model, request->options, &observer, error);
    if (!self.engine)
        return false;

    bool done = run_command(&self, error);
    display_clear(screen);
    if (done)
        finish_results(&self);
    done = output_close(&self.results, error) && done;
    if (self.results.failure == EPIPE)
        error->message[0] = '\0';
    if (done && request->given[FLAG_REPORT])
        done = output_replace(request->given[FLAG_REPORT], osp_report(self.engine), error);
    osp_close(self.engine);
    json_object_put(self.prompt_row);
    return done;
}

static bool note_row(void *context, const char *json) {
    (void)json;
    return *(bool *)context = true;
}

// Until rank 0 closes its engine. A message that is too long fails too, but only after its row.
static bool assist_chat(osp_engine *engine, osp_error *error) {
    bool done, answered;
    do {
        answered = false;
        done = osp_generate(engine, NULL, &(osp_sink){&answered, note_row, NULL}, error);
    } while (answered);
    return done;
}

bool job_assist(const arguments *request, display *screen, osp_error *error) {
    const osp_observer observer = {.context = screen,
                                   .notice = display_observer(screen).notice,
                                   .should_stop = signals_asked_to_stop};
    job self = {.request = request, .screen = screen, .results = {.path = "/dev/null"}};
    // A usage error may come before the ranks have joined, with nothing to keep the launcher from
    // ending rank 0 unheard.
    if (!(self.engine = osp_open(request->model, request->options, &observer, error)))
        return error->status == OSP_ERROR_USAGE;
    bool done = true;
    if (request->command->bit == OSP_FOR_CHAT && !request->dry_run)
        done = osp_prepare_chat(self.engine, error) && assist_chat(self.engine, error);
    else if (request->command->bit != OSP_FOR_TOKENIZE)
        done = run_command(&self, error);
    output_close(&self.results, &(osp_error){0});
    osp_close(self.engine);
    return done || error->status == OSP_ERROR_STOPPED; // rank 0 knows whether that is a failure
}
