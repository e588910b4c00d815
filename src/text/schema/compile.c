// A schema's JSON to nodes. A node gets its index before it is made, so that references can form
// circles, and what a reference leads to is made later, so that long chains of them need no stack.
#include "text/schema/keywords.h"

#include "text/chat/message.h"

#include <stdlib.h>
#include <string.h>

#define FIRST_TEXT "nulltruefalse" // of every schema, for its booleans and nulls

enum {
    ROOT_NODE,
    ANY_VALUE_NODE,
    NESTING_LIMIT = 2 * JSON_DEPTH_LIMIT,
    MEMBER_LIMIT = 4 * SCHEMA_NODE_LIMIT,
    // The text of literals and keys, which a keyword beside $ref can make us write several times.
    TEXT_LIMIT_BYTES = 2 * SCHEMA_LIMIT_BYTES,
};

typedef struct {
    json_object *target, *path;
    int32_t node;
} reference;

typedef struct {
    json_schema *result;
    json_object *root; // in which references are looked up
    bool lenient;
    buffer references;
    int nesting;
    buffer place; // as a JSON pointer; after a failure, that of the fault
    osp_error *error;
} compiler;

static bool compile_keywords(compiler *self, int32_t index, keywords given);

// ---- Building

static bool refuse_size(compiler *self) {
    return FAIL(self->error, OSP_ERROR_UNSUPPORTED,
                "it is too large: more than %d types, %d keys and constants, or %d levels",
                SCHEMA_NODE_LIMIT, MEMBER_LIMIT, NESTING_LIMIT);
}

static bool reserve_node(compiler *self, int32_t *index) {
    *index = (int32_t)BUFFER_COUNT(&self->result->nodes, schema_node);
    BUFFER_PUSH(&self->result->nodes, schema_node, {.rest = NO_NODE, .depth = UNSATISFIABLE});
    return (*index < SCHEMA_NODE_LIMIT || refuse_size(self)) &&
           buffer_check(&self->result->nodes, self->error);
}

// Makes the node, with room for `count` members.
static bool set_node(compiler *self, int32_t index, schema_node node, size_t count) {
    buffer *members = &self->result->members;
    node.first = (int32_t)BUFFER_COUNT(members, schema_member);
    node.rest = NO_NODE;
    node.depth = UNSATISFIABLE;
    *node_at(self->result, index) = node;
    if ((size_t)node.first + count > MEMBER_LIMIT)
        return refuse_size(self);
    buffer_extend(members, count * sizeof(schema_member));
    return buffer_check(members, self->error);
}

static bool add_member(compiler *self, int32_t index, schema_member member) {
    schema_node *node = node_at(self->result, index);
    *member_of(self->result, node, node->count++) = member;
    return true;
}

// A member whose text is that of a JSON value.
static bool add_spelled(compiler *self, int32_t index, schema_member member, json_object *value) {
    buffer *text = &self->result->text;
    member.text = (uint32_t)text->size;
    if (value)
        json_append(text, value, JSON_C_TO_STRING_NOSLASHESCAPE);
    else
        buffer_append_text(text, "null");
    member.bytes = (uint32_t)text->size - member.text;
    return (text->size <= TEXT_LIMIT_BYTES || refuse_size(self)) &&
           buffer_check(text, self->error) && add_member(self, index, member);
}

static bool add_named(compiler *self, int32_t index, schema_member member, const char *name) {
    json_object *text = json_object_new_string(name);
    const bool added = text ? add_spelled(self, index, member, text) : FAIL_MEMORY(self->error);
    json_object_put(text);
    return added;
}

// ---- References

// One step of a JSON pointer, which may also be percent-encoded.
static const char *read_step(const char *at, buffer *name) {
    buffer_truncate(name, 0);
    for (; *at && *at != '/'; at++) {
        char byte = *at;
        if (byte == '~' && (at[1] == '0' || at[1] == '1')) {
            byte = *++at == '0' ? '~' : '/';
        } else if (byte == '%' && strspn(at + 1, "0123456789abcdefABCDEF") >= 2) {
            byte = (char)strtol((char[]){at[1], at[2], 0}, NULL, 16);
            at += 2;
        }
        buffer_append_byte(name, byte);
    }
    return at;
}

