// A random Llama or mixture with dropout, and random rows, for tests of the whole engine. Any
// failure of theirs fails the test.
#pragma once

#include "base/number.h"
#include "io/files.h"
#include "unit.h"

int toy_leave(void **state);
#define toy_test(test) cmocka_unit_test_setup_teardown(test, make_scratch_folder, toy_leave)

// Enters `folder`, and writes "model" and two DeepSpeed configs: "offload.json", which puts all
// state on disk, and "resident.json".
void toy_make(const char *folder, int width, int vocabulary, dtype type);
// Each replaces the config and the weights in "model". The mixture has latent attention, and a
// tensor for each matrix of each expert.
void toy_write_llama(int width, int vocabulary, dtype type);
void toy_write_mixture(int width, int vocabulary, dtype type);
// A mixture in Q8_0, with a tokenizer and a template.
void toy_write_gguf(const char *path);
// `options` are "name=value" words. That of "model" takes the place of the folder.
osp_engine *toy_try_open(const char *options, const osp_observer *observer, const io_calls *calls,
                         osp_error *error);
osp_engine *toy_open(const char *options);

typedef struct {
    osp_rows rows;
    int seed, left;
    char text[256];
} toy_rows;

const osp_rows *toy_rows_begin(toy_rows *self, int seed, int count);
#define TOY_ROWS(seed, count) toy_rows_begin(&(toy_rows){0}, seed, count)
