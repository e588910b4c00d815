#include "train/checkpoint.h"

#include "base/sizes.h"
#include "formats/safetensors_writer.h"
#include "formats/weights.h"
#include "io/disk.h"
#include "io/reader.h"
#include "train/checkpoint_state.h"

#include <errno.h>
#include <stdlib.h>
#include <xxhash.h>

enum { FILE_VALUES, FILE_MOMENTS, FILE_STATE, FILE_COUNT };
static const char *const file_names[FILE_COUNT] = {CHECKPOINT_VALUES_FILE, "optimizer.safetensors",
                                                   RUN_STATE_FILE};

// One tensor of a checkpoint.
typedef struct {
    char name[PARAMETER_NAME_BYTES + 16];
    tensor_form form;
    row_transfer rows;
} entry;

static bool has_files(const run_state *run) {
    return !comm_rank(run->model->comm);
}

static parameter_part last_part(const model *owner, const parameter *target) {
    return (parameter_part)model_moment_tensors(owner, target);
}

static entry *describe(entry *self, const model *owner, parameter *target, parameter_part part) {
    static const char *const suffixes[] = {"", ".exp_avg", ".exp_avg_sq"};
    const parameter_shape *shape = &target->shape;
    bool packed = part != PART_VALUE && last_part(owner, target) == PART_FIRST_MOMENT;
    snprintf(self->name, sizeof self->name, "%s%s", shape->name,
             packed ? ".moments_8bit" : suffixes[part]);
    self->form =
        (tensor_form){self->name, packed ? DTYPE_U16 : DTYPE_F32, shape->vector ? 1 : 2,
                      shape->rows, .columns = round_up(shape->columns, packed ? PACKED_BLOCK : 1)};
    self->rows = (row_transfer){.target = target,
                                .part = part,
                                .type = packed ? DTYPE_BF16 : DTYPE_F32,
                                .rows = shape->rows};
    return self;
}

static int file_of(parameter_part part) {
    return part == PART_VALUE ? FILE_VALUES : FILE_MOMENTS;
}

static int64_t tensor_bytes_in(const model *trained, int file) {
    int64_t bytes = 0;
    for (int i = 0; i < trained->parameter_count; i++) {
        parameter *each = &trained->parameters[i];
        for (parameter_part part = PART_VALUE; each->trainable && part <= last_part(trained, each);
             part++)
            if (file_of(part) == file)
                bytes += tensor_bytes(&describe(&(entry){0}, trained, each, part)->form);
    }
    return bytes;
}

int64_t checkpoint_bytes(const model *trained) {
    return MIB + tensor_bytes_in(trained, FILE_VALUES) + tensor_bytes_in(trained, FILE_MOMENTS);
}

bool checkpoint_check_size(const model *trained, const char *folder, osp_error *error) {
    for (int file = FILE_VALUES; file <= FILE_MOMENTS; file++)
        if (!file_check_size(path_join(folder, file_names[file]).text,
                             IO_ALIGNMENT + tensor_bytes_in(trained, file), error))
            return false;
    return true;
}

static bool hash_rows(void *context, int64_t first_row, matrix rows, osp_error *error) {
    uint64_t *hash = context;
    (void)first_row, (void)error;
    *hash = XXH3_64bits_withSeed(rows.data, (size_t)(rows.rows * rows.stride_bytes), *hash);
    return true;
}

// Whether model_read can give what the model's files hold, in this placement.
static bool has_source_at_hand(const parameter *self) {
    return self->source.tiles || tensor_is_coded(&self->source);
}

// A checkpoint leaves out what the model's files hold, so it remembers a sample: the first row of
// each such parameter.
static bool fingerprint_frozen(model *trained, const bool *saved, uint64_t *hash,
                               osp_error *error) {
    bool done = true;
    *hash = 0;
    for (int i = 0; done && i < trained->parameter_count; i++) {
        parameter *each = &trained->parameters[i];
        bool has_value = each->has_value;
        if ((saved ? saved[i] : has_value) || !has_source_at_hand(each))
            continue;
        each->has_value = false;
        done = model_read(
            trained, &(row_transfer){each, PART_VALUE, DTYPE_F32, 0, 1, hash_rows, hash}, error);
        each->has_value = has_value;
    }
    return done;
}

// ---- Saving

static bool append_rows(void *context, int64_t first_row, matrix rows, osp_error *error) {
    (void)first_row;
    return safetensors_writer_append(context, rows.data, rows.rows * rows.stride_bytes, error);
}

