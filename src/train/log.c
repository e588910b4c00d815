#include "train/log.h"

#include "base/decimal.h"
#include "base/fields.h"
#include "base/observer.h"
#include "io/files.h"
#include "train/chart.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { REDRAW_SECONDS = 3 };

typedef struct {
    path_text path;
    int descriptor;  // -1 until the first row
    int64_t bytes;   // of whole rows
    bool existed;    // when the log was opened
    bool left_alone; // since something else has written there
} row_file;

struct train_log {
    row_file steps, evals;
    path_text folder, chart_path, partial_path;
    const osp_observer *observer;
    bool chart_left_alone;
    double drawn_at_seconds;
    chart chart;
};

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

static bool append_row(const train_log *self, row_file *file, const char *row, osp_error *error) {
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
    if (file->descriptor >= 0 && write_all(file->descriptor, row, strlen(row))) {
        file->bytes += (int64_t)strlen(row);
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

static double field_of(json_object *row, const char *key) {
    return fields_number_of(json_object_object_get(row, key));
}

// Charts a row of an earlier run. False if it is torn, or later than `last_step`.
static bool recall_row(train_log *self, const row_file *file, const char *line, int64_t last_step,
                       osp_error *unreadable) {
    json_object *row;
    if (!strchr(line, '\n') || !json_parse(line, strlen(line), &row, unreadable))
        return false;
    int64_t step = json_object_get_int64(json_object_object_get(row, "step"));
    bool kept = step >= 1 && step <= last_step;
    chart *lines = &self->chart;
    if (kept && file == &self->evals) {
        chart_add(lines, &lines->eval_loss, step, field_of(row, "loss"));
    } else if (kept) {
        chart_add(lines, &lines->loss, step, field_of(row, "loss"));
        chart_add(lines, &lines->learning_rate, step, field_of(row, "learning_rate"));
    }
    json_object_put(row);
    return kept;
}

static bool cut_back(train_log *self, row_file *file, const char *name, int64_t last_step,
                     osp_error *error) {
    log_content content;
    file->path = path_join(self->folder.text, name);
    if (!train_log_inspect(self->folder.text, name, &content, error))
        return false;
    if (content == LOG_FOREIGN)
        return true;
    FILE *stream = fopen(file->path.text, "r+e");
    file->existed = stream;
    if (!stream)
        return errno == ENOENT || FAIL_SYSTEM(error, "cannot open %s", file->path.text);
    char line[LOG_ROW_BYTES];
    osp_error unreadable = {0};
    while (fgets(line, sizeof line, stream) && recall_row(self, file, line, last_step, &unreadable))
        file->bytes += (int64_t)strlen(line);
    bool ok = unreadable.status != OSP_ERROR_SYSTEM || FAIL_MEMORY(error);
    if (ok)
        ok = (!ferror(stream) && !ftruncate(fileno(stream), file->bytes)) ||
             FAIL_SYSTEM(error, "cannot cut %s back to step %" PRId64, file->path.text, last_step);
    fclose(stream);
    return ok;
}

train_log *train_log_open(const char *folder, int64_t resumed_step, const osp_observer *observer,
                          osp_error *error) {
    train_log *self = calloc(1, sizeof *self);
    if (!self) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    self->steps.descriptor = self->evals.descriptor = -1;
    self->folder = path_format("%s", folder);
    self->chart_path = path_join(folder, LOG_CHART_FILE);
    self->partial_path = path_join(folder, LOG_PARTIAL_CHART_FILE);
    self->observer = observer;
    self->drawn_at_seconds = -INFINITY;
    if (cut_back(self, &self->steps, LOG_STEPS_FILE, resumed_step, error) &&
        cut_back(self, &self->evals, LOG_SCORES_FILE, resumed_step, error))
        return self;
    train_log_close(self);
    return NULL;
}

void train_log_close(train_log *self) {
    if (!self)
        return;
    if (self->steps.descriptor >= 0)
        close(self->steps.descriptor);
    if (self->evals.descriptor >= 0)
        close(self->evals.descriptor);
    free(self);
}

static decimal_text number(double value) {
    return isfinite(value) ? decimal_format(value) : (decimal_text){"null"};
}

bool train_log_step(train_log *self, const osp_step *step, osp_error *error) {
    char row[LOG_ROW_BYTES];
    snprintf(row, sizeof row,
             "{\"step\": %" PRId64 ", \"loss\": %s, \"grad_norm\": %s, \"learning_rate\": %s, "
             "\"tokens\": %" PRId64 ", \"seconds\": %s%s}\n",
             step->step, number(step->loss).text, number(step->grad_norm).text,
             number(step->learning_rate).text, step->tokens,
             number(round(step->seconds * 1e6) / 1e6).text,
             step->skipped ? ", \"skipped\": true" : "");
    chart_add(&self->chart, &self->chart.loss, step->step, step->loss);
    chart_add(&self->chart, &self->chart.learning_rate, step->step, step->learning_rate);
    return append_row(self, &self->steps, row, error) && draw_if_due(self, error);
}

bool train_log_eval(train_log *self, int64_t step, const osp_score *score, osp_error *error) {
    char row[LOG_ROW_BYTES];
    snprintf(row, sizeof row,
             "{\"step\": %" PRId64 ", \"loss\": %s, \"perplexity\": %s, \"tokens\": %" PRId64 "}\n",
             step, number(score->loss).text, number(score->perplexity).text, score->tokens);
    chart_add(&self->chart, &self->chart.eval_loss, step, score->loss);
    return append_row(self, &self->evals, row, error) && draw_if_due(self, error);
}

static bool sync_rows(const row_file *file, osp_error *error) {
    return file->descriptor < 0 || !fdatasync(file->descriptor) ||
           FAIL_SYSTEM(error, "cannot write %s", file->path.text);
}

bool train_log_sync(train_log *self, osp_error *error) {
    return sync_rows(&self->steps, error) && sync_rows(&self->evals, error) &&
           draw(self, true, error) && folder_sync(&io_system_calls, self->folder.text, error);
}
