// Recursive descent over Jinja's grammar, with its precedences.
#include "base/sizes.h"
#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

#include <ctype.h>
#include <stdlib.h>

typedef struct {
    run run;
    lexer in;
    bool in_loop;
    jinja_template result;
} parser;

// ---- Tokens

static bool is_at(const parser *self, const char *word) {
    return self->in.kind >= LEXEME_NAME && spells(self->in.token, word);
}

static bool accept(parser *self, const char *word) {
    bool found = is_at(self, word);
    if (found)
        lexer_advance(&self->in);
    return found;
}

static _Noreturn void reject_token(parser *self, const char *wanted) {
    if (self->in.kind >= LEXEME_NAME)
        REJECT(&self->run, "expected %s before '%.*s'", wanted, TEXT_OF(self->in.token));
    REJECT(&self->run, "expected %s", wanted);
}

static void expect(parser *self, const char *word) {
    if (!accept(self, word))
        reject_token(self, word);
}

static value take_token(parser *self) {
    value token = self->in.token;
    lexer_advance(&self->in);
    return token;
}

static value expect_name(parser *self) {
    if (self->in.kind != LEXEME_NAME)
        reject_token(self, "a name");
    return take_token(self);
}

static node *make(parser *self, node_kind kind, node *subject) {
    node *made = run_take(&self->run, 1, sizeof *made);
    *made = (node){.kind = kind, .line = self->run.line, .subject = subject};
    return made;
}

static node *make_leaf(parser *self, node_kind kind, value constant) {
    node *made = make(self, kind, NULL);
    made->constant = constant;
    return made;
}

static node **append(node **link, node *item) {
    *link = item;
    return &item->next;
}

// ---- Expressions

typedef node *rule(parser *self);
static rule parse_expression, parse_or;

static node *parse_nested(parser *self, rule *parse) {
    run_enter(&self->run);
    node *result = parse(self);
    run_leave(&self->run);
    return result;
}

// Items between commas, up to and including `closer`.
static node *parse_items(parser *self, rule *parse_item, const char *closer) {
    node *first = NULL, **link = &first;
    while (!is_at(self, closer)) {
        for (*link = parse_item(self); *link;)
            link = &(*link)->next;
        if (!accept(self, ","))
            break;
    }
    expect(self, closer);
    return first;
}

// One item, or with a comma, a tuple.
static node *parse_tuple(parser *self, rule *parse_item) {
    node *first = parse_item(self), **link = &first->next;
    if (!is_at(self, ","))
        return first;
    while (accept(self, ",") && !is_at(self, ")") && !is_at(self, "%}") && !is_at(self, "}}"))
        link = append(link, parse_item(self));
    node *tuple = make(self, NODE_TUPLE, NULL);
    tuple->list = first;
    return tuple;
}

static node *parse_pair(parser *self) {
    node *key = parse_expression(self);
    expect(self, ":");
    key->next = parse_expression(self);
    return key;
}

static node *parse_argument(parser *self) {
    if (is_at(self, "*") || is_at(self, "**")) {
        node_kind kind = take_token(self).count == 1 ? NODE_SPREAD : NODE_SPREAD_DICT;
        return make(self, kind, parse_expression(self));
    }
    node *given = parse_expression(self);
    if (given->kind == NODE_NAME && accept(self, "=")) {
        given->kind = NODE_KEYWORD;
        given->subject = parse_expression(self);
    }
    return given;
}

static node *parse_word(parser *self) {
    value name = take_token(self);
    if (spells(name, "true") || spells(name, "True") || spells(name, "false") ||
        spells(name, "False"))
        return make_leaf(self, NODE_CONSTANT, boolean_value(name.count == 4));
    if (spells(name, "none") || spells(name, "None"))
        return make_leaf(self, NODE_CONSTANT, NONE);
    node *leaf = make_leaf(self, NODE_NAME, name);
    leaf->otherwise = self->result.names;
    return self->result.names = leaf;
}

static node *note_marker(parser *self, node *leaf) {
    value text = leaf->constant;
    bool has_sign = false;
    for (size_t i = 0; text.kind == VALUE_STRING && i < text.count; i++)
        has_sign |= text.text[i] & 0x80 || (text.text[i] != '_' && ispunct(text.text[i]));
    if (has_sign) {
        leaf->otherwise = self->result.markers;
        self->result.markers = leaf;
    }
    return leaf;
}

