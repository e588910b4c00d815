#include "text/schema/nodes.h"

#include "base/sizes.h"

#include <stdlib.h>

static int64_t deepest_needed(const json_schema *self, const schema_node *node) {
    const bool is_array = node->kind == NODE_ARRAY;
    int64_t deepest = 0;
    for (int32_t i = 0; i < node->count; i++)
        if (is_array ? i < node->least : member_of(self, node, i)->required)
            deepest = max64(deepest, node_at(self, member_of(self, node, i)->node)->depth);
    if (is_array && node->least > node->count)
        return node->rest == NO_NODE ? UNSATISFIABLE
                                     : max64(deepest, node_at(self, node->rest)->depth);
    return deepest;
}

static int64_t depth_of(const json_schema *self, const schema_node *node) {
    int64_t depth = UNSATISFIABLE;
    if (node->least > node->most)
        return depth;
    switch (node->kind) {
    case NODE_CHOICE:
        for (int32_t i = 0; i < node->count; i++)
            depth = min64(depth, node_at(self, member_of(self, node, i)->node)->depth);
        return depth;
    case NODE_LITERALS:
        return node->count ? 0 : depth;
    case NODE_ARRAY:
    case NODE_OBJECT:
        return min64(1 + deepest_needed(self, node), depth);
    default:
        return 0;
    }
}

// Most nodes come before their members, so going backwards takes few rounds. Stopping early could
// only leave a depth too high.
static void find_depths(json_schema *self, int32_t count) {
    bool changed = true;
    for (int round = 0; changed && round < 8 * SCHEMA_DEPTH_LIMIT; round++) {
        changed = false;
        for (int32_t i = count - 1; i >= 0; i--) {
            const int depth = (int)depth_of(self, node_at(self, i));
            changed |= depth < node_at(self, i)->depth;
            node_at(self, i)->depth = depth;
        }
    }
}

// The nodes that beginning a value visits. `known` holds 0 where that has not been counted.
static int count_choices(const json_schema *self, int32_t index, int level, int16_t *known) {
    const schema_node *node = node_at(self, index);
    if (known[index] || node->kind != NODE_CHOICE)
        return known[index] ? known[index] : 1;
    int64_t count = level > SCHEMA_CHOICE_LIMIT ? level : node->count < 2;
    for (int32_t i = 0; i < node->count && count <= SCHEMA_CHOICE_LIMIT; i++)
        count += count_choices(self, member_of(self, node, i)->node, level + 1, known);
    return known[index] = (int16_t)count;
}

bool schema_settle(json_schema *self, osp_error *error) {
    const int32_t count = (int32_t)BUFFER_COUNT(&self->nodes, schema_node);
    int16_t *known = calloc((size_t)count, sizeof *known);
    if (!known)
        return FAIL_MEMORY(error);
    int32_t passed = 0;
    while (passed < count && count_choices(self, passed, 0, known) <= SCHEMA_CHOICE_LIMIT)
        passed++;
    free(known);
    if (passed < count)
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "a value has more than %d alternatives, or an anyOf or $ref leads back to "
                    "itself with no array or object between",
                    SCHEMA_CHOICE_LIMIT);
    find_depths(self, count);
    return node_at(self, 0)->depth != UNSATISFIABLE ||
           FAIL(error, OSP_ERROR_INPUT, "no value satisfies it, or none within %d levels",
                SCHEMA_DEPTH_LIMIT);
}
