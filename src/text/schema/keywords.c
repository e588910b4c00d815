#include "text/schema/keywords.h"

#include "base/decimal.h"
#include "base/fields.h"
#include "base/utf8.h"
#include "text/row/fields.h"

#include <inttypes.h>
#include <math.h>

typedef enum { IS_ANYTHING, IS_TEXT, IS_COUNT, IS_NUMBER, IS_LIST, IS_OBJECT, IS_SCHEMA } form;

static const struct {
    const char *name;
    form form;
} known[KEYWORDS] = {
    [KEY_REF] = {"$ref", IS_TEXT},
    [KEY_ALL_OF] = {"allOf", IS_LIST},
    [KEY_ANY_OF] = {"anyOf", IS_LIST},
    [KEY_ONE_OF] = {"oneOf", IS_LIST},
    [KEY_TYPE] = {"type", IS_ANYTHING},
    [KEY_ENUM] = {"enum", IS_LIST},
    [KEY_CONST] = {"const", IS_ANYTHING},
    [KEY_MIN_LENGTH] = {"minLength", IS_COUNT},
    [KEY_MAX_LENGTH] = {"maxLength", IS_COUNT},
    [KEY_MINIMUM] = {"minimum", IS_NUMBER},
    [KEY_MAXIMUM] = {"maximum", IS_NUMBER},
    [KEY_EXCLUSIVE_MINIMUM] = {"exclusiveMinimum", IS_NUMBER},
    [KEY_EXCLUSIVE_MAXIMUM] = {"exclusiveMaximum", IS_NUMBER},
    [KEY_FORMAT] = {"format", IS_TEXT},
    [KEY_MIN_ITEMS] = {"minItems", IS_COUNT},
    [KEY_MAX_ITEMS] = {"maxItems", IS_COUNT},
    [KEY_PREFIX_ITEMS] = {"prefixItems", IS_LIST},
    [KEY_ITEMS] = {"items", IS_SCHEMA},
    [KEY_REQUIRED] = {"required", IS_LIST},
    [KEY_PROPERTIES] = {"properties", IS_OBJECT},
    [KEY_ADDITIONAL_PROPERTIES] = {"additionalProperties", IS_SCHEMA},
};

// A format without a shape says nothing that the type does not.
static const struct {
    const char *name, *shape;
} formats[] = {
    {"date", "\"yyyy-mm-dd\""},
    {"time", "\"hh:ss:ssZ\""},
    {"date-time", "\"yyyy-mm-ddThh:ss:ssZ\""},
    {"uuid", "\"xxxxxxxx-xxxx-4xxx-vxxx-xxxxxxxxxxxx\""},
    {"uuid4", "\"xxxxxxxx-xxxx-4xxx-vxxx-xxxxxxxxxxxx\""},
    {"password", NULL},
    {"binary", NULL},
    {"path", NULL},
    {"float", NULL},
    {"double", NULL},
    {"int64", NULL},
};

static bool is_annotation(const char *name, json_object *value) {
    static const char *const names[] = {
        "title",           "description",   "default",         "examples", "example",
        "deprecated",      "readOnly",      "writeOnly",       "$schema",  "$id",
        "$comment",        "$defs",         "definitions",     "nullable", "contentMediaType",
        "contentEncoding", "discriminator", "propertyOrdering"};
    for (int i = 0; i < COUNT_OF(names); i++)
        if (!strcmp(name, names[i]))
            return true;
    return !strncmp(name, "x-", 2) ||
           (!strcmp(name, "uniqueItems") && value_as_boolean(value) == TRUTH_FALSE);
}

static bool check_form(keyword key, json_object *value, osp_error *error) {
    const double number = fields_number_of(value);
    const struct {
        bool holds;
        const char *rule;
    } forms[] = {
        [IS_ANYTHING] = {true, ""},
        [IS_TEXT] = {is_text(value), "a string"},
        [IS_COUNT] = {number >= 0 && number == floor(number), "a whole number, 0 or above"},
        [IS_NUMBER] = {isfinite(number), "a number"},
        [IS_LIST] = {is_array(value), "a list"},
        [IS_OBJECT] = {is_object(value), "an object"},
        [IS_SCHEMA] = {is_object(value) || json_object_is_type(value, json_type_boolean),
                       "an object, true or false"},
    };
    return forms[known[key].form].holds || FAIL(error, OSP_ERROR_INPUT, "\"%s\" must be %s",
                                                known[key].name, forms[known[key].form].rule);
}