static bool resolve(compiler *self, json_object *path, json_object **target) {
    const char *text = json_object_get_string(path), *at = text + (*text == '#');
    buffer name = {0};
    *target = *text == '#' && (!*at || *at == '/') ? self->root : NULL;
    while (*target && *at) {
        at = read_step(at + 1, &name);
        *target = is_array(*target) ? list_item(*target, strtoul(buffer_text(&name), NULL, 10))
                                    : json_object_object_get(*target, buffer_text(&name));
    }
    const bool whole = buffer_check(&name, self->error);
    buffer_free(&name);
    return whole && (*target || FAIL(self->error, OSP_ERROR_INPUT,
                                     "\"$ref\" is %.80s, which is no place in this schema", text));
}

static bool refer(compiler *self, json_object *path, int32_t *index) {
    json_object *target;
    if (!resolve(self, path, &target))
        return false;
    const reference *earlier = BUFFER_ITEMS(&self->references, reference);
    for (int64_t i = 0; i < BUFFER_COUNT(&self->references, reference); i++) {
        *index = earlier[i].node;
        if (earlier[i].target == target)
            return true;
    }
    if (!reserve_node(self, index))
        return false;
    BUFFER_PUSH(&self->references, reference, {target, path, *index});
    return buffer_check(&self->references, self->error);
}

static bool is_plain_reference(const keywords *given) {
    return given->given == 1u << KEY_REF && !given->excluded_types;
}

// ---- Nodes

// A node for `schema` together with `outer`. It lies at `step`, and at `name` within that.
static bool compile_part(compiler *self, keywords outer, json_object *schema, const char *step,
                         const char *name, int32_t *index) {
    const size_t before = self->place.size;
    buffer_format(&self->place, "/%s%s%.40s", step, name ? "/" : "", name ? name : "");
    if (schema && !keywords_add(&outer, schema, self->lenient, self->error))
        return false;
    if (is_plain_reference(&outer)
            ? !refer(self, outer.values[KEY_REF], index)
            : !reserve_node(self, index) || !compile_keywords(self, *index, outer))
        return false;
    buffer_truncate(&self->place, before);
    return true;
}

static bool compile_list(compiler *self, int32_t index, keywords outer, json_object *list,
                         const char *step) {
    for (size_t i = 0; i < list_length(list); i++) {
        char number[24];
        int32_t part;
        snprintf(number, sizeof number, "%zu", i);
        if (!list_item(list, i))
            return FAIL(self->error, OSP_ERROR_INPUT, "\"%s\" holds a null", step);
        if (!compile_part(self, outer, list_item(list, i), step, number, &part))
            return false;
        add_member(self, index, (schema_member){.node = part});
    }
    return true;
}

// What may follow the members. Without a `schema` that is anything.
static bool compile_rest(compiler *self, int32_t index, json_object *schema, const char *step) {
    int32_t rest = ANY_VALUE_NODE;
    if (schema && !compile_part(self, (keywords){0}, schema, step, NULL, &rest))
        return false;
    node_at(self->result, index)->rest = rest;
    return true;
}

static bool compile_array(compiler *self, int32_t index, const keywords *given) {
    json_object *first = given->values[KEY_PREFIX_ITEMS];
    const schema_node node = {NODE_ARRAY, .least = keywords_count(given, KEY_MIN_ITEMS, 0),
                              .most = keywords_count(given, KEY_MAX_ITEMS, INT64_MAX)};
    return set_node(self, index, node, list_length(first)) &&
           compile_list(self, index, (keywords){0}, first, "prefixItems") &&
           compile_rest(self, index, given->values[KEY_ITEMS], "items");
}

