// Walks the tree of a template.
#include "base/sizes.h"
#include "text/jinja/syntax.h"

enum { STEPS_PER_MESSAGE = 4096, SPANS_PER_MESSAGE = 256 };

typedef struct {
    value name, content;
} variable;

// Scopes live on the C stack, and their variables on the renderer's. Only the innermost one grows.
typedef struct scope {
    struct scope *outer;  // where the search for a name goes on
    struct scope *caller; // the scope that was innermost before
    int64_t number;       // never reused
    size_t first, count;
} scope;

typedef struct closure {
    const node *definition;
    int64_t scope_number;
} closure;

typedef struct {
    run run;
    buffer variables, spans;
    scope *innermost;
    int64_t scopes_opened;
    int64_t spans_left;     // limited, since finding turns searches the text for each span
    int captures;           // while there is one, what is written is not yet the output
    int64_t message_number; // of the message that the outermost loop over messages is at, or 0
} renderer;

typedef enum { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } flow;

static value evaluate(renderer *self, const node *expression);
static flow execute(renderer *self, const node *statements);

// ---- Variables

static void open_scope(renderer *self, scope *fresh, scope *outer) {
    *fresh = (scope){outer, self->innermost, ++self->scopes_opened,
                     self->variables.size / sizeof(variable), 0};
    self->innermost = fresh;
}

static void close_scope(renderer *self) {
    buffer_truncate(&self->variables, self->innermost->first * sizeof(variable));
    self->innermost = self->innermost->caller;
}

static variable *find_in(renderer *self, const scope *within, value name) {
    run_spend(&self->run, 1 + within->count / 4);
    variable *all = BUFFER_ITEMS(&self->variables, variable);
    for (size_t i = within->first; i < within->first + within->count; i++)
        if (same_text(all[i].name, name))
            return &all[i];
    return NULL;
}

static value look_up(renderer *self, value name) {
    for (const scope *within = self->innermost; within; within = within->outer) {
        const variable *found = find_in(self, within, name);
        if (found)
            return found->content;
    }
    return find_function(name);
}

static void define(renderer *self, value name, value content) {
    variable *slot = find_in(self, self->innermost, name);
    if (!slot) {
        slot = run_extend(&self->run, &self->variables, sizeof *slot);
        self->innermost->count++;
    }
    *slot = (variable){name, content};
}

static void set_field(run *owner, value space, value name, value content) {
    if (space.kind != VALUE_NAMESPACE)
        REJECT(owner, "only a namespace's attributes can be set");
    value *fields = space.fields, *slot = (value *)dict_find(owner, *fields, name);
    if (!slot) {
        size_t used = 2 * (size_t)fields->count++;
        value *pairs = memcpy(take_values(owner, used + 2), fields->items, used * sizeof(value));
        fields->items = pairs;
        pairs[used] = name;
        slot = &pairs[used + 1];
    }
    *slot = content;
}

static size_t count_nodes(const node *list) {
    size_t count = 0;
    for (; list; list = list->next)
        count++;
    return count;
}

static void assign(renderer *self, const node *target, value content) {
    if (target->kind == NODE_NAME) {
        define(self, target->constant, content);
    } else if (target->kind == NODE_ATTRIBUTE) {
        set_field(&self->run, evaluate(self, target->subject), target->constant, content);
    } else {
        value list = list_of(&self->run, content);
        if (list.count != count_nodes(target->list))
            REJECT(&self->run, "cannot unpack %u values into %zu", list.count,
                   count_nodes(target->list));
        for (target = target->list; target; target = target->next)
            assign(self, target, *list.items++);
    }
}

// ---- Calls

static value evaluate_items(renderer *self, const node *container) {
    size_t count = count_nodes(container->list);
    value *items = take_values(&self->run, count), *next = items;
    for (const node *item = container->list; item; item = item->next)
        *next++ = evaluate(self, item);
    if (container->kind == NODE_DICT)
        return dict_value(&self->run, items, count / 2);
    return items_value(container->kind == NODE_TUPLE ? VALUE_TUPLE : VALUE_LIST, items, count);
}

static void spread(renderer *self, const node *item, arguments *given) {
    value more = evaluate(self, item->subject);
    if (item->kind == NODE_SPREAD) {
        given->positional =
            arithmetic(&self->run, '+', given->positional, list_of(&self->run, more));
        return;
    }
    if (more.kind != VALUE_DICT)
        reject_type(&self->run, "take named arguments from", more);
    arguments both = {items_value(VALUE_LIST, &given->named, 1), more};
    value merged = call_function(&self->run, find_function(literal("dict")), &both);
    if (merged.count < given->named.count + more.count)
        REJECT(&self->run, "an argument is given twice");
    given->named = merged;
}

