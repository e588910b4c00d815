// A run's record in its output folder: log.jsonl, eval.jsonl and the chart loss.svg. It holds
// under 256 KiB, however long the run.
#pragma once

#include "base/error.h"

#define LOG_STEPS_FILE "log.jsonl"
#define LOG_SCORES_FILE "eval.jsonl"
#define LOG_CHART_FILE "loss.svg"
#define LOG_PARTIAL_CHART_FILE LOG_CHART_FILE ".partial"

enum { LOG_ROW_BYTES = 512 };

typedef struct train_log train_log;

typedef enum {
    LOG_EMPTY,   // or absent
    LOG_WRITTEN, // by a log, perhaps up to a crash
    LOG_FOREIGN,
} log_content;

// Tells from how a file begins whether a log wrote it. `name` is one of the LOG_*_FILE names.
bool train_log_inspect(const char *folder, const char *name, log_content *content,
                       osp_error *error);

// Keeps the rows of steps up to `resumed_step` (0 for a new run) and drops all that follows them.
// A file that holds anything else, now or later, is left alone. The observer may be NULL.
train_log *train_log_open(const char *folder, int64_t resumed_step, const osp_observer *observer,
                          osp_error *error);
void train_log_close(train_log *self);

// Each appends one whole row, and redraws the chart unless it was drawn a moment ago.
bool train_log_step(train_log *self, const osp_step *step, osp_error *error);
bool train_log_eval(train_log *self, int64_t step, const osp_score *score, osp_error *error);

// Before a checkpoint, and after the last step: makes the rows durable and the chart current.
bool train_log_sync(train_log *self, osp_error *error);