static bool write_entries(const run_state *run, const char *path, entry *entries,
                          tensor_form *forms, int count, checksum *sum, osp_error *error) {
    safetensors_writer *writer = NULL;
    bool done = !has_files(run) || (writer = safetensors_writer_open(run->queue, path, forms, count,
                                                                     run->buffer_bytes, error));
    for (int i = 0; done && i < count; i++) {
        entries[i].rows.handle = append_rows;
        entries[i].rows.context = writer;
        done = model_read(run->model, &entries[i].rows, error);
    }
    done = done && (!writer || safetensors_writer_finish(writer, sum, error));
    if (writer)
        safetensors_writer_close(writer);
    return done;
}

static bool save_tensors(const run_state *run, const char *folder, int file, checksum *sum,
                         osp_error *error) {
    size_t most = 2 * (size_t)run->model->parameter_count;
    entry *entries = calloc(most, sizeof *entries);
    tensor_form *forms = calloc(most, sizeof *forms);
    bool done = (entries && forms) || FAIL_MEMORY(error);
    int count = 0;
    for (int i = 0; done && i < run->model->parameter_count; i++) {
        parameter *each = &run->model->parameters[i];
        for (parameter_part part = PART_VALUE; part <= last_part(run->model, each); part++) {
            bool exists = part == PART_VALUE ? each->has_value : each->has_moments;
            if (exists && file_of(part) == file) {
                forms[count] = describe(&entries[count], run->model, each, part)->form;
                count++;
            }
        }
    }
    done = done && write_entries(run, path_join(folder, file_names[file]).text, entries, forms,
                                 count, sum, error);
    free(entries);
    free(forms);
    return done;
}

static bool write_files(const run_state *run, const char *folder, osp_error *error) {
    checksum sums[FILE_COUNT];
    uint64_t frozen;
    buffer text = {0};
    bool done = model_flush(run->model, error) &&
                save_tensors(run, folder, FILE_VALUES, &sums[FILE_VALUES], error) &&
                save_tensors(run, folder, FILE_MOMENTS, &sums[FILE_MOMENTS], error) &&
                fingerprint_frozen(run->model, NULL, &frozen, error) &&
                run_state_format(run, frozen, &text, error) &&
                (!has_files(run) || file_write(io_queue_calls(run->queue),
                                               path_join(folder, file_names[FILE_STATE]).text,
                                               text.data, text.size, error));
    if (done && has_files(run)) {
        sums[FILE_STATE] = checksum_of_text(&text);
        buffer_truncate(&text, 0);
        for (int file = 0; file < FILE_COUNT; file++)
            buffer_format(&text, "%s  %s\n", sums[file].text, file_names[file]);
        done = buffer_check(&text, error) &&
               file_write(io_queue_calls(run->queue), path_join(folder, CHECKPOINT_SUMS_FILE).text,
                          text.data, text.size, error);
    }
    buffer_free(&text);
    return done;
}

static bool is_own_name(const char *name) {
    for (int file = 0; file < FILE_COUNT; file++)
        if (!strcmp(name, file_names[file]))
            return true;
    return !strcmp(name, CHECKPOINT_SUMS_FILE) || !strcmp(name, CHECKPOINT_SUMS_FILE ".partial") ||
           !strcmp(name, RUN_STATE_FILE ".partial");
}

bool checkpoint_find_stranger(const char *folder, path_text *stranger, osp_error *error) {
    *stranger->text = 0;
    path_kind kind;
    if (!path_find_kind(folder, &kind, error))
        return false;
    if (kind == PATH_ABSENT)
        return true;
    if (kind != PATH_FOLDER && !path_is_folder(folder)) {
        *stranger = path_format("%s", folder);
        return true;
    }
    buffer names = {0};
    bool listed = folder_list(folder, &names, error);
    FOR_EACH_NAME(name, &names) {
        path_text path = path_join(folder, name);
        if (!*stranger->text && (!is_own_name(name) || path_is_folder(path.text)))
            *stranger = path;
    }
    buffer_free(&names);
    return listed;
}

static bool holds_only_ours(const char *folder, osp_status otherwise, osp_error *error) {
    path_text stranger;
    return checkpoint_find_stranger(folder, &stranger, error) &&
           (!*stranger.text ||
            FAIL(error, otherwise,
                 "%s is no part of an Overspill checkpoint; choose another folder", stranger.text));
}

