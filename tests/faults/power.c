// Cuts the power after each change that a job makes, and loses some of what was not synced.
// Usage: check_power [STRIDE]. All that is left is looked at; from one in STRIDE the job is rerun.
#include "jobs.h"
#include "journal.h"

#include "base/random.h"
#include "base/sizes.h"
#include "toy.h"

#include <pthread.h>
#include <stdlib.h>

enum { RANDOM_LOSSES = 6 };

static struct {
    baseline clean;
    journal changes;
    outcome result;
    promises told[MOST_CHANGES + 1]; // by the time that so many changes had been made
    pthread_mutex_t lock;            // between the job's threads
} run = {.lock = PTHREAD_MUTEX_INITIALIZER};

static long record_call(void *context, file_call call) {
    (void)context;
    pthread_mutex_lock(&run.lock);
    run.told[run.changes.count] = run.result.told;
    long result = journal_perform(&run.changes, call);
    pthread_mutex_unlock(&run.lock);
    return result;
}

static void record(const job *of) {
    static snapshot left;
    baseline_measure(&run.clean, of);
    journal_begin(&run.changes, &run.clean.start);
    run.result = (outcome){.told = run.clean.told_at_start};
    job_run(of, &(tap){.file = record_call}, &run.result);
    assert_true(run.result.told.done);
    run.told[run.changes.count] = run.result.told;
    bool all[MOST_CHANGES];
    journal_replay(&run.changes, run.changes.count, memset(all, true, sizeof all), &left);
    assert_int_equal(snapshot_hash(&left), snapshot_hash(&run.clean.end)); // it missed nothing
    snapshot_clear(&left);
}

// Of the changes at risk, each alone is kept, then each alone is lost, then none and all are kept,
// and then some at random. Returns false after the last way.
static bool choose_kept(int cut, int way, bool *kept) {
    int at_risk = 0, index = 0;
    journal_find_safe(&run.changes, cut, kept);
    for (int i = 0; i < cut; i++)
        at_risk += !kept[i];
    for (int i = 0; i < cut; i++) {
        if (kept[i])
            continue;
        if (way <= at_risk)
            kept[i] = index++ == way;
        else if (way <= 2 * at_risk + 1)
            kept[i] = index++ != way - at_risk - 1;
        else
            kept[i] = random_derive(random_derive((uint64_t)cut, (uint64_t)way), (uint64_t)i) & 1;
    }
    return way <= 2 * at_risk + 1 + RANDOM_LOSSES;
}

// Returns how many of the folders that may be left at a cut are wrong. No stride: reruns nothing.
static int check_cut(int cut, int64_t stride, int *folders) {
    static snapshot left;
    bool kept[MOST_CHANGES];
    int wrongs = 0;
    for (int way = 0; !wrongs && choose_kept(cut, way, kept); way++, ++*folders) {
        journal_replay(&run.changes, cut, kept, &left);
        const char *wrong = check_whole(&run.clean, &left, &run.told[cut]);
        if (!wrong && stride && snapshot_hash(&left) % (uint64_t)stride == 0)
            wrong = check_finishes(&run.clean, &left);
        if (wrong && stride)
            print_error("%s, cut after change %d (to %s), way %d: %s\n", run.clean.of->name, cut,
                        run.changes.changes[cut - 1].name, way, wrong);
        wrongs += wrong != NULL;
    }
    snapshot_clear(&left);
    return wrongs;
}

static int64_t rerun_stride = 1;

static void any_cut_leaves_what_was_promised(void **state) {
    (void)state;
    int wrongs = 0;
    for (const job *const *each = all_jobs; *each; each++) {
        int folders = 0;
        record(*each);
        for (int cut = run.changes.first; cut <= run.changes.count; cut++)
            wrongs += check_cut(cut, rerun_stride, &folders);
        print_message("%s: %d cuts, %d folders, %d reruns\n", (*each)->name,
                      run.changes.count - run.changes.first, folders,
                      (int)BUFFER_COUNT(&run.clean.finished_from, uint64_t));
        baseline_clear(&run.clean);
    }
    assert_int_equal(wrongs, 0);
}

// A sync becomes a change that does nothing.
static bool is_missed(const char *name) {
    static change recorded[MOST_CHANGES];
    journal *changes = &run.changes;
    memcpy(recorded, changes->changes, sizeof recorded);
    int cut = changes->count + 1, wrongs = 0;
    for (int i = changes->count - 1; i >= 0; i--)
        if (recorded[i].kind == CHANGE_SYNC && !strcmp(recorded[i].name, name))
            changes->changes[cut = i].kind = CHANGE_GROW;
    while (!wrongs && cut <= changes->count)
        wrongs = check_cut(cut++, 0, &(int){0});
    memcpy(changes->changes, recorded, sizeof recorded);
    return wrongs;
}

static void a_removed_sync_is_noticed(void **state) {
    (void)state;
    static const char *const names[] = {"work",
                                        "runs",
                                        "out",
                                        "log.jsonl",
                                        "loss.svg.partial",
                                        "checkpoint-1.partial",
                                        "master.safetensors",
                                        "optimizer.safetensors",
                                        "state.json.partial",
                                        "checksums.xxh128.partial",
                                        "model.safetensors",
                                        "tokenizer.json.partial",
                                        "config.json.partial"};
    record(all_jobs[0]);
    for (int i = 0; i < COUNT_OF(names); i++)
        if (!is_missed(names[i]))
            fail_msg("nothing goes wrong if %s is never synced", names[i]);
    baseline_clear(&run.clean);
}

int main(int count, char **words) {
    rerun_stride = count > 1 ? max64(strtoll(words[1], NULL, 10), 1) : 1;
    const struct CMUnitTest tests[] = {
        job_test(any_cut_leaves_what_was_promised),
        job_test(a_removed_sync_is_noticed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