// `required` is a set of names. Each that is declared is taken out of it.
static bool add_declared(compiler *self, int32_t index, json_object *declared,
                         json_object *required) {
    json_object_iter field;
    json_object_object_foreachC(declared, field) {
        schema_member member = {.required = json_object_object_get_ex(required, field.key, NULL)};
        json_object_object_del(required, field.key);
        if (!field.val)
            return FAIL(self->error, OSP_ERROR_INPUT, "the property \"%.40s\" is null", field.key);
        if (!compile_part(self, (keywords){0}, field.val, "properties", field.key, &member.node) ||
            !add_named(self, index, member, field.key))
            return false;
    }
    return true;
}

static bool add_properties(compiler *self, int32_t index, const keywords *given,
                           json_object *required) {
    json_object *declared = given->values[KEY_PROPERTIES], *names = given->values[KEY_REQUIRED];
    for (size_t i = 0; i < list_length(names); i++) {
        if (!is_text(list_item(names, i)))
            return FAIL(self->error, OSP_ERROR_INPUT, "\"required\" must list strings");
        if (!json_put(required, json_object_get_string(list_item(names, i)), NULL))
            return FAIL_MEMORY(self->error);
    }
    if ((declared && !add_declared(self, index, declared, required)) ||
        !compile_rest(self, index, given->values[KEY_ADDITIONAL_PROPERTIES],
                      "additionalProperties"))
        return false;
    const schema_member undeclared = {node_at(self->result, index)->rest, .required = true};
    json_object_iter field;
    json_object_object_foreachC(required, field) {
        if (!add_named(self, index, undeclared, field.key))
            return false;
    }
    // Other keys would be valid, but whoever lists properties does not want them.
    if (declared && !has_keyword(given, KEY_ADDITIONAL_PROPERTIES))
        node_at(self->result, index)->rest = NO_NODE;
    return true;
}

static bool compile_object(compiler *self, int32_t index, const keywords *given) {
    json_object *declared = given->values[KEY_PROPERTIES], *required = json_object_new_object();
    const size_t count = list_length(given->values[KEY_REQUIRED]) +
                         (size_t)(declared ? json_object_object_length(declared) : 0);
    const bool done = (required || FAIL_MEMORY(self->error)) &&
                      set_node(self, index, (schema_node){.kind = NODE_OBJECT}, count) &&
                      add_properties(self, index, given, required);
    json_object_put(required);
    return done;
}

static bool compile_string(compiler *self, int32_t index, const keywords *given) {
    schema_node node = {NODE_STRING, .least = keywords_count(given, KEY_MIN_LENGTH, 0),
                        .most = keywords_count(given, KEY_MAX_LENGTH, INT64_MAX),
                        .shape = keywords_shape(given)};
    if (node.shape) {
        const int64_t characters = (int64_t)strlen(node.shape) - 2;
        node.kind = NODE_SHAPED;
        node.least = max64(node.least, characters);
        node.most = min64(node.most, characters);
    }
    return set_node(self, index, node, 0);
}

static bool compile_type(compiler *self, int32_t index, const keywords *given, unsigned type) {
    switch (type) {
    case TYPE_NULL:
        return set_node(self, index, (schema_node){.kind = NODE_LITERALS}, 1) &&
               add_member(self, index, (schema_member){.text = 0, .bytes = 4});
    case TYPE_BOOLEAN:
        return set_node(self, index, (schema_node){.kind = NODE_LITERALS}, 2) &&
               add_member(self, index, (schema_member){.text = 4, .bytes = 4}) &&
               add_member(self, index, (schema_member){.text = 8, .bytes = 5});
    case TYPE_STRING:
        return compile_string(self, index, given);
    case TYPE_ARRAY:
        return compile_array(self, index, given);
    case TYPE_OBJECT:
        return compile_object(self, index, given);
    default:
        return set_node(self, index, keywords_numbers(given, type == TYPE_FRACTION), 0);
    }
}