bool checkpoint_check_replaceable(const run_state *run, const char *folder, osp_error *error) {
    if (!has_files(run) || path_exists(path_join(folder, CHECKPOINT_SUMS_FILE).text))
        return true;
    for (int file = 0; file < FILE_COUNT; file++) {
        path_text path = path_join(folder, file_names[file]);
        if (path_exists(path.text))
            return path_check(path.text, error) &&
                   FAIL(error, OSP_ERROR_USAGE,
                        "%s is no part of a whole Overspill checkpoint; choose another folder",
                        path.text);
    }
    return true;
}

bool checkpoint_save(const run_state *run, const char *folder, osp_error *error) {
    path_text partial = path_with_suffix(folder, CHECKPOINT_PARTIAL);
    if (!has_files(run))
        return write_files(run, partial.text, error);
    if (!holds_only_ours(folder, OSP_ERROR_USAGE, error) ||
        !holds_only_ours(path_with_suffix(folder, CHECKPOINT_ASIDE).text, OSP_ERROR_USAGE, error) ||
        !holds_only_ours(partial.text, OSP_ERROR_USAGE, error) ||
        !path_remove(partial.text, error) ||
        !disk_require(partial.text, checkpoint_bytes(run->model), "a checkpoint", error))
        return false;
    if (folder_make(partial.text, error) && write_files(run, partial.text, error) &&
        folder_publish(io_queue_calls(run->queue), partial.text, folder, error))
        return true;
    path_remove(partial.text, &(osp_error){0});
    return false;
}

// ---- Loading

// Checks the checksums of the files from `first` to `last`, smallest first.
static bool verify_files(const run_state *run, const char *folder, int first, int last,
                         osp_error *error) {
    path_text path = path_join(folder, CHECKPOINT_SUMS_FILE);
    FILE *list = fopen(path.text, "re");
    if (!list && errno != ENOENT)
        return FAIL_SYSTEM(error, "cannot open %s", path.text);
    if (!list) // Trainer's folders have the same names, and must not be pruned as damaged ones
        return holds_only_ours(folder, OSP_ERROR_UNSUPPORTED, error) &&
               FAIL(error, OSP_ERROR_INPUT, "%s is missing", path.text);
    bool whole = true;
    for (int file = last; whole && file >= first; file--) {
        char line[128], ending[64];
        checksum sum = {0};
        snprintf(ending, sizeof ending, "  %s\n", file_names[file]);
        bool rewound = !fseek(list, 0, SEEK_SET);
        while (rewound && fgets(line, sizeof line, list))
            if (strlen(line) >= sizeof sum.text && !strcmp(line + sizeof sum.text - 1, ending))
                memcpy(sum.text, line, sizeof sum.text - 1);
        whole = !rewound || ferror(list) ? FAIL_SYSTEM(error, "cannot read %s", path.text)
                : *sum.text ? checksum_verify(run->queue, path_join(folder, file_names[file]).text,
                                              sum.text, run->buffer_bytes, error)
                            : FAIL(error, OSP_ERROR_INPUT, "%s is damaged", path.text);
    }
    (void)fclose(list);
    return whole || FAIL_WITHIN(error, "checking " CHECKPOINT_SUMS_FILE);
}

bool checkpoint_verify(const run_state *run, const char *folder, osp_error *error) {
    return verify_files(run, folder, FILE_VALUES, FILE_STATE, error);
}

bool checkpoint_verify_state(const run_state *run, const char *folder, osp_error *error) {
    return verify_files(run, folder, FILE_STATE, FILE_STATE, error);
}

bool checkpoint_verify_values(const run_state *run, const char *folder, osp_error *error) {
    return verify_files(run, folder, FILE_VALUES, FILE_VALUES, error);
}

// For each parameter, whether the checkpoint holds its value. Rank 0 has the file.
static bool *list_values(model *trained, const weights *values, osp_error *error) {
    bool *saved = calloc((size_t)trained->parameter_count, sizeof *saved);
    for (int i = 0; saved && values && i < trained->parameter_count; i++)
        saved[i] = weights_has(values, trained->parameters[i].shape.name);
    if ((saved || FAIL_MEMORY(error)) &&
        comm_share(trained->comm, "what a checkpoint holds", saved,
                   trained->parameter_count * (int64_t)sizeof *saved, error))
        return saved;
    free(saved);
    return NULL;
}

bool checkpoint_make_room(model *trained, const char *folder, osp_error *error) {
    weights *values = NULL;
    if (!comm_rank(trained->comm) &&
        !(values = weights_open_file(path_join(folder, file_names[FILE_VALUES]).text, error)))
        return false;
    bool *saved = list_values(trained, values, error), listed = saved;
    for (int i = 0; listed && i < trained->parameter_count; i++)
        if (saved[i])
            model_make_room(trained, &trained->parameters[i], trained->parameters[i].trainable);
    weights_close(values);
    free(saved);
    return listed;
}

