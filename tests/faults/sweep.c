// Fails the first, the second and every later call of each job in turn.
// Usage: check_sweep [STRIDE [JOB [FAULT]]], where a stride of N takes about one call in N.
#include "jobs.h"

#include "base/random.h"
#include "base/sizes.h"
#include "toy.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    const char *name;
    bool (*strikes)(file_call call); // NULL for allocations
    int cause;                       // an errno; 0 cuts a transfer short
    bool lasts;                      // every later call that it can strike fails too
} fault;

static bool any_call(file_call call) {
    (void)call;
    return true;
}

static bool transfers(file_call call) {
    return call.kind == CALL_READ || call.kind == CALL_WRITE || call.kind == CALL_WRITE_AT;
}

static bool waits(file_call call) {
    return transfers(call) || call.kind == CALL_RESERVE;
}

static bool takes_space(file_call call) {
    if (call.kind == CALL_OPEN)
        return call.arguments[2].number & (O_CREAT | (O_TMPFILE & ~O_DIRECTORY));
    return (waits(call) && call.kind != CALL_READ) || call.kind == CALL_MAKE;
}

static const fault all_faults[] = {
    {"error", any_call, EIO, false},          {"dead-disk", any_call, EIO, true},
    {"full-disk", takes_space, ENOSPC, true}, {"short", transfers, 0, false},
    {"interrupted", waits, EINTR, false},     {"allocation", NULL, ENOMEM, false},
    {"no-memory", NULL, ENOMEM, true},
};

typedef struct {
    const fault *what;
    _Atomic int64_t target, count; // of calls, from 1
    _Atomic bool lasts, may_leak;
    const char *struck; // the call's name
    call_kind struck_kind;
} trial;

static bool is_struck(trial *self, const char *name) {
    int64_t call = ++self->count;
    if (call == self->target)
        self->struck = name;
    return call == self->target || (self->lasts && call > self->target);
}

static long strike_file(void *context, file_call call) {
    trial *self = context;
    if (!self->what->strikes || !self->what->strikes(call) || !is_struck(self, call.name))
        return tap_perform(call);
    self->struck_kind = call.kind;
    if (!self->what->cause) {
        call.arguments[2].number = divide_up(call.arguments[2].number, 3);
        return tap_perform(call);
    }
    if (call.kind == CALL_CLOSE)
        tap_perform(call);
    return -self->what->cause;
}

// The name of the function of json-c that holds `code`, "" if it has none, or NULL.
static const char *place_in_json_c(const void *code) {
    Dl_info place;
    if (!dladdr(code, &place) || !strstr(place.dli_fname, "libjson-c"))
        return NULL;
    return place.dli_sname ? place.dli_sname : "";
}

// json-c 0.16 crashes without its parser's copy of a key, goes on without a piece of
// text that it found no memory for, and leaks when it gives up. So it gets that copy, memory stays
// out after a text could not grow, and the heap is not counted.
static bool strike_memory(void *context, const char *name, const void *caller) {
    trial *self = context;
    if (self->what->strikes)
        return false;
    // Memory that runs out inside json-c is tried by the fault that does not last.
    if (self->what->lasts && self->count + 1 == self->target && place_in_json_c(caller))
        self->target++;
    if (!is_struck(self, name))
        return false;
    const char *place = place_in_json_c(caller);
    if (!place)
        return true;
    if (!strcmp(name, "strdup") && !strcmp(place, "json_tokener_parse_ex"))
        return false;
    self->may_leak = true;
    self->lasts = self->lasts || !strcmp(name, "realloc");
    return true;
}

static const char *check_error(const trial *self, const osp_error *error) {
    const char *message = error->message;
    if (!self->what->cause)
        return "a short transfer is no reason to fail";
    // What cannot be seen is taken to be there, and is refused or missed a moment later.
    if (self->struck_kind == CALL_STATUS && !self->lasts)
        return NULL;
    bool named = strstr(message, strerror(self->what->cause)) ||
                 (self->what->cause == ENOMEM &&
                  (strstr(message, "out of memory") || strstr(message, strerror(EAGAIN))));
    return named && error->status == OSP_ERROR_SYSTEM ? NULL : "the error is not the cause's";
}

// Where the removal itself fails, or the sync that it waits for, the next run has to finish it.
static bool could_tidy(const trial *self, const outcome *result, const snapshot *left) {
    if (result->told.done)
        return !self->struck || !snapshot_find(left, OUT "/.export");
    if (self->lasts && snapshot_find(left, OUT "/.export/old/config.json"))
        return false; // an earlier export that cannot be put back is kept
    const char *message = result->error.message;
    return !(self->lasts && self->what->cause == EIO) && !strstr(message, "cannot remove") &&
           !strstr(message, "the folder " OUT ":");
}

