// The tree of a parsed template.
#pragma once

#include "text/jinja/value.h"

// Beside each kind, the fields that it uses. A `list` is linked through `next`.
typedef enum {
    NODE_CONSTANT,    // constant; `otherwise` links the template's markers
    NODE_NAME,        // constant; `otherwise` links the template's names
    NODE_LIST,        // [list]
    NODE_TUPLE,       // (list)
    NODE_DICT,        // {list}, keys and values in turn
    NODE_KEYWORD,     // constant=subject, in a call or among a macro's parameters
    NODE_SPREAD,      // *subject, in a call
    NODE_SPREAD_DICT, // **subject
    NODE_ATTRIBUTE,   // subject.constant
    NODE_ITEM,        // subject[operand]
    NODE_SLICE,       // subject[list], three bounds
    NODE_CALL,        // subject(list)
    NODE_FILTER,      // subject|constant(list)
    NODE_TEST,        // subject is constant(list)
    NODE_COMPARISON,  // subject, then a list of NODE_LINK
    NODE_LINK,        // constant operand; "not in" is an `in` that is `negated`
    NODE_ARITHMETIC,  // subject operation operand
    NODE_NOT,         // not subject
    NODE_AND,         // subject and operand
    NODE_OR,          // subject or operand
    NODE_CHOICE,      // subject if operand else otherwise
    NODE_CAPTURE,     // what the statements of `body` write

    NODE_PRINT,      // {{ subject }}, and plain text
    NODE_IF,         // if subject: body, else: otherwise
    NODE_FOR,        // for list in subject if operand: body, else: otherwise
    NODE_SET,        // set list = subject
    NODE_MACRO,      // macro constant(list): body
    NODE_GENERATION, // body
    NODE_BREAK,
    NODE_CONTINUE,
} node_kind;

typedef struct node {
    uint8_t kind;
    char operation;
    bool negated;
    int line;
    value constant;
    struct node *subject, *operand, *list, *body, *otherwise, *next;
} node;

struct jinja_template {
    run_block *blocks; // hold the source and the nodes
    int64_t held_bytes;
    const char *source;
    const node *body;
    // Two lists of leaves, linked by `otherwise`.
    node *names;
    node *markers; // the strings in its expressions that are more than words, such as '</think>'
};
