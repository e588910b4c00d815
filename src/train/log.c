#include "train/log.h"

#include "base/decimal.h"
#include "base/fields.h"
#include "base/observer.h"
#include "io/files.h"
#include "train/chart.h"
#include "train/tensorboard.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { REDRAW_SECONDS = 3 };

typedef struct {
    path_text path;
    int descriptor;  // -1 until the first row
    int64_t bytes;   // of whole rows
    bool existed;    // when the log was opened
    bool left_alone; // since something else has written there
} row_file;

// Of the values that were finite.
typedef struct {
    double sum, count;
} mean;

typedef struct {
    mean loss, accuracy, seconds, tokens;
} line_means;

struct train_log {
    row_file steps, evals, events; // the last has no path without TensorBoard
    int64_t line_steps;
    bool first_step_is_line;
    line_means line; // of the steps since the last one
    path_text folder, chart_path, partial_path;
    const osp_observer *observer;
    bool chart_left_alone;
    double drawn_at_seconds;
    chart chart;
};

// ---- The files

static bool leave_alone(const train_log *self, const char *path, bool *left_alone) {
    if (!*left_alone)
        notify(self->observer, "Something else has written %s, so the run leaves it alone", path);
    return *left_alone = true;
}

static bool write_all(int descriptor, const char *data, size_t bytes) {
    while (bytes) {
        ssize_t written = write(descriptor, data, bytes);
        if (written < 0 && errno != EINTR)
            return false;
        data += written > 0 ? written : 0;
        bytes -= written > 0 ? (size_t)written : 0;
    }
    return true;
}

static bool append(const train_log *self, row_file *file, const void *row, size_t bytes,
                   osp_error *error) {
    if (file->descriptor < 0 && !file->left_alone)
        file->descriptor =
            open(file->path.text,
                 O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | (file->existed ? O_NOFOLLOW : O_EXCL),
                 0666);
    struct stat status;
    if (file->left_alone ||
        (file->descriptor < 0 ? errno == EEXIST || errno == ELOOP
                              : !fstat(file->descriptor, &status) && status.st_size != file->bytes))
        return leave_alone(self, file->path.text, &file->left_alone);
    if (file->descriptor >= 0 && write_all(file->descriptor, row, bytes)) {
        file->bytes += (int64_t)bytes;
        return true;
    }
    error_set_system(error, "cannot write %s", file->path.text);
    // A full disk may have taken half of the row.
    return file->descriptor >= 0 && ftruncate(file->descriptor, file->bytes) &&
           FAIL_WITHIN(error, "its last row is torn");
}

// Not synced: the rows can always draw it again, and a sync would wait behind the spill traffic.
static bool replace_chart(const train_log *self, const buffer *svg, osp_error *error) {
    FILE *file = fopen(self->partial_path.text, "we");
    bool ok = file && fwrite(svg->data, 1, svg->size, file) == svg->size;
    ok = file && !fclose(file) && ok && !rename(self->partial_path.text, self->chart_path.text);
    if (!ok) {
        error_set_system(error, "cannot write %s", self->chart_path.text);
        unlink(self->partial_path.text);
    }
    return ok;
}

static bool draw(train_log *self, bool durably, osp_error *error) {
    log_content there, partial;
    if (!train_log_inspect(self->folder.text, LOG_CHART_FILE, &there, error) ||
        !train_log_inspect(self->folder.text, LOG_PARTIAL_CHART_FILE, &partial, error))
        return false;
    self->drawn_at_seconds = monotonic_seconds();
    if (there == LOG_FOREIGN)
        return leave_alone(self, self->chart_path.text, &self->chart_left_alone);
    if (partial == LOG_FOREIGN)
        return leave_alone(self, self->partial_path.text, &self->chart_left_alone);
    buffer svg = {0};
    chart_write_svg(&self->chart, &svg);
    bool ok =
        buffer_check(&svg, error) &&
        (durably ? file_write(&io_system_calls, self->chart_path.text, svg.data, svg.size, error)
                 : replace_chart(self, &svg, error));
    buffer_free(&svg);
    return ok;
}

static bool draw_if_due(train_log *self, osp_error *error) {
    return monotonic_seconds() < self->drawn_at_seconds + REDRAW_SECONDS ||
           draw(self, false, error);
}

// ---- What follows from a row, whether it is new or one of an earlier run

static void mean_add(mean *self, double value) {
    if (isfinite(value))
        *self = (mean){self->sum + value, self->count + 1};
}

static double mean_of(mean self) {
    return self.count ? self.sum / self.count : NAN;
}

static bool add_events(train_log *self, event_records records, osp_error *error) {
    return !*self->events.path.text ||
           append(self, &self->events, records.data, records.bytes, error);
}