static node *parse_primary(parser *self) {
    if (self->in.kind == LEXEME_NAME)
        return parse_word(self);
    if (self->in.kind == LEXEME_CONSTANT) {
        value constant = take_token(self);
        while (self->in.kind == LEXEME_CONSTANT && constant.kind == VALUE_STRING)
            constant = arithmetic(&self->run, '+', constant, take_token(self));
        return note_marker(self, make_leaf(self, NODE_CONSTANT, constant));
    }
    if (accept(self, "(")) {
        node *inner =
            is_at(self, ")") ? make(self, NODE_TUPLE, NULL) : parse_tuple(self, parse_expression);
        expect(self, ")");
        return inner;
    }
    bool list = accept(self, "[");
    if (!list && !accept(self, "{"))
        reject_token(self, "a value");
    node *made = make(self, list ? NODE_LIST : NODE_DICT, NULL);
    made->list = parse_items(self, list ? parse_expression : parse_pair, list ? "]" : "}");
    return made;
}

static node *parse_bound(parser *self) {
    bool omitted = is_at(self, ":") || is_at(self, "]");
    return omitted ? make_leaf(self, NODE_CONSTANT, NONE) : parse_expression(self);
}

static node *parse_subscript(parser *self, node *subject) {
    node *made = make(self, NODE_ITEM, subject);
    made->operand = is_at(self, ":") ? parse_bound(self) : parse_expression(self);
    if (accept(self, ":")) {
        made->kind = NODE_SLICE;
        made->list = made->operand;
        made->list->next = parse_bound(self);
        made->list->next->next =
            accept(self, ":") ? parse_bound(self) : make_leaf(self, NODE_CONSTANT, NONE);
    }
    expect(self, "]");
    return made;
}

static node *parse_dotted(parser *self, node *subject) {
    bool numbered = self->in.kind == LEXEME_CONSTANT && self->in.token.kind == VALUE_INTEGER;
    node *made = make(self, numbered ? NODE_ITEM : NODE_ATTRIBUTE, subject);
    if (numbered)
        made->operand = parse_primary(self);
    else
        made->constant = expect_name(self);
    return made;
}

static node *parse_postfix(parser *self, node *subject) {
    for (;;) {
        if (accept(self, ".")) {
            subject = parse_dotted(self, subject);
        } else if (accept(self, "[")) {
            subject = parse_subscript(self, subject);
        } else if (accept(self, "(")) {
            subject = make(self, NODE_CALL, subject);
            subject->list = parse_items(self, parse_argument, ")");
        } else {
            return subject;
        }
    }
}

static node *parse_filter(parser *self, node *subject) {
    node *filter = make(self, NODE_FILTER, subject);
    filter->constant = expect_name(self);
    if (accept(self, "("))
        filter->list = parse_items(self, parse_argument, ")");
    return filter;
}

static node *parse_test(parser *self, node *subject) {
    node *test = make(self, NODE_TEST, subject);
    test->negated = accept(self, "not");
    test->constant = expect_name(self);
    bool word = self->in.kind == LEXEME_NAME && !is_at(self, "else") && !is_at(self, "or") &&
                !is_at(self, "and");
    if (accept(self, "("))
        test->list = parse_items(self, parse_argument, ")");
    else if (word || self->in.kind == LEXEME_CONSTANT || is_at(self, "[") || is_at(self, "{"))
        test->list = parse_postfix(self, parse_primary(self));
    return test;
}

static node *parse_signed(parser *self) {
    if (!is_at(self, "-") && !is_at(self, "+"))
        return parse_postfix(self, parse_primary(self));
    node *made = make(self, NODE_ARITHMETIC, NULL);
    made->operation = *take_token(self).text;
    made->operand = parse_nested(self, parse_signed);
    return made;
}

static node *parse_filtered(parser *self) {
    node *subject = parse_signed(self);
    for (;;) {
        if (accept(self, "|"))
            subject = parse_filter(self, subject);
        else if (accept(self, "is"))
            subject = parse_test(self, subject);
        else
            return subject;
    }
}

// Operators that bind at least as tightly as `least`; all group to the left.
static node *parse_arithmetic(parser *self, int least) {
    static const struct {
        const char *symbol;
        char operation;
        int precedence;
    } operators[] = {{"+", '+', 1}, {"-", '-', 1},  {"~", '~', 2}, {"*", '*', 3},
                     {"/", '/', 3}, {"//", 'f', 3}, {"%", '%', 3}, {"**", 'p', 4}};
    node *left = parse_filtered(self);
    for (int i = 0; i < COUNT_OF(operators); i++) {
        if (operators[i].precedence < least || !accept(self, operators[i].symbol))
            continue;
        left = make(self, NODE_ARITHMETIC, left);
        left->operation = operators[i].operation;
        left->operand = parse_arithmetic(self, operators[i].precedence + 1);
        i = -1;
    }
    return left;
}

static bool is_at_comparison(const parser *self) {
    static const char *const words[] = {"==", "!=", "<", "<=", ">", ">=", "in", "not"};
    for (int i = 0; i < COUNT_OF(words); i++)
        if (is_at(self, words[i]))
            return true;
    return false;
}