static bool is_spread(const node *item) {
    return item->kind == NODE_SPREAD || item->kind == NODE_SPREAD_DICT;
}

static arguments evaluate_arguments(renderer *self, const node *list) {
    size_t named = 0, positional = 0;
    for (const node *item = list; item; item = item->next)
        *(item->kind == NODE_KEYWORD ? &named : &positional) += !is_spread(item);
    value *items = take_values(&self->run, positional + 2 * named), *pairs = items + positional;
    arguments given = {items_value(VALUE_LIST, items, positional),
                       items_value(VALUE_DICT, pairs, named)};
    for (const node *item = list; item; item = item->next) {
        if (item->kind == NODE_KEYWORD) {
            *pairs++ = item->constant;
            *pairs++ = evaluate(self, item->subject);
        } else if (!is_spread(item)) {
            *items++ = evaluate(self, item);
        }
    }
    for (const node *item = list; item; item = item->next)
        if (is_spread(item))
            spread(self, item, &given);
    return given;
}

static void bind_parameters(renderer *self, const node *macro, const arguments *given) {
    size_t position = 0, named = 0;
    for (const node *parameter = macro->list; parameter; parameter = parameter->next, position++) {
        value content = parameter->constant;
        content.kind = VALUE_UNDEFINED;
        const value *found = dict_find(&self->run, given->named, parameter->constant);
        if (position < given->positional.count) {
            content = given->positional.items[position];
        } else if (found) {
            content = *found;
            named++;
        } else if (parameter->subject) {
            content = evaluate(self, parameter->subject);
        }
        define(self, parameter->constant, content);
    }
    if (position < given->positional.count || named < given->named.count)
        REJECT(&self->run, "the macro '%.*s' does not take these arguments",
               TEXT_OF(macro->constant));
}

// What the body of a macro or a capture writes, in a scope of its own.
static value capture(renderer *self, const node *block, scope *outer, const arguments *given) {
    size_t top = self->run.text.size;
    scope own;
    open_scope(self, &own, outer);
    if (given)
        bind_parameters(self, block, given);
    self->captures++;
    execute(self, block->body);
    self->captures--;
    close_scope(self);
    return pop_string(&self->run, top);
}

static value call_macro(renderer *self, const closure *macro, const arguments *given) {
    scope *home = self->innermost;
    while (home && home->number != macro->scope_number)
        home = home->caller;
    if (!home)
        REFUSE(&self->run, "calling a macro outside the block that defines it is not supported");
    return capture(self, macro->definition, home, given);
}

static value evaluate_call(renderer *self, const node *call) {
    const node *callee = call->subject;
    bool method = call->kind == NODE_CALL && callee->kind == NODE_ATTRIBUTE;
    value subject = evaluate(self, method ? callee->subject : callee);
    arguments given = evaluate_arguments(self, call->list);
    self->run.line = call->line;
    if (call->kind == NODE_FILTER)
        return apply_filter(&self->run, call->constant, subject, &given);
    if (call->kind == NODE_TEST)
        return boolean_value(apply_test(&self->run, call->constant, subject, &given) !=
                             call->negated);
    if (method)
        return call_method(&self->run, subject, callee->constant, &given);
    if (subject.kind == VALUE_MACRO)
        return call_macro(self, subject.macro, &given);
    return call_function(&self->run, subject, &given);
}

// ---- Expressions

static value evaluate_comparison(renderer *self, const node *chain) {
    value left = evaluate(self, chain->subject);
    for (const node *link = chain->list; link; link = link->next) {
        value right = evaluate(self, link->operand);
        arguments given = {.positional = items_value(VALUE_LIST, &right, 1)};
        if (apply_test(&self->run, link->constant, left, &given) == link->negated)
            return boolean_value(false);
        left = right;
    }
    return boolean_value(true);
}

static value evaluate_operator(renderer *self, const node *expression) {
    value left = expression->subject ? evaluate(self, expression->subject) : NONE;
    if (expression->kind == NODE_AND || expression->kind == NODE_OR)
        return is_true(left) == (expression->kind == NODE_OR) ? left
                                                              : evaluate(self, expression->operand);
    if (expression->kind == NODE_SLICE) {
        const value *bounds = evaluate_items(self, expression).items;
        return get_slice(&self->run, left, bounds[0], bounds[1], bounds[2]);
    }
    value right = evaluate(self, expression->operand);
    if (expression->kind == NODE_ITEM)
        return get_item(&self->run, left, right);
    if (expression->subject)
        return arithmetic(&self->run, expression->operation, left, right);
    if (!is_number(right))
        reject_type(&self->run, "put a sign before", right);
    return arithmetic(&self->run, '*', integer_value(expression->operation == '-' ? -1 : 1), right);
}

