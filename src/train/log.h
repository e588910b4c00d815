// A run's record in its output folder: log.jsonl and eval.jsonl, and from their rows the chart
// loss.svg and TensorBoard's events.
#pragma once

#include "base/error.h"

#define LOG_STEPS_FILE "log.jsonl"
#define LOG_SCORES_FILE "eval.jsonl"
#define LOG_CHART_FILE "loss.svg"
#define LOG_PARTIAL_CHART_FILE LOG_CHART_FILE ".partial"

enum { LOG_ROW_BYTES = 512, LOG_MEMORY_BYTES = 256 << 10 }; // however long the run

typedef struct train_log train_log;

typedef enum {
    LOG_EMPTY,   // or absent
    LOG_WRITTEN, // by a log, perhaps up to a crash
    LOG_FOREIGN,
} log_content;

// Tells from how a file begins whether a log wrote it. `name` is one of the LOG_*_FILE names.
bool train_log_inspect(const char *folder, const char *name, log_content *content,
                       osp_error *error);

typedef struct {
    const char *folder;
    int64_t resumed_step; // 0 for a new run
    // A line sums up the steps since the last, for the screen and for TensorBoard.
    int64_t line_steps; // 0 for no lines
    bool first_step_is_line;
    const char *events_path;      // NULL without TensorBoard
    int64_t began_at;             // in seconds since 1970
    const osp_observer *observer; // may be NULL
} log_setup;

// Keeps the rows of steps up to `resumed_step`, drops all that follows them, and writes the events
// anew from those kept. A file of rows that holds anything else, now or later, is left alone.
train_log *train_log_open(const log_setup *setup, osp_error *error);
void train_log_close(train_log *self);

// Each appends one whole row. A step redraws the chart unless it was drawn a moment ago, and sets
// `line` only if it ends one.
bool train_log_step(train_log *self, const osp_logged_step *row, osp_logged_step *line,
                    osp_error *error);
bool train_log_eval(train_log *self, const osp_evaluation *row, osp_error *error);

// Before a checkpoint, and after the last step: makes the rows durable and the chart current.
bool train_log_sync(train_log *self, osp_error *error);