static node *parse_comparison(parser *self) {
    node *first = parse_arithmetic(self, 1);
    if (!is_at_comparison(self))
        return first;
    node *chain = make(self, NODE_COMPARISON, first), **link = &chain->list;
    while (is_at_comparison(self)) {
        node *step = make(self, NODE_LINK, NULL);
        if ((step->negated = accept(self, "not")) && !is_at(self, "in"))
            reject_token(self, "in");
        step->constant = take_token(self);
        step->operand = parse_arithmetic(self, 1);
        link = append(link, step);
    }
    return chain;
}

static node *parse_not(parser *self) {
    return accept(self, "not") ? make(self, NODE_NOT, parse_nested(self, parse_not))
                               : parse_comparison(self);
}

static node *parse_logic(parser *self, const char *word, node_kind kind, rule *parse_operand) {
    node *left = parse_operand(self);
    while (accept(self, word)) {
        left = make(self, kind, left);
        left->operand = parse_operand(self);
    }
    return left;
}

static node *parse_and(parser *self) {
    return parse_logic(self, "and", NODE_AND, parse_not);
}

static node *parse_or(parser *self) {
    return parse_logic(self, "or", NODE_OR, parse_and);
}

static node *parse_choice(parser *self) {
    node *result = parse_or(self);
    while (accept(self, "if")) {
        result = make(self, NODE_CHOICE, result);
        result->operand = parse_or(self);
        result->otherwise = accept(self, "else") ? parse_expression(self)
                                                 : make_leaf(self, NODE_CONSTANT, UNDEFINED);
    }
    return result;
}

static node *parse_expression(parser *self) {
    run_enter(&self->run); // a second level, for the dozen frames that an expression takes
    node *result = parse_nested(self, parse_choice);
    run_leave(&self->run);
    return result;
}

// ---- Statements

static rule parse_body;

// The end of a tag, and the statements up to the name of the next tag that closes a body.
static node *parse_block(parser *self, bool in_loop) {
    bool was_in_loop = self->in_loop;
    accept(self, ":");
    expect(self, "%}");
    self->in_loop = in_loop;
    node *body = parse_nested(self, parse_body);
    self->in_loop = was_in_loop;
    return body;
}

static node *parse_target(parser *self) {
    if (accept(self, "(")) {
        run_enter(&self->run);
        node *inner = parse_tuple(self, parse_target);
        run_leave(&self->run);
        expect(self, ")");
        return inner;
    }
    node *name = make_leaf(self, NODE_NAME, expect_name(self));
    if (!accept(self, "."))
        return name;
    node *field = make(self, NODE_ATTRIBUTE, name);
    field->constant = expect_name(self);
    return field;
}

static node *parse_if(parser *self) {
    node *first = NULL, **link = &first;
    do {
        node *branch = *link = make(self, NODE_IF, parse_tuple(self, parse_or));
        branch->body = parse_block(self, self->in_loop);
        link = &branch->otherwise;
    } while (accept(self, "elif"));
    if (accept(self, "else"))
        *link = parse_block(self, self->in_loop);
    expect(self, "endif");
    return first;
}

static node *parse_for(parser *self) {
    node *loop = make(self, NODE_FOR, NULL);
    loop->list = parse_tuple(self, parse_target);
    expect(self, "in");
    loop->subject = parse_tuple(self, parse_or);
    if (accept(self, "if"))
        loop->operand = parse_expression(self);
    if (is_at(self, "recursive"))
        REFUSE(&self->run, "recursive loops are not supported");
    loop->body = parse_block(self, true);
    if (accept(self, "else"))
        loop->otherwise = parse_block(self, self->in_loop);
    expect(self, "endfor");
    return loop;
}

// The rest of a block `set` or `filter`: filters, then the body that they apply to.
static node *parse_capture(parser *self, bool filtered, const char *closer) {
    node *capture = make(self, NODE_CAPTURE, NULL), *result = capture;
    for (; filtered; filtered = accept(self, "|"))
        result = parse_filter(self, result);
    capture->body = parse_block(self, false);
    expect(self, closer);
    return result;
}

static node *parse_set(parser *self) {
    node *set = make(self, NODE_SET, NULL);
    set->list = parse_tuple(self, parse_target);
    set->subject = accept(self, "=") ? parse_tuple(self, parse_expression)
                                     : parse_capture(self, accept(self, "|"), "endset");
    return set;
}

static node *parse_filter_block(parser *self) {
    return make(self, NODE_PRINT, parse_capture(self, true, "endfilter"));
}

static node *parse_parameter(parser *self) {
    node *parameter = make_leaf(self, NODE_KEYWORD, expect_name(self));
    if (accept(self, "="))
        parameter->subject = parse_expression(self);
    return parameter;
}

