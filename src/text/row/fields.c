#include "text/row/fields.h"

#include <string.h>
#include <strings.h>

enum { COST_OF_PARSED_BYTE = 6 }; // the parser's copies, with room to grow, and the tree's

static const char blanks[] = " \t\n\r";

// ---- Fields

json_object *row_field(json_object *row, const char *name) {
    json_object_iter field;
    if (!is_object(row))
        return NULL;
    if (json_object_object_get_ex(row, name, &field.val) && field.val)
        return field.val;
    json_object_object_foreachC(row, field) {
        if (field.val && !strcasecmp(field.key, name))
            return field.val;
    }
    return NULL;
}

json_object *row_filled_field(json_object *row, const char *name) {
    json_object *field = row_field(row, name);
    return value_is_blank(field) ? NULL : field;
}

json_object *row_listed_field(json_object *row, const char *name) {
    json_object *field = row_filled_field(row, name);
    bool empty = is_array(field) ? !list_length(field)
                                 : is_text(field) && !strcmp(json_object_get_string(field), "[]");
    return empty ? NULL : field;
}

bool row_field_is_null(json_object *row, const char *name) {
    json_object_iter field;
    json_object_object_foreachC(row, field) {
        if (!field.val && !strcasecmp(field.key, name))
            return true;
    }
    return false;
}

bool row_field_is(json_object *row, const char *name, const char *text) {
    json_object *field = row_field(row, name);
    return is_text(field) && !strcasecmp(json_object_get_string(field), text);
}

// ---- Values

bool value_is_blank(json_object *value) {
    return is_text(value) ? strspn(json_object_get_string(value), blanks) == text_bytes(value)
                          : json_is_nan(value);
}

bool value_as_text(json_object *value, allowance *memory, json_object **text, osp_error *error) {
    if (!json_object_is_type(value, json_type_int) &&
        !json_object_is_type(value, json_type_double)) {
        *text = json_object_get(value);
        return true;
    }
    *text = NULL;
    const char *written = json_is_nan(value) ? "" : json_text(value, 0);
    if (!written)
        return FAIL_MEMORY(error);
    return allow(memory, 2 * JSON_ITEM_BYTES + 3 * (int64_t)strlen(written), error) &&
           ((*text = json_object_new_string(written)) || FAIL_MEMORY(error));
}

bool value_as_json(json_object *value, allowance *memory, json_object **parsed, osp_error *error) {
    const char *text = is_text(value) ? json_object_get_string(value) : "";
    char first = text[strspn(text, blanks)];
    size_t bytes = text_bytes(value);
    *parsed = NULL;
    if (first == '[' || first == '{') {
        osp_error fault;
        if (!allow(memory, COST_OF_PARSED_BYTE * (int64_t)bytes + json_tree_bytes(text, bytes),
                   error))
            return false;
        if (json_parse_exactly(text, bytes, parsed, &fault))
            return true;
        if (fault.status != OSP_ERROR_INPUT)
            return FAIL_MEMORY(error);
    }
    *parsed = json_object_get(value);
    return true;
}

bool object_share(json_object *object, const char *key, json_object *value, allowance *memory,
                  osp_error *error) {
    return allow(memory, JSON_KEY_BYTES + (int64_t)strlen(key), error) &&
           (json_put(object, key, json_object_get(value)) || FAIL_MEMORY(error));
}

bool object_copy(json_object *object, bool keep_nulls, allowance *memory, json_object **copy,
                 osp_error *error) {
    json_object_iter field;
    *copy = NULL;
    if (!allow(memory, JSON_OBJECT_BYTES, error))
        return false;
    if (!(*copy = json_object_new_object()))
        return FAIL_MEMORY(error);
    json_object_object_foreachC(object, field) {
        if ((field.val || keep_nulls) && !object_share(*copy, field.key, field.val, memory, error))
            return false;
    }
    return true;
}