static value evaluate_kind(renderer *self, const node *expression) {
    switch (expression->kind) {
    case NODE_CONSTANT:
        return expression->constant;
    case NODE_NAME:
        return look_up(self, expression->constant);
    case NODE_LIST:
    case NODE_TUPLE:
    case NODE_DICT:
        return evaluate_items(self, expression);
    case NODE_ATTRIBUTE:
        return get_attribute(&self->run, evaluate(self, expression->subject), expression->constant);
    case NODE_CALL:
    case NODE_FILTER:
    case NODE_TEST:
        return evaluate_call(self, expression);
    case NODE_COMPARISON:
        return evaluate_comparison(self, expression);
    case NODE_NOT:
        return boolean_value(!is_true(evaluate(self, expression->subject)));
    case NODE_CHOICE:
        return evaluate(self, is_true(evaluate(self, expression->operand)) ? expression->subject
                                                                           : expression->otherwise);
    case NODE_CAPTURE:
        return capture(self, expression, self->innermost, NULL);
    default:
        return evaluate_operator(self, expression);
    }
}

static value evaluate(renderer *self, const node *expression) {
    self->run.line = expression->line;
    run_enter(&self->run);
    value result = evaluate_kind(self, expression);
    run_leave(&self->run);
    return result;
}

// ---- Statements

static void note_span(renderer *self, size_t begin, bool generation) {
    if (self->captures || begin == self->run.text.size)
        return;
    if (!self->spans_left--)
        REJECT(&self->run, "the template writes each message more than %d times",
               SPANS_PER_MESSAGE);
    jinja_span *span = run_extend(&self->run, &self->spans, sizeof *span);
    *span = (jinja_span){begin, self->run.text.size, self->message_number - 1, generation};
}

static flow execute_scoped(renderer *self, const node *statements) {
    scope own;
    open_scope(self, &own, self->innermost);
    flow outcome = execute(self, statements);
    close_scope(self);
    return outcome;
}

static value filter_items(renderer *self, const node *loop, value list) {
    value *kept = take_values(&self->run, list.count);
    size_t count = 0;
    scope own;
    open_scope(self, &own, self->innermost);
    for (size_t i = 0; i < list.count; i++) {
        assign(self, loop->list, list.items[i]);
        if (is_true(evaluate(self, loop->operand)))
            kept[count++] = list.items[i];
    }
    close_scope(self);
    return items_value(VALUE_LIST, kept, count);
}

static flow execute_pass(renderer *self, const node *loop, const loop_state *state) {
    value item = state->items.items[state->index];
    bool starts_message = item.kind == VALUE_DICT && item.message_number && !self->message_number;
    size_t begin = self->run.text.size;
    if (starts_message)
        self->message_number = item.message_number;
    scope own;
    open_scope(self, &own, self->innermost);
    define(self, literal("loop"), (value){.kind = VALUE_LOOP, .loop = state});
    assign(self, loop->list, item);
    flow outcome = execute(self, loop->body);
    close_scope(self);
    if (starts_message) {
        note_span(self, begin, false);
        self->message_number = 0;
    }
    return outcome;
}

static flow execute_for(renderer *self, const node *loop) {
    value list = list_of(&self->run, evaluate(self, loop->subject));
    loop_state *state = run_take(&self->run, 1, sizeof *state);
    state->items = loop->operand ? filter_items(self, loop, list) : list;
    bool any_ended = false; // Jinja runs the `else` unless an iteration reached the body's end
    for (int64_t i = 0; i < state->items.count; i++) {
        state->index = i;
        flow outcome = execute_pass(self, loop, state);
        any_ended |= outcome == FLOW_ON;
        if (outcome == FLOW_BREAK)
            break;
    }
    return any_ended ? FLOW_ON : execute_scoped(self, loop->otherwise);
}

static flow execute_if(renderer *self, const node *branch) {
    while (!is_true(evaluate(self, branch->subject))) {
        branch = branch->otherwise;
        if (!branch || branch->kind != NODE_IF || branch->next)
            return execute(self, branch);
    }
    return execute(self, branch->body);
}

static flow execute_one(renderer *self, const node *statement) {
    size_t begin = self->run.text.size;
    switch (statement->kind) {
    case NODE_PRINT:
        write_value(&self->run, evaluate(self, statement->subject));
        return FLOW_ON;
    case NODE_IF:
        return execute_if(self, statement);
    case NODE_FOR:
        return execute_for(self, statement);
    case NODE_SET:
        assign(self, statement->list, evaluate(self, statement->subject));
        return FLOW_ON;
    case NODE_MACRO: {
        closure *macro = run_take(&self->run, 1, sizeof *macro);
        *macro = (closure){statement, self->innermost->number};
        define(self, statement->constant, (value){.kind = VALUE_MACRO, .macro = macro});
        return FLOW_ON;
    }
    case NODE_GENERATION:
        execute_scoped(self, statement->body);
        note_span(self, begin, true);
        return FLOW_ON;
    default:
        return statement->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
    }
}