static node *parse_macro(parser *self) {
    node *macro = make_leaf(self, NODE_MACRO, expect_name(self));
    expect(self, "(");
    macro->list = parse_items(self, parse_parameter, ")");
    macro->body = parse_block(self, false);
    expect(self, "endmacro");
    return macro;
}

static node *parse_generation(parser *self) {
    node *generation = make(self, NODE_GENERATION, NULL);
    generation->body = parse_block(self, false);
    expect(self, "endgeneration");
    return generation;
}

static node *parse_statement(parser *self) {
    static const struct {
        const char *name;
        rule *parse;
    } tags[] = {{"if", parse_if},
                {"for", parse_for},
                {"set", parse_set},
                {"macro", parse_macro},
                {"generation", parse_generation},
                {"filter", parse_filter_block}};
    for (int i = 0; i < COUNT_OF(tags); i++)
        if (accept(self, tags[i].name))
            return tags[i].parse(self);
    value name = expect_name(self);
    if (!spells(name, "break") && !spells(name, "continue"))
        REFUSE(&self->run, "the tag '%.*s' is not supported", TEXT_OF(name));
    if (!self->in_loop)
        REJECT(&self->run, "'%.*s' is not directly inside a loop", TEXT_OF(name));
    return make(self, spells(name, "break") ? NODE_BREAK : NODE_CONTINUE, NULL);
}

static bool is_at_closing_tag(const parser *self) {
    return is_at(self, "elif") || is_at(self, "else") ||
           (self->in.kind == LEXEME_NAME && !strncmp(self->in.token.text, "end", 3));
}

static node *parse_body(parser *self) {
    node *first = NULL, **link = &first;
    while (self->in.kind != LEXEME_END) {
        if (self->in.kind == LEXEME_TEXT) {
            value text = take_token(self);
            if (text.count)
                link = append(link, make(self, NODE_PRINT, make_leaf(self, NODE_CONSTANT, text)));
        } else if (accept(self, "{{")) {
            link = append(link, make(self, NODE_PRINT, parse_tuple(self, parse_expression)));
            expect(self, "}}");
        } else {
            expect(self, "{%");
            if (is_at_closing_tag(self))
                break;
            link = append(link, parse_statement(self));
            expect(self, "%}");
        }
    }
    return first;
}

static bool parse_template(parser *self, const char *source, size_t bytes) {
    if (setjmp(self->run.failure))
        return false;
    self->in = lexer_begin(&self->run, source, bytes);
    self->result.source = self->in.source.text;
    self->result.body = parse_body(self);
    if (self->in.kind != LEXEME_END)
        REJECT(&self->run, "'%.*s' closes nothing", TEXT_OF(self->in.token));
    return true;
}

jinja_template *jinja_parse(const char *source, size_t bytes, osp_error *error) {
    parser self = {.run = {.error = error,
                           .steps_left = JINJA_BASE_STEPS,
                           .limit_bytes = JINJA_TREE_LIMIT_BYTES}};
    bool ok = parse_template(&self, source, bytes);
    buffer_free(&self.run.text);
    if (!ok && error->status == OSP_ERROR_BUDGET)
        error->status = OSP_ERROR_UNSUPPORTED; // the limit is ours, not the user's
    jinja_template *result = ok ? malloc(sizeof *result) : NULL;
    if (!result) {
        if (ok)
            (void)FAIL_MEMORY(error);
        run_free_blocks(self.run.blocks);
        return NULL;
    }
    *result = self.result;
    result->blocks = self.run.blocks;
    result->held_bytes = self.run.used_bytes;
    return result;
}

void jinja_free(jinja_template *self) {
    if (self)
        run_free_blocks(self->blocks);
    free(self);
}

int64_t jinja_held_bytes(const jinja_template *self) {
    return self->held_bytes;
}

bool jinja_mentions(const jinja_template *self, const char *text) {
    return strstr(self->source, text);
}

bool jinja_reads(const jinja_template *self, const char *variable) {
    for (const node *leaf = self->names; leaf; leaf = leaf->otherwise)
        if (spells(leaf->constant, variable))
            return true;
    return false;
}

size_t jinja_marker_bytes(const jinja_template *self, const char *text, size_t bytes) {
    size_t longest = 0;
    for (const node *leaf = self->markers; leaf; leaf = leaf->otherwise) {
        const char *begin = leaf->constant.text, *end = begin + leaf->constant.count;
        while (*begin == ' ' || *begin == '\n')
            begin++;
        while (end[-1] == ' ' || end[-1] == '\n')
            end--;
        size_t length = (size_t)(end - begin);
        if (length > longest && length <= bytes && !memcmp(begin, text, length))
            longest = length;
    }
    return longest;
}