truth value_as_boolean(json_object *value) {
    if (json_object_is_type(value, json_type_boolean))
        return json_object_get_boolean(value) ? TRUTH_TRUE : TRUTH_FALSE;
    const char *text = is_text(value) ? json_object_get_string(value) : "";
    text += strspn(text, blanks);
    size_t bytes = strcspn(text, blanks);
    if (text[bytes + strspn(text + bytes, blanks)])
        return TRUTH_NEITHER;
    return bytes == 4 && !strncasecmp(text, "true", 4)    ? TRUTH_TRUE
           : bytes == 5 && !strncasecmp(text, "false", 5) ? TRUTH_FALSE
                                                          : TRUTH_NEITHER;
}

truth value_as_switch(json_object *value) {
    if (is_text(value) && text_bytes(value) == 1 && strchr("01", *json_object_get_string(value)))
        return *json_object_get_string(value) == '1' ? TRUTH_TRUE : TRUTH_FALSE;
    if (!json_object_is_type(value, json_type_int) && !json_object_is_type(value, json_type_double))
        return value_as_boolean(value);
    double number = json_object_get_double(value);
    return number == 1 ? TRUTH_TRUE : number == 0 ? TRUTH_FALSE : TRUTH_NEITHER;
}

// ---- The prepared row

typedef bool conversion(json_object *value, allowance *memory, json_object **result,
                        osp_error *error);

static conversion *conversion_of(const char *key) {
    static const char *const texts[] = {"text",  "prompt", "completion", "instruction",
                                        "input", "output", "system"};
    static const char *const structures[] = {
        "messages",        "conversations",        "history",   "tools",        "functions",
        "documents",       "chat_template_kwargs", "input_ids", "labels",       "attention_mask",
        "assistant_masks", "completion_mask",      "loss_mask", "position_ids", "seq_lengths"};
    for (int i = 0; i < COUNT_OF(texts); i++)
        if (!strcasecmp(key, texts[i]))
            return value_as_text;
    for (int i = 0; i < COUNT_OF(structures); i++)
        if (!strcasecmp(key, structures[i]))
            return value_as_json;
    return NULL;
}

// Most rows need no change, and are not copied.
static bool replace_field(json_object *row, const char *key, json_object *value, allowance *memory,
                          json_object **copy, osp_error *error) {
    if (!*copy && !object_copy(row, true, memory, copy, error))
        return false;
    return json_put(*copy, key, json_object_get(value)) || FAIL_MEMORY(error);
}

bool row_prepare(json_object *row, allowance *memory, json_object **prepared, osp_error *error) {
    json_object_iter field;
    *prepared = NULL;
    json_object_object_foreachC(row, field) {
        conversion *convert = conversion_of(field.key);
        json_object *value = NULL;
        bool ok =
            !convert ||
            (convert(field.val, memory, &value, error) &&
             (value == field.val || replace_field(row, field.key, value, memory, prepared, error)));
        json_object_put(value);
        if (!ok)
            return false;
    }
    if (!*prepared)
        *prepared = json_object_get(row);
    return true;
}

// ---- Requirements

static bool require(json_object *field, const char *name, json_type type, osp_error *error) {
    if (!field)
        return FAIL(error, OSP_ERROR_INPUT, "\"%s\" is missing or null", name);
    return json_object_is_type(field, type) ||
           FAIL(error, OSP_ERROR_INPUT, "\"%s\" must be a JSON %s, but its type is %s", name,
                json_type_to_name(type), json_type_to_name(json_object_get_type(field)));
}

bool require_text(json_object *field, const char *name, osp_error *error) {
    return require(field, name, json_type_string, error);
}

bool require_list(json_object *field, const char *name, osp_error *error) {
    if (is_text(field))
        return FAIL(error, OSP_ERROR_INPUT,
                    "\"%s\" is text that is not a JSON array (JSON needs double quotes and commas)",
                    name);
    return require(field, name, json_type_array, error);
}