static bool show_step(train_log *self, const osp_logged_step *row, double time,
                      osp_logged_step *line, osp_error *error) {
    const osp_step *step = &row->step;
    line_means *means = &self->line;
    chart_add(&self->chart, &self->chart.loss, step->step, step->loss);
    chart_add(&self->chart, &self->chart.learning_rate, step->step, step->learning_rate);
    mean_add(&means->loss, step->loss);
    mean_add(&means->accuracy, row->mean_token_accuracy);
    mean_add(&means->seconds, step->seconds);
    mean_add(&means->tokens, row->tokens_per_second * step->seconds);
    if (!(self->line_steps && step->step % self->line_steps == 0) &&
        !(self->first_step_is_line && step->step == 1))
        return true;
    *line = *row;
    line->step.loss = mean_of(means->loss);
    line->step.seconds = mean_of(means->seconds);
    line->mean_token_accuracy = mean_of(means->accuracy);
    line->tokens_per_second = mean_of(means->tokens) / line->step.seconds;
    *means = (line_means){0};
    return add_events(self, tensorboard_step(line, time), error);
}

static bool show_evaluation(train_log *self, const osp_evaluation *row, double time,
                            osp_error *error) {
    chart_add(&self->chart, &self->chart.eval_loss, row->step, row->score.loss);
    return add_events(self, tensorboard_evaluation(row, time), error);
}

// ---- Going on from an earlier run

// Reads a file's rows for as long as they are whole, and not past `last_step`.
typedef struct {
    row_file *file;
    FILE *stream; // NULL if there is nothing of ours to read
    int64_t last_step;
    json_object *row; // NULL after the last
    int64_t step;
} row_reader;

static bool read_row(row_reader *self, osp_error *error) {
    char line[LOG_ROW_BYTES];
    osp_error unreadable = {0};
    json_object_put(self->row);
    self->row = NULL;
    if (!self->stream || !self->last_step || !fgets(line, sizeof line, self->stream) ||
        !strchr(line, '\n') || !json_parse(line, strlen(line), &self->row, &unreadable))
        return unreadable.status != OSP_ERROR_SYSTEM || FAIL_MEMORY(error);
    json_object *step = json_object_object_get(self->row, "step");
    self->step = json_object_get_int64(step);
    if (step && self->step >= 0 && self->step <= self->last_step) {
        self->file->bytes += (int64_t)strlen(line);
    } else {
        json_object_put(self->row);
        self->row = NULL;
    }
    return true;
}

static bool reader_open(row_reader *self, const char *folder, const char *name, osp_error *error) {
    log_content content;
    self->file->path = path_join(folder, name);
    if (!train_log_inspect(folder, name, &content, error))
        return false;
    if (content == LOG_FOREIGN)
        return true;
    self->file->existed = (self->stream = fopen(self->file->path.text, "r+e"));
    if (!self->stream)
        return errno == ENOENT || FAIL_SYSTEM(error, "cannot open %s", self->file->path.text);
    return read_row(self, error);
}

// If all has gone well, drops the rows that were not read.
static bool reader_close(row_reader *self, bool ok, osp_error *error) {
    json_object_put(self->row);
    if (!self->stream)
        return ok;
    ok = ok && ((!ferror(self->stream) && !ftruncate(fileno(self->stream), self->file->bytes)) ||
                FAIL_SYSTEM(error, "cannot cut %s back to step %" PRId64, self->file->path.text,
                            self->last_step));
    (void)fclose(self->stream);
    return ok;
}

static double field_of(const row_reader *reader, const char *key) {
    return fields_number_of(json_object_object_get(reader->row, key));
}

// Rows hold no time of day, so `time` goes by their seconds.
static bool recall_step(train_log *self, row_reader *from, double *time, osp_error *error) {
    const osp_logged_step row = {{from->step, field_of(from, "loss"), field_of(from, "grad_norm"),
                                  field_of(from, "learning_rate"),
                                  .seconds = field_of(from, "seconds")},
                                 field_of(from, "mean_token_accuracy"),
                                 field_of(from, "epoch"),
                                 field_of(from, "tokens_per_second")};
    *time += fmax(row.step.seconds, 0);
    return show_step(self, &row, *time, &(osp_logged_step){0}, error) && read_row(from, error);
}

static bool recall_evaluation(train_log *self, row_reader *from, double time, osp_error *error) {
    const osp_evaluation row = {from->step,
                                {.loss = field_of(from, "loss")},
                                .mean_token_accuracy = field_of(from, "mean_token_accuracy")};
    return show_evaluation(self, &row, time, error) && read_row(from, error);
}

static bool recall_rows(train_log *self, const log_setup *setup, osp_error *error) {
    row_reader steps = {&self->steps, .last_step = setup->resumed_step};
    row_reader evals = {&self->evals, .last_step = setup->resumed_step};
    double time = (double)setup->began_at;
    bool ok = reader_open(&steps, setup->folder, LOG_STEPS_FILE, error) &&
              reader_open(&evals, setup->folder, LOG_SCORES_FILE, error);
    while (ok && (steps.row || evals.row))
        ok = steps.row && (!evals.row || steps.step <= evals.step)
                 ? recall_step(self, &steps, &time, error)
                 : recall_evaluation(self, &evals, time, error);
    return reader_close(&evals, reader_close(&steps, ok, error), error);
}

