#include "display.h"

#include "characters.h"
#include "clock.h"
#include "linux.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BAR_COLUMNS = 16, REDRAWS_A_SECOND = 10, LOG_PERIOD_SECONDS = 30 };

typedef struct {
    char text[200];
} line;

#define APPEND(to, ...)                                                                            \
    snprintf((to)->text + strlen((to)->text), sizeof(to)->text - strlen((to)->text), __VA_ARGS__)

void display_init(display *self) {
    const char *kind = getenv("TERM");
    *self = (display){.terminal = isatty(STDERR_FILENO) && !(kind && !strcmp(kind, "dumb"))};
    setvbuf(stderr, NULL, _IOLBF, BUFSIZ);
}

void display_clear(display *self) {
    if (self->bar_drawn) {
        fputs("\r\033[K", stderr);
        fflush(stderr);
    }
    self->bar_drawn = false;
}

void display_say(display *self, const char *prefix, const char *text) {
    display_clear(self);
    if (self->bar_held)
        fputc('\n', stderr);
    fputs(prefix, stderr);
    const size_t bytes = strlen(text);
    write_visibly(stderr, text, bytes - (bytes && text[bytes - 1] == '\n'));
    fputc('\n', stderr);
}

static void append_bar(line *to, const osp_progress *progress) {
    APPEND(to, " [");
    for (int64_t i = 1; i <= BAR_COLUMNS; i++)
        APPEND(to, "%c", progress->done * BAR_COLUMNS >= i * progress->total ? '#' : '.');
    APPEND(to, "]");
}

static void append_count(line *to, const osp_progress *progress) {
    const bool bytes = !strcmp(progress->unit, "bytes");
    const int shift = bytes ? 20 : 0;
    APPEND(to, " %" PRId64, progress->done >> shift);
    if (progress->total)
        APPEND(to, "/%" PRId64, progress->total >> shift);
    APPEND(to, " %s", bytes ? "MiB" : progress->unit);
}

static void append_pace(line *to, const display *self, const osp_progress *progress,
                        double seconds) {
    const double done = (double)(progress->done - self->start.done);
    const double speed = (double)(progress->tokens - self->start.tokens) / seconds;
    if (speed > 0)
        APPEND(to, ", %.*f tokens/s", speed < 10 ? 2 : 0, speed);
    if (done <= 0 || progress->done >= progress->total)
        return;
    const int64_t left = (int64_t)((double)(progress->total - progress->done) * seconds / done) + 1;
    if (left < 3600)
        APPEND(to, ", %" PRId64 "m%02" PRId64 "s left", left / 60, left % 60);
    else
        APPEND(to, ", %" PRId64 "h%02" PRId64 "m left", left / 3600, left / 60 % 60);
}

static void draw(display *self, const line *status) {
    const int columns = terminal_columns(STDERR_FILENO);
    fprintf(stderr, "\r%.*s\033[K", columns ? columns - 1 : 79, status->text);
    fflush(stderr);
    self->bar_drawn = true;
}

static void on_progress(void *context, const osp_progress *progress) {
    display *self = context;
    const double now = clock_seconds();
    const bool training = !strcmp(progress->unit, "steps");
    const bool fresh =
        strcmp(self->activity, progress->activity) || progress->done < self->start.done;
    if (fresh) {
        snprintf(self->activity, sizeof self->activity, "%s", progress->activity);
        self->start.seconds = self->shown_at_seconds = now;
        self->start.done = progress->done;
        self->start.tokens = progress->tokens;
    }
    if (training)
        self->total_steps = progress->total;
    const double waited = now - self->shown_at_seconds;
    if (self->terminal ? self->bar_held || (!fresh && waited * REDRAWS_A_SECOND < 1)
                       : waited < LOG_PERIOD_SECONDS)
        return;
    self->shown_at_seconds = now;

    line status = {""};
    APPEND(&status, "%s", progress->activity);
    if (self->terminal && progress->total)
        append_bar(&status, progress);
    append_count(&status, progress);
    if (training && self->step.step)
        APPEND(&status, ", loss %.3f", self->step.loss);
    if (now > self->start.seconds)
        append_pace(&status, self, progress, now - self->start.seconds);
    if (self->terminal)
        draw(self, &status);
    else
        display_say(self, "", status.text);
}

static void say_step(display *self, const osp_logged_step *logged) {
    const osp_step *step = &logged->step;
    line status = {""};
    APPEND(&status, "step %" PRId64 "/%" PRId64, step->step, self->total_steps);
    APPEND(&status, ": loss %.4f, gradient norm %.3g, learning rate %.3g, %.1f s", step->loss,
           step->grad_norm, step->learning_rate, step->seconds);
    APPEND(&status, ", accuracy %.3f, epoch %.2f, %.*f tokens/s%s", logged->mean_token_accuracy,
           logged->epoch, logged->tokens_per_second < 10 ? 2 : 0, logged->tokens_per_second,
           step->skipped ? ", skipped" : "");
    display_say(self, "", status.text);
    self->shown_at_seconds = clock_seconds();
}

static void on_step(void *context, const osp_step *step) {
    ((display *)context)->step = *step;
}

static void say_if_skipped(void *context, const osp_logged_step *logged) {
    if (logged->step.skipped)
        say_step(context, logged);
}

static void on_log(void *context, const osp_logged_step *logged) {
    display *self = context;
    if (!self->terminal && !logged->step.skipped)
        say_step(self, logged);
}

static void on_notice(void *context, const char *text) {
    display_say(context, "", text);
}

osp_observer display_observer(display *self) {
    return (osp_observer){
        .context = self, .notice = on_notice, .progress = on_progress, .step = on_step};
}

osp_callbacks display_callbacks(display *self) {
    return (osp_callbacks){.context = self, .step = say_if_skipped, .log = on_log};
}