bool checkpoint_read_state(const run_state *run, const char *folder, json_object **state,
                           osp_error *error) {
    *state = NULL;
    if (!path_is_folder(folder))
        return path_check(folder, error);
    return (checkpoint_verify_state(run, folder, error) && run_state_read(folder, state, error)) ||
           error->status != OSP_ERROR_SYSTEM; // damage is named when it is verified
}

bool checkpoint_vocabulary(const model *trained, const char *folder, int64_t *tokens,
                           osp_error *error) {
    weights *values = weights_open_file(path_join(folder, file_names[FILE_VALUES]).text, error);
    if (!values)
        return false;
    const parameter_shape *table = &trained->parameters[trained->shape.embedding.tokens].shape;
    *tokens = table->rows;
    for (int64_t i = 0; i < weights_count(values); i++) {
        const tensor_form *form = &weights_at(values, i)->form;
        if (!strcmp(form->name, table->name) && form->columns == table->columns)
            *tokens = max64(*tokens, form->rows);
    }
    weights_close(values);
    return true;
}

static bool fill_rows(void *context, int64_t first_row, matrix rows, osp_error *error) {
    (void)first_row;
    return io_reader_read(context, rows.data, rows.rows * rows.stride_bytes, error);
}

static bool load_entry(const run_state *run, const weights *index, entry *wanted, bool only_check,
                       osp_error *error) {
    if (!has_files(run))
        return only_check || model_write(run->model, &wanted->rows, error);
    const stored_tensor *found = weights_find_form(index, &wanted->form, error);
    if (found && !wanted->rows.target->weight.tiles)
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "it replaces the frozen weight %s; set that parameter first", wanted->name);
    if (!found || only_check)
        return found;
    io_reader *reader = io_reader_open(run->queue, weights_file_path(index, 0), found->offset,
                                       tensor_bytes(&wanted->form), run->buffer_bytes, error);
    if (!reader)
        return false;
    wanted->rows.handle = fill_rows;
    wanted->rows.context = reader;
    bool done = model_write(run->model, &wanted->rows, error);
    io_reader_close(reader);
    return done;
}

static bool load_tensors(const run_state *run, weights *const files[2], const bool *values,
                         bool only_check, osp_error *error) {
    bool has_moments = has_files(run) && weights_count(files[FILE_MOMENTS]) > 0;
    if (!comm_share(run->model->comm, "loading tensors", &has_moments, sizeof has_moments, error))
        return false;
    for (int i = 0; i < run->model->parameter_count; i++) {
        parameter *each = &run->model->parameters[i];
        bool has_value = values[i] || (each->trainable && has_moments) || !each->source.rows;
        if (!has_value && each->has_value && !has_source_at_hand(each))
            return FAIL(error, OSP_ERROR_INPUT, "it was saved before %s was set", each->shape.name);
        if (!only_check) {
            each->has_value = each->has_value && has_value;
            each->has_moments = false;
        }
        for (parameter_part part = PART_VALUE; part <= last_part(run->model, each); part++) {
            entry wanted;
            describe(&wanted, run->model, each, part);
            bool saved = part == PART_VALUE ? has_value : each->trainable && has_moments;
            if (saved && !load_entry(run, files[file_of(part)], &wanted, only_check, error))
                return false;
        }
    }
    return true;
}

bool checkpoint_load(const run_state *run, const char *folder, osp_error *error) {
    json_object *state = NULL;
    weights *files[2] = {NULL, NULL};
    bool *values = NULL;
    uint64_t frozen;
    bool done = !has_files(run) || run_state_read(folder, &state, error);
    for (int file = 0; done && has_files(run) && file < 2; file++)
        done = (files[file] = weights_open_file(path_join(folder, file_names[file]).text, error));
    done = done && model_flush(run->model, error) &&
           (values = list_values(run->model, files[FILE_VALUES], error)) &&
           fingerprint_frozen(run->model, values, &frozen, error) &&
           (!has_files(run) || run_state_check_same_run(run, state, frozen, error)) &&
           load_tensors(run, files, values, true, error) &&
           load_tensors(run, files, values, false, error) && run_state_restore(run, state, error);
    free(values);
    for (int file = 0; file < 2; file++)
        weights_close(files[file]);
    json_object_put(state);
    return done || FAIL_WITHIN(error, "cannot go on from %s", folder);
}
