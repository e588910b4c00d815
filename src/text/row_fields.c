#include "text/row_fields.h"

#include <string.h>
#include <strings.h>

json_object *row_field(json_object *row, const char *name) {
    json_object_iter field;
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
    const char *text =
        json_object_is_type(field, json_type_string) ? json_object_get_string(field) : "[";
    return text[strspn(text, " \t\n")] ? field : NULL;
}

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
    if (json_object_is_type(field, json_type_string))
        return FAIL(error, OSP_ERROR_INPUT,
                    "\"%s\" is text that is not a JSON array (JSON needs double quotes and commas)",
                    name);
    return require(field, name, json_type_array, error);
}