// The file is written again in place, to the same offsets, so a TensorBoard that is running reads
// on from where it was.
static bool begin_events(train_log *self, const log_setup *setup, osp_error *error) {
    row_file *file = &self->events;
    file->path = path_format("%s", setup->events_path);
    if (!folder_make(path_parent(file->path.text).text, error))
        return false;
    file->descriptor = open(file->path.text,
                            O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_NOFOLLOW | O_CLOEXEC, 0666);
    return (file->descriptor >= 0 || FAIL_SYSTEM(error, "cannot write %s", file->path.text)) &&
           add_events(self, tensorboard_header((double)setup->began_at), error);
}

train_log *train_log_open(const log_setup *setup, osp_error *error) {
    train_log *self = calloc(1, sizeof *self);
    if (!self) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    self->steps.descriptor = self->evals.descriptor = self->events.descriptor = -1;
    self->line_steps = setup->line_steps;
    self->first_step_is_line = setup->first_step_is_line;
    self->folder = path_format("%s", setup->folder);
    self->chart_path = path_join(setup->folder, LOG_CHART_FILE);
    self->partial_path = path_join(setup->folder, LOG_PARTIAL_CHART_FILE);
    self->observer = setup->observer;
    self->drawn_at_seconds = -INFINITY;
    if ((!setup->events_path || begin_events(self, setup, error)) &&
        recall_rows(self, setup, error))
        return self;
    train_log_close(self);
    return NULL;
}

static void close_file(const row_file *file) {
    if (file->descriptor >= 0)
        close(file->descriptor);
}

void train_log_close(train_log *self) {
    if (!self)
        return;
    close_file(&self->steps);
    close_file(&self->evals);
    close_file(&self->events);
    free(self);
}

// ---- New rows. log_inspect.c knows them by these keys.

static decimal_text number(double value) {
    return isfinite(value) ? decimal_format(value) : (decimal_text){"null"};
}

static double time_of_day(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

bool train_log_step(train_log *self, const osp_logged_step *row, osp_logged_step *line,
                    osp_error *error) {
    const osp_step *step = &row->step;
    char text[LOG_ROW_BYTES];
    snprintf(text, sizeof text,
             "{\"step\": %" PRId64 ", \"loss\": %s, \"grad_norm\": %s, \"learning_rate\": %s, "
             "\"tokens\": %" PRId64 ", \"mean_token_accuracy\": %s, \"epoch\": %s, "
             "\"seconds\": %s, \"tokens_per_second\": %s%s}\n",
             step->step, number(step->loss).text, number(step->grad_norm).text,
             number(step->learning_rate).text, step->tokens, number(row->mean_token_accuracy).text,
             number(row->epoch).text, number(round(step->seconds * 1e6) / 1e6).text,
             number(round(row->tokens_per_second * 1e3) / 1e3).text,
             step->skipped ? ", \"skipped\": true" : "");
    return append(self, &self->steps, text, strlen(text), error) &&
           show_step(self, row, time_of_day(), line, error) && draw_if_due(self, error);
}

// Scores are few, and the next row may be minutes away, so each is drawn at once.
bool train_log_eval(train_log *self, const osp_evaluation *row, osp_error *error) {
    char text[LOG_ROW_BYTES];
    snprintf(text, sizeof text,
             "{\"step\": %" PRId64 ", \"loss\": %s, \"perplexity\": %s, \"tokens\": %" PRId64
             ", \"mean_token_accuracy\": %s, \"epoch\": %s}\n",
             row->step, number(row->score.loss).text, number(row->score.perplexity).text,
             row->score.tokens, number(row->mean_token_accuracy).text, number(row->epoch).text);
    return append(self, &self->evals, text, strlen(text), error) &&
           show_evaluation(self, row, time_of_day(), error) && draw(self, false, error);
}

static bool sync_rows(const row_file *file, osp_error *error) {
    return file->descriptor < 0 || !fdatasync(file->descriptor) ||
           FAIL_SYSTEM(error, "cannot write %s", file->path.text);
}

static bool sync_events(const row_file *file, osp_error *error) {
    return file->descriptor < 0 ||
           (sync_rows(file, error) &&
            folder_sync(&io_system_calls, path_parent(file->path.text).text, error));
}

bool train_log_sync(train_log *self, osp_error *error) {
    return sync_rows(&self->steps, error) && sync_rows(&self->evals, error) &&
           sync_events(&self->events, error) && draw(self, true, error) &&
           folder_sync(&io_system_calls, self->folder.text, error);
}
