// drive_rows MODE FOLDER FILE MAX_LENGTH MEMORY_BYTES THREADS prints the rows of FILE as JSON
// Lines. `prompts` encodes them for generation, `stream` for training, and `stored` reads them back
// from a dataset. The facts of a dataset, notices and errors go to standard error.
#include "formats/rows.h"
#include "train/dataset.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static void print_ids(const char *before, const int32_t *ids, int64_t length, const char *after) {
    fputs(before, stdout);
    for (int64_t i = 0; i < length; i++)
        printf(i ? ",%d" : "%d", ids[i]);
    fputs(after, stdout);
}

static bool print_row(void *context, const int32_t *ids, const int32_t *labels, int64_t length,
                      osp_error *error) {
    (void)context, (void)error;
    print_ids("{\"input_ids\":[", ids, length, "],");
    print_ids("\"labels\":[", labels, labels ? length : 0, "]}\n");
    return true;
}

static void print_notice(void *context, const char *text) {
    (void)context;
    fprintf(stderr, "%s\n", text);
}

static void print_prompts(const dataset_source *source, osp_error *error) {
    encoder_worker *worker = encoder_worker_open(source->encoder, error);
    row_reader *reader =
        rows_open(source->rows, TEXT_AS_PROMPTS, source->options, source->memory_bytes, error);
    encoded_row prompt = {0};
    for (input_row row; !error->status && rows_next(reader, &row, error) && row.fields;
         json_object_put(row.fields))
        if (encode_prompt(worker, row.fields, NULL, source->memory_bytes, &prompt, error) ||
            row_blame(&row, error))
            print_row(NULL, BUFFER_ITEMS(&prompt.ids, int32_t), NULL,
                      BUFFER_COUNT(&prompt.ids, int32_t), error);
    encoded_row_free(&prompt);
    rows_close(reader);
    encoder_worker_close(worker);
}

static void print_stored(const dataset_source *source, dataset_facts *facts, osp_error *error) {
    io_queue *queue = io_open(&io_system_calls, NULL, error);
    dataset *rows = dataset_build(source, queue, ".", facts, error);
    int32_t *ids = calloc(2 * (size_t)facts->longest_row + 1, sizeof *ids),
            *labels = ids + facts->longest_row;
    for (int64_t i = 0, length;
         rows && i < facts->rows && dataset_read(rows, i, ids, labels, &length, error); i++)
        print_row(NULL, ids, labels, length, error);
    free(ids);
    dataset_close(rows);
    io_close(queue);
}

int main(int count, char **words) {
    osp_error error = {0};
    tokenizer *vocabulary = NULL;
    if (count != 7 || !tokenizer_load(words[2], INT64_MAX, &vocabulary, &error))
        return fprintf(stderr, "%s\n", error.message), 2;
    dataset_source source = {
        .rows = &(osp_rows){.path = words[3]},
        .encoder = encoder_open(words[2], vocabulary,
                                vocabulary ? tokenizer_describe(vocabulary)->vocabulary_size : 1000,
                                &error),
        .max_length = atoll(words[4]),
        .memory_bytes = atoll(words[5]),
        .threads = pool_open(atoi(words[6]), &error),
        .observer = &(osp_observer){.notice = print_notice},
    };
    dataset_facts facts = {0};
    if (!strcmp(words[1], "prompts"))
        print_prompts(&source, &error);
    else if (!strcmp(words[1], "stored"))
        print_stored(&source, &facts, &error);
    else
        dataset_stream(&source, print_row, NULL, &facts, &error);
    fprintf(stderr,
            "%s\n{\"rows\":%" PRId64 ",\"longest_row\":%" PRId64 ",\"tokens\":%" PRId64
            ",\"targets\":%" PRId64 ",\"hash\":%" PRIu64 ",\"minimum\":%" PRId64 "}\n",
            error.message, facts.rows, facts.longest_row, facts.tokens, facts.targets,
            facts.content_hash, facts.minimum_memory_bytes);
    pool_close(source.threads);
    encoder_close(source.encoder);
    tokenizer_free(vocabulary);
    return error.status != OSP_OK;
}