static flow execute(renderer *self, const node *statements) {
    flow outcome = FLOW_ON;
    run_enter(&self->run);
    for (; statements && outcome == FLOW_ON; statements = statements->next)
        outcome = execute_one(self, statements);
    run_leave(&self->run);
    return outcome;
}

// ---- A rendering

static value messages_value(run *owner, const jinja_input *input) {
    size_t count = (size_t)input->message_count;
    value *messages = take_values(owner, count);
    for (size_t i = 0; i < count; i++) {
        owner->steps_left += STEPS_PER_MESSAGE;
        json_object *message = json_object_array_get_idx(input->messages, i);
        messages[i] = value_from_json(owner, message, input->origins[i]);
        value *content = (value *)dict_find(owner, messages[i], literal("content"));
        if (content && content->kind == VALUE_NONE)
            content->source = message;
        messages[i].message_number = (int64_t)i + 1;
        value *role = (value *)dict_find(owner, messages[i], literal("role"));
        if (role) {
            role->origin = ORIGIN_TEMPLATE;
            role->is_role = true;
        }
    }
    return items_value(VALUE_LIST, messages, count);
}

static void define_all(renderer *self, json_object *object) {
    value pairs = value_from_json(&self->run, object, ORIGIN_TEMPLATE);
    for (size_t i = 0; i < pairs.count; i++)
        define(self, key_at(pairs, i), value_at(pairs, i));
}

static bool render(renderer *self, const jinja_template *parsed, const jinja_input *input) {
    run *owner = &self->run;
    if (setjmp(owner->failure))
        return false;
    open_scope(self, run_take(owner, 1, sizeof(scope)), NULL);
    define(self, literal("messages"), messages_value(owner, input));
    define(self, literal("tools"), value_from_json(owner, input->tools, ORIGIN_CONTEXT));
    define(self, literal("documents"), value_from_json(owner, input->documents, ORIGIN_OUTSIDE));
    define(self, literal("add_generation_prompt"), boolean_value(input->add_generation_prompt));
    define_all(self, input->constants);
    define_all(self, input->variables);
    execute(self, parsed->body);
    write_origins(owner);
    return true;
}

bool jinja_render(const jinja_template *self, const jinja_input *input, jinja_output *output,
                  osp_error *error) {
    renderer state = {.spans_left = SPANS_PER_MESSAGE * (input->message_count + 1),
                      .run = {.error = error,
                              .steps_left = JINJA_BASE_STEPS - input->spent_steps,
                              .limit_bytes = input->limit_bytes,
                              .now = input->now}};
    bool ok = render(&state, self, input);
    run_free_blocks(state.run.blocks);
    buffer_free(&state.variables);
    *output = (jinja_output){
        .text = state.run.text,
        .origins = state.run.origins,
        .copies = state.run.copies,
        .spans = state.spans,
        .known_roles = state.run.known_roles,
        .peak_bytes = state.run.used_bytes,
        .held_bytes = (int64_t)(2 * state.run.text.capacity + state.run.copies.capacity +
                                state.spans.capacity),
        .spent_steps = max64(input->spent_steps, JINJA_BASE_STEPS - state.run.steps_left),
    };
    return ok;
}

static bool dump_json(run *owner, json_object *json) {
    if (setjmp(owner->failure))
        return false;
    arguments none = {items_value(VALUE_LIST, NULL, 0), items_value(VALUE_DICT, NULL, 0)};
    value data = value_from_json(owner, json, ORIGIN_TEMPLATE);
    write_value(owner, apply_filter(owner, literal("tojson"), data, &none));
    return true;
}

bool jinja_dump_json(json_object *json, int64_t limit_bytes, jinja_output *output,
                     osp_error *error) {
    run owner = {.error = error, .steps_left = JINJA_BASE_STEPS, .limit_bytes = limit_bytes};
    bool ok = dump_json(&owner, json);
    run_free_blocks(owner.blocks);
    *output =
        (jinja_output){.text = owner.text, .copies = owner.copies, .peak_bytes = owner.used_bytes};
    return ok;
}

void jinja_output_free(jinja_output *output) {
    buffer_free(&output->text);
    buffer_free(&output->origins);
    buffer_free(&output->copies);
    buffer_free(&output->spans);
}

bool jinja_knows_role(const jinja_roles *known, const char *role) {
    for (int i = 0; i < known->count; i++)
        if (!strcmp(known->names[i], role))
            return true;
    return false;
}
