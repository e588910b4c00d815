#include "job.h"

#include "characters.h"
#include "chat.h"
#include "destinations.h"
#include "fail.h"
#include "output.h"
#include "serve/server.h"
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
    server *server; // of serve, on rank 0
    output results;
    json_object *prompt_rows; // of --prompt
    size_t prompts_read;
} job;

// ---- Rows in, results out ----

// Each of these takes over `value`, and gives NULL if memory ran out, now or before.
static json_object *with_field(json_object *object, const char *key, json_object *value) {
    if (object && value && !json_object_object_add(object, key, value))
        return object;
    json_object_put(object);
    json_object_put(value);
    return NULL;
}

static json_object *with_item(json_object *array, json_object *value) {
    if (array && value && !json_object_array_add(array, value))
        return array;
    json_object_put(array);
    json_object_put(value);
    return NULL;
}

static json_object *prompt_row(const char *prompt, bool as_message) {
    json_object *text = json_object_new_string(prompt);
    if (!as_message)
        return with_field(json_object_new_object(), "prompt", text);
    json_object *turn =
        with_field(json_object_new_object(), "role", json_object_new_string("user"));
    return with_field(json_object_new_object(), "messages",
                      with_item(json_object_new_array(), with_field(turn, "content", text)));
}

static bool make_prompt_rows(job *self, osp_error *error) {
    self->prompt_rows = json_object_new_array();
    for (const char **prompt = self->request->prompts; *prompt; prompt++) {
        if (!is_utf8(*prompt))
            return FAIL(error, OSP_ERROR_INPUT, "--prompt is not UTF-8 text: %.80s", *prompt);
        bool as_message = false;
        if (!self->request->raw &&
            !osp_wants_chat_template(self->engine, *prompt, &as_message, error))
            return false;
        self->prompt_rows = with_item(self->prompt_rows, prompt_row(*prompt, as_message));
    }
    return self->prompt_rows || FAIL_MEMORY(error);
}

static bool next_prompt(void *context, const char **json) {
    job *self = context;
    json_object *row = json_object_array_get_idx(self->prompt_rows, self->prompts_read++);
    *json = row ? json_object_to_json_string(row) : NULL;
    return *json || !row;
}

