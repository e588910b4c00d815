// The keywords of a schema that say something about a value, checked and gathered.
#pragma once

#include "text/schema/nodes.h"

typedef enum {
    KEY_REF,
    KEY_ALL_OF,
    KEY_ANY_OF,
    KEY_ONE_OF,
    KEY_TYPE,
    KEY_ENUM,
    KEY_CONST,
    KEY_MIN_LENGTH,
    KEY_MAX_LENGTH,
    KEY_MINIMUM,
    KEY_MAXIMUM,
    KEY_EXCLUSIVE_MINIMUM,
    KEY_EXCLUSIVE_MAXIMUM,
    KEY_FORMAT,
    KEY_MIN_ITEMS,
    KEY_MAX_ITEMS,
    KEY_PREFIX_ITEMS,
    KEY_ITEMS,
    KEY_REQUIRED,
    KEY_PROPERTIES,
    KEY_ADDITIONAL_PROPERTIES,
    KEYWORDS
} keyword;

enum {
    TYPE_NULL = 1 << 0,
    TYPE_BOOLEAN = 1 << 1,
    TYPE_INTEGER = 1 << 2,
    TYPE_FRACTION = 1 << 3, // "number" is this or an integer
    TYPE_STRING = 1 << 4,
    TYPE_ARRAY = 1 << 5,
    TYPE_OBJECT = 1 << 6,
    TYPE_ANY = (1 << 7) - 1,
};

// Of one schema, or of several that all have to hold. Zeroed, it allows anything.
typedef struct {
    uint32_t given; // a bit for each keyword
    unsigned excluded_types;
    json_object *values[KEYWORDS]; // borrowed
} keywords;

static inline bool has_keyword(const keywords *self, keyword key) {
    return self->given >> key & 1;
}

// Adds those of `schema`. If `lenient`, one that cannot be enforced is passed over.
bool keywords_add(keywords *self, json_object *schema, bool lenient, osp_error *error);
// Returns its value.
json_object *keywords_remove(keywords *self, keyword key);

// A count such as minItems.
int64_t keywords_count(const keywords *self, keyword key, int64_t fallback);
// The node for the numbers, or only the integers, that they allow.
schema_node keywords_numbers(const keywords *self, bool fractions);
// The shape that "format" demands, or NULL.
const char *keywords_shape(const keywords *self);
// Whether a constant passes the others. Fails beside one that it is not checked against.
bool keywords_pass(const keywords *self, json_object *constant, bool *passes, osp_error *error);
