// The integers with which n-grams are hashed. transformers stores them beside each table, and goes
// by those even where the config would give others, as it does once a vocabulary has grown.
#include "io/reader.h"
#include "loading/internal.h"

#include <inttypes.h>

// `table` is MODULE.ngram_embedding.weight, and the buffer MODULE.NAME. An export has it again.
static bool read_buffer(model_source *source, weight_files from, const char *table,
                        const char *name, int64_t *values, int count, osp_error *error) {
    stored_name whole;
    snprintf(whole.text, sizeof whole.text, "%.*s%s",
             (int)(strlen(table) - strlen("ngram_embedding.weight")), table, name);
    const stored_tensor *stored =
        source_take(from, (tensor_form){whole.text, DTYPE_I64, 1, 1, .columns = count}, error);
    if (!stored)
        return false;
    io_file *file = source_file_of(source, from, stored);
    const int64_t bytes = tensor_bytes(&stored->form);
    io_reader *reader = io_reader_over(source->io, file, stored->offset, bytes, 16 * KIB, error);
    const bool done = reader && io_reader_read(reader, values, bytes, error);
    io_reader_close(reader);
    return done &&
           kept_add(&source->kept, stored, file, source_exported_name(source, whole.text).text,
                    &source->index_bytes, error);
}

bool loaded_check_ngram_heads(const loaded_model *self, const ngram_hash *hash, osp_error *error) {
    const parameter_shape *table = &self->model.shape.parameters[hash->table];
    for (int head = 0; head < hash->heads; head++)
        if (hash->sizes[head] < 1 || hash->offsets[head] < 0 ||
            hash->offsets[head] > table->rows - hash->sizes[head])
            return FAIL(error, OSP_ERROR_INPUT,
                        "%s: ngram_heads_vocab_sizes and ngram_heads_offsets give head %d %" PRId64
                        " rows from %" PRId64 " on, and %s has %" PRId64,
                        self->source.folder.text, head, hash->sizes[head], hash->offsets[head],
                        table->name, table->rows);
    return true;
}

bool loaded_read_ngram_hashes(loaded_model *self, weight_files from, osp_error *error) {
    architecture *shape = &self->model.shape;
    model_source *source = &self->source;
    for (int i = 0; i < NGRAM_TABLE_LIMIT && shape->embedding.ngrams[i].heads; i++) {
        ngram_hash *hash = &shape->embedding.ngrams[i];
        const char *table = shape->parameters[hash->table].name;
        if (!read_buffer(source, from, table, "layer_multipliers", hash->multipliers, hash->longest,
                         error) ||
            !read_buffer(source, from, table, "ngram_heads_vocab_sizes", hash->sizes, hash->heads,
                         error) ||
            !read_buffer(source, from, table, "ngram_heads_offsets", hash->offsets, hash->heads,
                         error) ||
            !loaded_check_ngram_heads(self, hash, error))
            return false;
    }
    return true;
}
