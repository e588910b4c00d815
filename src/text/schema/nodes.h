// What a compiled schema consists of.
#pragma once

#include "text/schema/schema.h"

typedef enum {
    NODE_CHOICE,   // any one of its members; nothing at all, if it has none
    NODE_LITERALS, // the text of one of its members
    NODE_STRING,
    NODE_SHAPED, // a string in a fixed format
    NODE_NUMBER, // any
    NODE_RANGE,  // an integer, or a number with bounds
    NODE_ARRAY,  // its members are the prefixItems
    NODE_OBJECT, // its members are the properties, which are written in their order
} node_kind;

enum { NO_NODE = -1, UNSATISFIABLE = SCHEMA_DEPTH_LIMIT + 1 };

typedef struct {
    int32_t node;
    uint32_t text, bytes; // of a literal, or of a key in its quotes: in the schema's text
    bool required;
} schema_member;

typedef struct {
    node_kind kind;
    int32_t first, count; // its members
    int32_t rest;         // of further items or properties; or NO_NODE
    // Of characters, of items, or of the value times 10 to the power of `decimals`.
    int64_t least, most;
    int decimals;
    const char *shape; // see lexers.c
    int depth;         // of its flattest value, or UNSATISFIABLE
} schema_node;

// Node 0 is the root.
struct json_schema {
    buffer nodes, members, text;
};

static inline schema_node *node_at(const json_schema *self, int32_t index) {
    return BUFFER_ITEMS(&self->nodes, schema_node) + index;
}

static inline schema_member *member_of(const json_schema *self, const schema_node *node,
                                       int64_t index) {
    return BUFFER_ITEMS(&self->members, schema_member) + node->first + index;
}

// Finds every node's depth, so that no value is begun that could not be ended. Refuses a schema
// that has no value, or choices that are too many or lead back to themselves.
bool schema_settle(json_schema *self, osp_error *error);
