// Arithmetic on counts and sizes, and sizes as people write them.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define KIB ((int64_t)1 << 10)
#define MIB ((int64_t)1 << 20)
#define GIB ((int64_t)1 << 30)
#define COUNT_OF(array) ((int)(sizeof(array) / sizeof(array)[0]))

static inline int64_t min64(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t max64(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t divide_up(int64_t value, int64_t unit) {
    return (value + unit - 1) / unit;
}

static inline int64_t round_up(int64_t value, int64_t unit) {
    return divide_up(value, unit) * unit;
}

static inline int64_t round_down(int64_t value, int64_t unit) {
    return value / unit * unit;
}

typedef struct {
    int64_t first, count;
} portion;

// One of `parts` nearly equal runs of `count` things. None is longer than the first.
static inline portion share_of(int64_t count, int part, int parts) {
    int64_t each = count / parts, extra = count % parts;
    return (portion){part * each + min64(part, extra), each + (part < extra)};
}

// "512MiB", "1.5 G" (binary), "2GB" (decimal) or plain bytes, in any letter case.
bool size_parse(const char *text, int64_t *bytes);

typedef struct {
    char text[24];
} size_text;

// Three digits or so, such as "1.25 GiB". Use as size_format(bytes).text within one expression.
size_text size_format(int64_t bytes);