static bool compile_types(compiler *self, int32_t index, const keywords *given) {
    unsigned types = TYPE_ANY & ~given->excluded_types;
    types &= types & TYPE_FRACTION ? ~(unsigned)TYPE_INTEGER : ~0u;
    if (types && !(types & (types - 1)))
        return compile_type(self, index, given, types);
    if (!set_node(self, index, (schema_node){.kind = NODE_CHOICE},
                  (size_t)__builtin_popcount(types)))
        return false;
    for (int32_t part; types; types &= types - 1)
        if (!reserve_node(self, &part) || !compile_type(self, part, given, types & -types) ||
            !add_member(self, index, (schema_member){.node = part}))
            return false;
    return true;
}

static bool compile_constants(compiler *self, int32_t index, const keywords *given) {
    json_object *listed = given->values[KEY_ENUM];
    const size_t count = listed ? list_length(listed) : 1;
    if (!set_node(self, index, (schema_node){.kind = NODE_LITERALS}, count))
        return false;
    for (size_t i = 0; i < count; i++) {
        json_object *value = listed ? list_item(listed, i) : given->values[KEY_CONST];
        bool passes;
        if (!keywords_pass(given, value, &passes, self->error) ||
            (passes && !add_spelled(self, index, (schema_member){0}, value)))
            return false;
    }
    return true;
}

// Keywords that stand beside a $ref, an allOf or an anyOf are carried into it.
static bool compile_kind(compiler *self, int32_t index, keywords given) {
    int32_t part;
    if (is_plain_reference(&given))
        return refer(self, given.values[KEY_REF], &part) &&
               set_node(self, index, (schema_node){.kind = NODE_CHOICE}, 1) &&
               add_member(self, index, (schema_member){.node = part});
    if (has_keyword(&given, KEY_REF) || has_keyword(&given, KEY_ALL_OF)) {
        json_object *inner = NULL;
        if (!has_keyword(&given, KEY_REF))
            inner = list_item(keywords_remove(&given, KEY_ALL_OF), 0);
        else if (!resolve(self, keywords_remove(&given, KEY_REF), &inner))
            return false;
        return keywords_add(&given, inner, self->lenient, self->error) &&
               compile_keywords(self, index, given);
    }
    if (has_keyword(&given, KEY_ANY_OF) || has_keyword(&given, KEY_ONE_OF)) {
        const bool is_any = has_keyword(&given, KEY_ANY_OF);
        json_object *list = keywords_remove(&given, is_any ? KEY_ANY_OF : KEY_ONE_OF);
        return set_node(self, index, (schema_node){.kind = NODE_CHOICE}, list_length(list)) &&
               compile_list(self, index, given, list, is_any ? "anyOf" : "oneOf");
    }
    return has_keyword(&given, KEY_ENUM) || has_keyword(&given, KEY_CONST)
               ? compile_constants(self, index, &given)
               : compile_types(self, index, &given);
}

static bool compile_keywords(compiler *self, int32_t index, keywords given) {
    const bool done =
        ++self->nesting <= NESTING_LIMIT ? compile_kind(self, index, given) : refuse_size(self);
    self->nesting--;
    return done;
}

// ---- Whole schemas

// Node `index` becomes `schema` together with `outer`.
static bool compile_document(compiler *self, int32_t index, keywords outer, json_object *schema) {
    self->root = schema;
    buffer_truncate(&self->references, 0);
    buffer_truncate(&self->place, 0);
    bool done = keywords_add(&outer, schema, self->lenient, self->error) &&
                compile_keywords(self, index, outer);
    for (int64_t i = 0; done && i < BUFFER_COUNT(&self->references, reference); i++) {
        const reference next = BUFFER_ITEMS(&self->references, reference)[i];
        keywords given = {0};
        buffer_truncate(&self->place, 0);
        buffer_format(&self->place, "%.120s", json_object_get_string(next.path) + 1);
        done = keywords_add(&given, next.target, self->lenient, self->error) &&
               compile_keywords(self, next.node, given);
    }
    return done || (self->place.size && FAIL_WITHIN(self->error, "at %.300s", self->place.data));
}