static int find_format(json_object *name) {
    int index = 0;
    while (index < COUNT_OF(formats) && strcmp(formats[index].name, json_object_get_string(name)))
        index++;
    return index;
}

// `schema` holds it.
static bool check_enforced(keyword key, json_object *value, json_object *schema, osp_error *error) {
    if (key == KEY_FORMAT && find_format(value) == COUNT_OF(formats))
        return FAIL(error, OSP_ERROR_UNSUPPORTED, "the \"format\" %.40s is not supported",
                    json_object_get_string(value));
    if (key == KEY_ALL_OF && list_length(value) != 1)
        return FAIL(error, OSP_ERROR_UNSUPPORTED, "\"allOf\" is supported only with one schema");
    // Only then is it known that no value satisfies two of them.
    return key != KEY_ONE_OF || json_object_object_get(schema, "discriminator") ||
           FAIL(error, OSP_ERROR_UNSUPPORTED,
                "\"oneOf\" is supported only with a \"discriminator\"; use \"anyOf\"");
}

static bool add_types(keywords *self, json_object *listed, osp_error *error) {
    static const char *const names[] = {"null",   "boolean", "integer", "number",
                                        "string", "array",   "object"};
    unsigned types = 0;
    for (size_t i = 0; i < (is_array(listed) ? list_length(listed) : 1); i++) {
        json_object *name = is_array(listed) ? list_item(listed, i) : listed;
        int bit = is_text(name) ? 0 : COUNT_OF(names);
        while (bit < COUNT_OF(names) && strcmp(names[bit], json_object_get_string(name)))
            bit++;
        if (bit == COUNT_OF(names))
            return FAIL(error, OSP_ERROR_INPUT, "\"type\" has %.40s, which is no type of JSON",
                        name ? json_object_get_string(name) : "a null without quotes");
        types |= 1u << bit;
    }
    self->excluded_types |= ~(types & TYPE_FRACTION ? types | TYPE_INTEGER : types) & TYPE_ANY;
    return true;
}

// The keyword that changes what this one means, if the two stand in one schema.
static keyword partner_of(keyword key) {
    return key == KEY_PREFIX_ITEMS || key == KEY_PROPERTIES       ? key + 1
           : key == KEY_ITEMS || key == KEY_ADDITIONAL_PROPERTIES ? key - 1
                                                                  : key;
}

// `outer` is what was gathered before `schema`.
static bool add_keyword(keywords *self, const keywords *outer, json_object *schema, keyword key,
                        json_object *value, osp_error *error) {
    if (!check_form(key, value, error) || !check_enforced(key, value, schema, error))
        return false;
    const keyword partner = partner_of(key);
    const bool clashes =
        (has_keyword(outer, key) && !json_object_equal(outer->values[key], value)) ||
        (has_keyword(outer, partner) && !json_object_object_get_ex(schema, known[partner].name, 0));
    if (clashes && key != KEY_TYPE)
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "\"%s\" cannot be combined with what stands beside the $ref or anyOf that "
                    "leads here",
                    known[key].name);
    self->given |= 1u << key;
    self->values[key] = value;
    return key != KEY_TYPE || add_types(self, value, error);
}

bool keywords_add(keywords *self, json_object *schema, bool lenient, osp_error *error) {
    if (json_object_is_type(schema, json_type_boolean)) {
        self->excluded_types |= json_object_get_boolean(schema) ? 0 : TYPE_ANY;
        return true;
    }
    if (!is_object(schema))
        return FAIL(error, OSP_ERROR_INPUT, "a schema must be an object, true or false");
    const keywords outer = *self;
    json_object_iter field;
    json_object_object_foreachC(schema, field) {
        keyword key = 0;
        while (key < KEYWORDS && strcmp(known[key].name, field.key))
            key++;
        const bool added = key < KEYWORDS
                               ? add_keyword(self, &outer, schema, key, field.val, error)
                               : is_annotation(field.key, field.val) ||
                                     FAIL(error, OSP_ERROR_UNSUPPORTED,
                                          "the keyword \"%.40s\" is not supported", field.key);
        if (!added && !lenient)
            return false;
    }
    return true;
}

json_object *keywords_remove(keywords *self, keyword key) {
    json_object *value = self->values[key];
    self->given &= ~(1u << key);
    self->values[key] = NULL;
    return value;
}

int64_t keywords_count(const keywords *self, keyword key, int64_t fallback) {
    return has_keyword(self, key) ? (int64_t)fmin(fields_number_of(self->values[key]), INT32_MAX)
                                  : fallback;
}

const char *keywords_shape(const keywords *self) {
    return has_keyword(self, KEY_FORMAT) ? formats[find_format(self->values[KEY_FORMAT])].shape
                                         : NULL;
}