static const char *judge(baseline *clean, const trial *self, const outcome *result,
                         const snapshot *left) {
    bool done = result->told.done, tidy = could_tidy(self, result, left);
    if (done && result->output_hash != clean->output_hash)
        return "the output is not the clean run's";
    const char *wrong =
        check_whole(clean, left, &(promises){result->told.saved_step, done && tidy});
    if (!wrong && !done)
        wrong = check_error(self, &result->error);
    if (!wrong && tidy)
        wrong = check_tidy(left);
    return wrong || (done && tidy) ? wrong : check_finishes(clean, left);
}

// An export that was saved elsewhere must be whole. The rest is then judged without it.
static const char *take_rescued(const baseline *clean, const osp_error *failure) {
    static snapshot rescued;
    const char *start = strstr(failure->message, " was saved in ");
    if (!start)
        return NULL;
    start += strlen(" was saved in ");
    path_text folder = path_format("%.*s", (int)strcspn(start, " "), start);
    OK(path_rename(&io_system_calls, folder.text, "rescued", &error));
    snapshot_take(&rescued, "rescued");
    OK(path_remove("rescued", &error));
    const buffer *ours = snapshot_find(&rescued, "rescued/%s", clean->of->weights_name);
    const buffer *right = snapshot_find(&clean->end, OUT "/%s", clean->of->weights_name);
    bool whole = ours && ours->size == right->size &&
                 !memcmp(ours->data, right->data, ours->size) &&
                 snapshot_find(&rescued, "rescued/%s", clean->of->config_name);
    snapshot_clear(&rescued);
    return whole ? NULL : "what was saved elsewhere is not the clean run's export";
}

static const char *run_trial(baseline *clean, trial *self, outcome *result) {
    static snapshot left;
    snapshot_restore(&clean->start);
    result->told = clean->told_at_start;
    const char *wrong = job_run(clean->of, &(tap){self, strike_file, strike_memory}, result);
    const char *badly_rescued = result->told.done ? NULL : take_rescued(clean, &result->error);
    if (badly_rescued)
        return badly_rescued;
    snapshot_take(&left, "work");
    if (!wrong || (wrong == leaked_block && self->may_leak))
        wrong = judge(clean, self, result, &left);
    snapshot_clear(&left);
    return wrong;
}

static int64_t stride = 1;
static const char *only_job, *only_fault;

static int sweep(baseline *clean, const fault *what) {
    int wrongs = 0, runs = 0, errors = 0;
    for (int64_t first = 1;; first += stride, runs++) {
        uint64_t key = random_derive((uint64_t)(what - all_faults), (uint64_t)first);
        trial self = {what, first + (int64_t)(key % (uint64_t)stride), .lasts = what->lasts};
        outcome result = {0};
        const char *wrong = run_trial(clean, &self, &result);
        if (wrong)
            print_error("%s, %s at call %lld (%s): %s [%s]\n", clean->of->name, what->name,
                        (long long)self.target, self.struck ? self.struck : "none", wrong,
                        result.told.done ? "done" : result.error.message);
        wrongs += wrong != NULL;
        errors += !result.told.done;
        if (!self.struck)
            break;
        first += round_down(self.target - first, stride);
    }
    print_message("%s, %s: %d runs, of which %d failed\n", clean->of->name, what->name, runs,
                  errors);
    return wrongs + (what->lasts && runs > 2 && !errors); // then the tap has come loose
}

static void each_run_ends_right_or_says_why(void **state) {
    (void)state;
    static baseline clean;
    int wrongs = 0, sweeps = 0;
    for (const job *const *each = all_jobs; *each; each++) {
        if (only_job && strcmp(only_job, (*each)->name) != 0)
            continue;
        baseline_measure(&clean, *each);
        for (int i = 0; i < COUNT_OF(all_faults); i++)
            if (!only_fault || !strcmp(only_fault, all_faults[i].name)) {
                wrongs += sweep(&clean, &all_faults[i]);
                sweeps++;
            }
        baseline_clear(&clean);
    }
    if (!sweeps)
        fail_msg("there is no such job or fault");
    assert_int_equal(wrongs, 0);
}

int main(int count, char **words) {
    stride = count > 1 ? max64(strtoll(words[1], NULL, 10), 1) : 1;
    only_job = count > 2 ? words[2] : NULL;
    only_fault = count > 3 ? words[3] : NULL;
    const struct CMUnitTest tests[] = {job_test(each_run_ends_right_or_says_why)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