static bool write_result(job *self, const char *text, size_t bytes, const char *ending) {
    if (output_is_terminal(&self->results)) {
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

static bool write_paragraph(void *context, const char *text, size_t bytes) {
    return write_result(context, text, bytes, "\n\n");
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
    const arguments *request = self->request;
    if (destinations_resumable(request))
        return osp_generate_file(self->engine, rows, request->given[FLAG_OUTPUT], request->resume,
                                 error);
    if (!request->prompt_count)
        return osp_generate(self->engine, rows, &(osp_sink){self, write_row, NULL}, error);
    const osp_rows prompts = {.next = next_prompt, .context = self};
    return make_prompt_rows(self, error) &&
           osp_generate(self->engine, &prompts, &(osp_sink){self, end_text, write_text}, error);
}

// The score goes to standard output, unless the rows do.
static bool evaluate(job *self, const osp_rows *rows, osp_error *error) {
    const char *path = self->request->given[FLAG_OUTPUT];
    osp_score score;
    if (path ? !osp_evaluate_rows(self->engine, rows, &(osp_sink){self, write_row, NULL}, &score,
                                  error)
             : !osp_evaluate(self->engine, rows, &score, error))
        return false;
    if (self->request->dry_run || osp_rank(self->engine) || (path && output_goes_to_standard(path)))
        return true;
    char json[160];
    snprintf(json, sizeof json, "{\"loss\":%s,\"perplexity\":%s,\"tokens\":%" PRId64 "}",
             number_of(score.loss).text, number_of(score.perplexity).text, score.tokens);
    display_clear(self->screen);
    if (path)
        return output_replace(NULL, json, error);
    write_row(self, json);
    return true;
}

static bool train(job *self, const osp_rows *rows, osp_error *error) {
    const char *const *given = self->request->given;
    const osp_rows eval_rows = {.paths = self->request->eval_data};
    return osp_fit(self->engine, rows, *eval_rows.paths ? &eval_rows : NULL, given[FLAG_OUTPUT_DIR],
                   error);
}

static bool run_command(job *self, osp_error *error) {
    const char *const *given = self->request->given;
    const osp_rows files = {.paths = self->request->data};
    const osp_rows *rows = *files.paths ? &files : NULL;
    switch (self->request->command->bit) {
    case OSP_FOR_GENERATE:
        return generate(self, rows, error);
    case OSP_FOR_CHAT:
        return self->request->dry_run ? chat_plan(self->engine, error)
                                      : chat_run(self->engine, self->request->system, self->screen,
                                                 &self->results, error);
    case OSP_FOR_SERVE: // which refuses ranks
        return self->server
                   ? server_run(self->server, self->engine, error)
                   : osp_prepare_requests(self->engine, 0, &(osp_request_limits){0}, error);
    case OSP_FOR_TRAIN:
        return train(self, rows, error);
    case OSP_FOR_EVAL:
        return evaluate(self, rows, error);
    case OSP_FOR_MERGE:
        return osp_merge(self->engine, given[FLAG_OUTPUT_DIR], error);
    default:
        return (self->request->show ? osp_show_rows : osp_tokenize)(
            self->engine, rows, &(osp_sink){self, write_row, write_paragraph}, error);
    }
}

// ---- Before and after ----

// After a job that succeeded: prints a dry run's plan, or makes the output file if no row did.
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
    server *web = NULL;
    if (!destinations_check(request, error) ||
        (request->command->bit == OSP_FOR_SERVE && !(web = server_open(request, screen, error)))) {
        if (osp_ranks(NULL) > 1 && !request->alone) // the others are waiting to join this one
            osp_close(osp_open(request->model, request->options, NULL, &(osp_error){0}));
        return false;
    }
    const bool own_file = !request->dry_run && !destinations_resumable(request);
    job self = {.request = request,
                .screen = screen,
                .server = web,
                .results = {.path = own_file ? request->given[FLAG_OUTPUT] : NULL}};
    osp_observer observer = display_observer(screen);
    observer.should_stop = signals_asked_to_stop;
    if (web)
        observer = server_observer(web);
    self.engine = osp_open(request->model, request->options, &observer, error);
    if (!self.engine) {
        server_close(web);
        return false;
    }

    const osp_callbacks callbacks = display_callbacks(screen);
    osp_set_callbacks(self.engine, &callbacks);
    bool done =
        destinations_check_against(self.engine, request, error) && run_command(&self, error);
    display_clear(screen);
    if (done)
        finish_results(&self);
    done = output_close(&self.results, error) && done;
    if (self.results.failure == EPIPE)
        error->message[0] = '\0';
    if (done && request->given[FLAG_REPORT])
        done = output_replace(request->given[FLAG_REPORT], osp_report(self.engine), error);
    osp_close(self.engine);
    server_close(web);
    json_object_put(self.prompt_rows);
    return done;
}

bool job_assist(const arguments *request, display *screen, osp_error *error) {
    const osp_observer observer = {.context = screen,
                                   .notice = display_observer(screen).notice,
                                   .should_stop = signals_asked_to_stop};
    job self = {.request = request, .screen = screen, .results = {.path = "/dev/null"}};
    // Rank 0 reports a usage error. This rank exits as a success, or the launcher could kill rank 0
    // before it has printed the message.
    if (!(self.engine = osp_open(request->model, request->options, &observer, error)))
        return error->status == OSP_ERROR_USAGE;
    bool done = true;
    if (request->command->bit == OSP_FOR_CHAT && !request->dry_run)
        done = chat_assist(self.engine, error);
    else if (request->command->bit != OSP_FOR_TOKENIZE)
        done = run_command(&self, error);
    output_close(&self.results, &(osp_error){0});
    osp_close(self.engine);
    json_object_put(self.prompt_rows);
    return done || error->status == OSP_ERROR_STOPPED; // rank 0 knows whether that is a failure
}