// Leaves the root to be made.
static bool begin(compiler *self, json_object *source, osp_error *error) {
    *self = (compiler){.result = calloc(1, sizeof *self->result), .error = error};
    const char *text = source ? json_text(source, JSON_C_TO_STRING_NOSLASHESCAPE) : "";
    int32_t root, anything;
    if (!self->result || !text)
        return FAIL_MEMORY(error);
    if (strlen(text) > SCHEMA_LIMIT_BYTES)
        return FAIL(error, OSP_ERROR_UNSUPPORTED, "it is longer than %d bytes", SCHEMA_LIMIT_BYTES);
    buffer_append_text(&self->result->text, FIRST_TEXT);
    return buffer_check(&self->result->text, error) && reserve_node(self, &root) &&
           reserve_node(self, &anything) && compile_keywords(self, anything, (keywords){0});
}

static json_schema *end(compiler *self, bool done) {
    buffer_free(&self->references);
    buffer_free(&self->place);
    if (done && schema_settle(self->result, self->error))
        return self->result;
    schema_free(self->result);
    return NULL;
}

json_schema *schema_compile(json_object *source, osp_error *error) {
    compiler self;
    return end(&self, begin(&self, source, error) &&
                          compile_document(&self, ROOT_NODE, (keywords){0}, source));
}

// ---- Tools

// NULL unless the tool is a function, and has the `name`, if one is given.
static json_object *function_named(json_object *tool, const char *name) {
    json_object *function = function_of(tool), *own = row_field(function, "name");
    return is_text(own) && (!name || !strcmp(name, json_object_get_string(own))) ? function : NULL;
}

static bool is_strict(json_object *function) {
    return value_as_boolean(row_field(function, "strict")) == TRUTH_TRUE;
}

bool schema_is_strict(json_object *tools, const char *name) {
    for (size_t i = 0; i < list_length(tools); i++)
        if (is_strict(function_named(list_item(tools, i), name)))
            return true;
    return false;
}

static bool add_call(compiler *self, json_object *function, json_object *name) {
    json_object *parameters = row_field(function, "parameters");
    const keywords only_objects = {.excluded_types = TYPE_ANY & ~TYPE_OBJECT};
    int32_t call, named, arguments;
    self->lenient = !is_strict(function);
    return reserve_node(self, &call) && reserve_node(self, &named) &&
           reserve_node(self, &arguments) &&
           add_member(self, ROOT_NODE, (schema_member){.node = call}) &&
           set_node(self, named, (schema_node){.kind = NODE_LITERALS}, 1) &&
           add_spelled(self, named, (schema_member){0}, name) &&
           set_node(self, call, (schema_node){.kind = NODE_OBJECT}, 2) &&
           add_named(self, call, (schema_member){named, .required = true}, "name") &&
           add_named(self, call, (schema_member){arguments, .required = true}, "arguments") &&
           (parameters ? compile_document(self, arguments, only_objects, parameters)
                       : set_node(self, arguments, (schema_node){.kind = NODE_OBJECT}, 0));
}

json_schema *schema_compile_calls(json_object *tools, const char *name, osp_error *error) {
    compiler self;
    bool done = begin(&self, tools, error) &&
                set_node(&self, ROOT_NODE, (schema_node){.kind = NODE_CHOICE}, list_length(tools));
    for (size_t i = 0; done && i < list_length(tools); i++) {
        json_object *function = function_named(list_item(tools, i), name);
        json_object *own = row_field(function, "name");
        if (function)
            done = add_call(&self, function, own) ||
                   FAIL_WITHIN(error, "the tool %.80s", json_object_get_string(own));
    }
    if (done && !node_at(self.result, ROOT_NODE)->count)
        done = FAIL(error, OSP_ERROR_INPUT, "\"tools\" has no function%s%.80s",
                    name ? " named " : "", name ? name : "");
    return end(&self, done);
}

void schema_free(json_schema *self) {
    if (!self)
        return;
    buffer_free(&self->nodes);
    buffer_free(&self->members);
    buffer_free(&self->text);
    free(self);
}

int64_t schema_held_bytes(const json_schema *self) {
    if (!self)
        return 0;
    return (int64_t)(sizeof *self + self->nodes.capacity + self->members.capacity +
                     self->text.capacity);
}