// ---- Bounds

// Whether a number keeps the lower bounds, or the upper ones.
static bool keeps(const keywords *self, bool upper, long double number) {
    for (keyword key = KEY_MINIMUM + upper; key <= KEY_EXCLUSIVE_MAXIMUM; key += 2) {
        json_object *given = self->values[key];
        const double rough = json_object_get_double(given);
        const long double bound = json_object_is_type(given, json_type_int) && rough < 0x1.1p63
                                      ? (long double)json_object_get_int64(given)
                                      : rough;
        if (given && (number == bound ? key >= KEY_EXCLUSIVE_MINIMUM : (number > bound) == upper))
            return false;
    }
    return true;
}

// A reader takes a fraction for the nearest double, so that is what has to keep the bounds.
static long double as_read(int64_t scaled, int decimals) {
    char text[48];
    snprintf(text, sizeof text, "%" PRId64 "e-%d", scaled, decimals);
    return decimals ? decimal_parse(text, NULL) : (long double)scaled;
}

// The highest value up to `limit` that keeps the upper bounds; or with `sign` -1, its mirror image.
static int64_t farthest(const keywords *self, int sign, int decimals, int64_t limit) {
    int64_t good = -limit - 1, last = limit;
    while (good < last) {
        const int64_t middle = last - (int64_t)(((uint64_t)last - (uint64_t)good) / 2);
        if (keeps(self, sign > 0, as_read(sign * middle, decimals)))
            good = middle;
        else
            last = middle - 1;
    }
    return sign * good;
}

schema_node keywords_numbers(const keywords *self, bool fractions) {
    double largest = 0;
    bool bounded[2] = {false, false};
    for (keyword key = KEY_MINIMUM; key <= KEY_EXCLUSIVE_MAXIMUM; key++) {
        bounded[(key - KEY_MINIMUM) % 2] |= has_keyword(self, key);
        largest = fmax(largest, fabs(json_object_get_double(self->values[key])));
    }
    if (fractions && !bounded[0] && !bounded[1])
        return (schema_node){.kind = NODE_NUMBER};
    // A fraction has 18 digits, of which those that the bounds leave follow the point.
    largest = bounded[0] && bounded[1] ? fmax(largest, 1) : fmax(100 * largest, 1e11);
    const int decimals = fractions ? (int)fmax(17 - floor(log10(largest)), 3) : 0;
    const int64_t limit = fractions ? 999999999999999999 : INT64_MAX - 1;
    return (schema_node){NODE_RANGE, .least = farthest(self, -1, decimals, limit),
                         .most = farthest(self, 1, decimals, limit), .decimals = decimals};
}

// ---- Constants

static unsigned type_of(json_object *value) {
    const double number = fields_number_of(value);
    return !value                                          ? TYPE_NULL
           : json_object_is_type(value, json_type_boolean) ? TYPE_BOOLEAN
           : is_text(value)                                ? TYPE_STRING
           : is_array(value)                               ? TYPE_ARRAY
           : is_object(value)                              ? TYPE_OBJECT
           : !isfinite(number)                             ? 0
           : number == floor(number)                       ? TYPE_INTEGER
                                                           : TYPE_FRACTION;
}

bool keywords_pass(const keywords *self, json_object *constant, bool *passes, osp_error *error) {
    const unsigned type = type_of(constant);
    for (keyword key = KEY_MIN_ITEMS; key < KEYWORDS; key++)
        if (has_keyword(self, key) && type == (key < KEY_REQUIRED ? TYPE_ARRAY : TYPE_OBJECT))
            return FAIL(error, OSP_ERROR_UNSUPPORTED,
                        "\"%s\" is not supported beside \"enum\" or \"const\"", known[key].name);
    *passes =
        type & ~self->excluded_types &&
        (!has_keyword(self, KEY_CONST) || json_object_equal(constant, self->values[KEY_CONST]));
    if (type & (TYPE_INTEGER | TYPE_FRACTION))
        *passes &= keeps(self, false, json_object_get_double(constant)) &&
                   keeps(self, true, json_object_get_double(constant));
    int64_t characters = 0;
    for (size_t i = 0; i < text_bytes(constant); i++)
        characters += !utf8_is_continuation(json_object_get_string(constant)[i]);
    if (type == TYPE_STRING)
        *passes &= characters >= keywords_count(self, KEY_MIN_LENGTH, 0) &&
                   characters <= keywords_count(self, KEY_MAX_LENGTH, INT64_MAX);
    return true;
}
