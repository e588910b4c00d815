#include "text/row/given_ids.h"

#include "text/row/fields.h"

#include <inttypes.h>
#include <string.h>

typedef struct {
    json_object *row;
    size_t count;
    json_object *attention; // or NULL
    int64_t vocabulary_size;
} given;

// A list with an item for each id, or NULL.
static bool find_list(const given *self, const char *name, json_object **list, osp_error *error) {
    *list = row_filled_field(self->row, name);
    if (!*list)
        return true;
    if (!require_list(*list, name, error))
        return false;
    size_t count = list_length(*list);
    return count == self->count ||
           (strcmp(name, "labels")
                ? FAIL(error, OSP_ERROR_INPUT, "%s has %zu items for %zu input_ids", name, count,
                       self->count)
                : FAIL(error, OSP_ERROR_INPUT, "there are %zu labels for %zu input_ids", count,
                       self->count));
}

static bool find_mask(const given *self, const char *name, json_object **mask, osp_error *error) {
    if (!find_list(self, name, mask, error))
        return false;
    for (size_t i = 0; i < list_length(*mask); i++)
        if (value_as_switch(list_item(*mask, i)) == TRUTH_NEITHER)
            return FAIL(error, OSP_ERROR_INPUT, "%s[%zu] is neither 0 nor 1", name, i);
    return true;
}

static bool is_masked(json_object *mask, size_t index) {
    return mask && value_as_switch(list_item(mask, index)) == TRUTH_FALSE;
}

// Appends the list's numbers, without those that attention_mask marks as padding.
static bool append_numbers(const given *self, json_object *list, const char *name, bool are_labels,
                           buffer *numbers, osp_error *error) {
    for (size_t i = 0; i < self->count; i++) {
        if (is_masked(self->attention, i))
            continue;
        json_object *item = list_item(list, i);
        int64_t id = json_object_get_int64(item);
        // pandas turns integers into 7.0.
        bool whole = json_object_is_type(item, json_type_double) &&
                     json_object_get_double(item) == (double)id;
        if (!whole && !json_is_integer(item))
            return FAIL(error, OSP_ERROR_INPUT, "%s[%zu] is not an integer", name, i);
        if (!(are_labels && id == NO_TARGET) && (id < 0 || id >= self->vocabulary_size))
            return FAIL(error, OSP_ERROR_INPUT,
                        "%s[%zu] is %.40s, outside the model's vocabulary of %" PRId64 " tokens",
                        name, i, json_object_get_string(item), self->vocabulary_size);
        BUFFER_PUSH(numbers, int32_t, (int32_t)id);
    }
    return buffer_check(numbers, error);
}

// Sequences that were packed into one row would see each other.
static bool require_one_sequence(const given *self, osp_error *error) {
    json_object *positions, *lengths = row_listed_field(self->row, "seq_lengths");
    if (!find_list(self, "position_ids", &positions, error) ||
        (lengths && !require_list(lengths, "seq_lengths", error)))
        return false;
    bool packed = list_length(lengths) > 1, begun = false;
    double previous = 0;
    for (size_t i = 0; !packed && i < list_length(positions); i++) {
        if (is_masked(self->attention, i))
            continue;
        double position = json_object_get_double(list_item(positions, i));
        packed = begun && position != previous + 1;
        previous = position;
        begun = true;
    }
    return !packed || FAIL(error, OSP_ERROR_UNSUPPORTED,
                           "by its \"%s\", the row is not one unbroken sequence; give each "
                           "sequence a row of its own, and let --packing pack them",
                           list_length(lengths) > 1 ? "seq_lengths" : "position_ids");
}

static bool apply_mask(const given *self, const char *name, int32_t *labels, osp_error *error) {
    json_object *mask;
    if (!find_mask(self, name, &mask, error))
        return false;
    for (size_t i = 0, kept = 0; mask && i < self->count; i++) {
        if (is_masked(self->attention, i))
            continue;
        if (is_masked(mask, i))
            labels[kept] = NO_TARGET;
        kept++;
    }
    return true;
}

static bool append_labels(const given *self, row_builder *out, osp_error *error) {
    buffer *labels = &out->row->labels;
    json_object *list;
    if (!find_list(self, "labels", &list, error) ||
        (list && !append_numbers(self, list, "labels", true, labels, error)))
        return false;
    label_remaining_ids(out, true);
    return buffer_check(labels, error) &&
           apply_mask(self, "assistant_masks", BUFFER_ITEMS(labels, int32_t), error) &&
           apply_mask(self, "completion_mask", BUFFER_ITEMS(labels, int32_t), error) &&
           apply_mask(self, "loss_mask", BUFFER_ITEMS(labels, int32_t), error);
}

bool append_given_ids(row_builder *out, json_object *row, int64_t vocabulary_size,
                      osp_error *error) {
    json_object *ids = row_field(row, "input_ids");
    given self = {.row = row, .count = list_length(ids), .vocabulary_size = vocabulary_size};
    return require_list(ids, "input_ids", error) &&
           find_mask(&self, "attention_mask", &self.attention, error) &&
           require_one_sequence(&self, error) &&
           allow(&out->memory, HELD_BYTES_PER_ID * (int64_t)self.count, error) &&
           append_numbers(&self, ids, "input_ids", false, &out->row->ids, error) &&
           (!out->for_training || append_labels(&self, out, error));
}
