// A reply may lead up to its value with marks, and with reasoning between them. That part is
// matched in symbols: a byte of an ordinary token, or a whole control token.
#include "text/schema/constraint.h"

#include "base/sizes.h"
#include "text/schema/matcher.h"
#include "text/schema/token_index.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST_CONTROL = 256, MARK_SYMBOLS = 64, LEADING_BLANKS = 2 };

typedef enum { OPENS_REASONING, CLOSES_REASONING, OPENS_ANSWER, OPENS_CALL, MARKS } mark_kind;

typedef struct {
    int32_t symbols[MARK_SYMBOLS];
    int count;
    int lead; // symbols that only a mark after the reasoning has
} mark;

typedef enum { BEFORE_ANSWER, IN_REASONING, IN_VALUE, IN_CALL, DEAD_END } stretch;

typedef struct {
    stretch stretch;
    match_state value; // before the answer too, for as long as a value could have begun
    unsigned marks;    // bits of those that match so far
    int matched, blanks;
    bool has_reasoned;
} position;

struct constraint {
    constraint_setting setting;
    mark marks[MARKS];
    position now;
    position path[LONGEST_TOKEN_BYTES + 1]; // after each byte of the token that is being tried
    matcher_memory matcher;
};

static_assert(sizeof(constraint) <= CONSTRAINT_BYTES, "the budget has to know");

// ---- Symbols

static const control_token *find_control(const constraint *self, int32_t id, const char *text) {
    const reply_facts *format = self->setting.format;
    for (int i = 0; format && i < format->control_count; i++) {
        const control_token *each = &format->controls[i];
        if (text ? !strncmp(text, each->text, each->bytes) : each->id == id)
            return each;
    }
    return NULL;
}

static void extend_mark(const constraint *self, mark *spelled, const char *text) {
    while (text && *text && spelled->count < MARK_SYMBOLS) {
        const control_token *control = find_control(self, TOKEN_NONE, text);
        spelled->symbols[spelled->count++] = control ? FIRST_CONTROL + control->id : (uint8_t)*text;
        text += control ? control->bytes : 1;
    }
}

static position before_answer(const constraint *self, match_state value, bool has_reasoned) {
    position at = {BEFORE_ANSWER, value, .has_reasoned = has_reasoned};
    for (mark_kind kind = has_reasoned ? OPENS_ANSWER : 0; kind < MARKS; kind++)
        at.marks |= (unsigned)(kind != CLOSES_REASONING && self->marks[kind].count) << kind;
    return at;
}

static position step_before_answer(constraint *self, position at, int32_t symbol) {
    if (!at.matched && (symbol == '\n' || symbol == ' '))
        return at.blanks++ < LEADING_BLANKS ? at : (position){.stretch = DEAD_END};
    if (!at.matched && symbol > ' ' && symbol < FIRST_CONTROL && !self->marks[OPENS_ANSWER].count) {
        const match_state value = match_step(&self->matcher, at.value, (uint8_t)symbol);
        if (match_is_alive(value))
            return (position){.stretch = IN_VALUE, .value = value};
    }
    for (mark_kind kind = 0; kind < MARKS; kind++) {
        const mark *each = &self->marks[kind];
        const int next = at.matched + (at.has_reasoned ? 0 : each->lead);
        if (!(at.marks >> kind & 1) || each->symbols[next] != symbol)
            at.marks &= ~(1u << kind);
        else if (next + 1 == each->count)
            return (position){.stretch = kind == OPENS_REASONING ? IN_REASONING
                                         : kind == OPENS_ANSWER  ? IN_VALUE
                                                                 : IN_CALL,
                              .value = at.value};
    }
    at.matched++;
    return at.marks ? at : (position){.stretch = DEAD_END};
}

static position step(constraint *self, position at, int32_t symbol) {
    const mark *end = &self->marks[CLOSES_REASONING];
    switch (at.stretch) {
    case BEFORE_ANSWER:
        return step_before_answer(self, at, symbol);
    case IN_REASONING:
        at.matched =
            symbol == end->symbols[at.matched] ? at.matched + 1 : symbol == end->symbols[0];
        return at.matched == end->count ? before_answer(self, at.value, true) : at;
    case IN_VALUE:
        if (symbol >= FIRST_CONTROL)
            return (position){.stretch = DEAD_END};
        at.value = match_step(&self->matcher, at.value, (uint8_t)symbol);
        at.stretch = match_is_alive(at.value) ? IN_VALUE : DEAD_END;
        return at;
    default:
        return at;
    }
}

// ---- Tokens

static bool ends_row(const constraint *self, int32_t id) {
    for (int i = 0; i < self->setting.end_count; i++)
        if (self->setting.end_ids[i] == id)
            return true;
    return false;
}

// A token without bytes is a symbol of its own, like a control token.
static position after_token(constraint *self, int32_t id) {
    const token_index *index = self->setting.index;
    position at = self->now;
    if (id >= index->count || !token_length(index, id) || find_control(self, id, NULL))
        return step(self, at, FIRST_CONTROL + id);
    for (int i = 0; i < token_length(index, id); i++)
        at = step(self, at, token_bytes(index, id)[i]);
    return at;
}

bool constraint_allows(constraint *self, int32_t id) {
    if (!ends_row(self, id))
        return after_token(self, id).stretch != DEAD_END;
    return self->now.stretch == IN_CALL ||
           (self->now.stretch == IN_VALUE && match_may_end(&self->matcher, self->now.value));
}

// A walk through the trie that the sorted tokens form. It sets `allowed` to `verdict` for those
// that come through, or if that is 0, for those that do not.
static void try_run(constraint *self, const token_run *run, position from, uint8_t *allowed,
                    int64_t count, uint8_t verdict) {
    const token_index *index = self->setting.index;
    self->path[0] = from;
    for (int32_t i = 0, taken = 0; i < run->count;) {
        const int32_t id = run->ids[i];
        taken = (int32_t)min64(taken, run->shared[i++]);
        for (; taken < token_length(index, id) && self->path[taken].stretch != DEAD_END; taken++)
            self->path[taken + 1] = step(self, self->path[taken], token_bytes(index, id)[taken]);
        const bool passes = self->path[taken].stretch != DEAD_END;
        if (passes == verdict && id < count)
            allowed[id] = verdict;
        while (verdict && !passes && i < run->count && run->shared[i] >= taken)
            i = run->later[i];
    }
}

// Those with 1 to `most` characters. A loop of fixed length is one that the compiler vectorizes.
static void allow_short(uint8_t *restrict allowed, const uint8_t *restrict characters,
                        int64_t count, uint8_t most) {
    enum { BLOCK = 64 };
    int64_t first = 0;
    for (; first + BLOCK <= count; first += BLOCK)
        for (int i = 0; i < BLOCK; i++)
            allowed[first + i] = (uint8_t)(characters[first + i] - 1) < most;
    for (; first < count; first++)
        allowed[first] = (uint8_t)(characters[first] - 1) < most;
}

static void mask_value(constraint *self, uint8_t *allowed, int64_t count) {
    const token_index *index = self->setting.index;
    position outside = self->now;
    int64_t room = 0;
    memset(allowed, 0, (size_t)count);
    if (outside.stretch == IN_VALUE)
        outside.value = match_outside_strings(&self->matcher, outside.value, &room);
    if (room)
        allow_short(allowed, index->plain_characters, min64(count, index->count),
                    (uint8_t)min64(room, LONGEST_TOKEN_BYTES));
    if (match_is_alive(outside.value))
        try_run(self, &index->plain, outside, allowed, count, 1);
    try_run(self, &index->others, self->now, allowed, count, 1);
}

void constraint_mask(constraint *self, uint8_t *allowed, int64_t count) {
    const constraint_setting *setting = &self->setting;
    const stretch now = self->now.stretch;
    if (now == IN_REASONING || now == IN_CALL)
        memset(allowed, 1, (size_t)count);
    else
        mask_value(self, allowed, count);
    if (now == IN_REASONING)
        try_run(self, &setting->index->others, self->now, allowed, count, 0);
    const int controls = setting->format ? setting->format->control_count : 0;
    for (int i = 0; i < controls + setting->end_count; i++) {
        const int32_t id =
            i < controls ? setting->format->controls[i].id : setting->end_ids[i - controls];
        if (id < count)
            allowed[id] = constraint_allows(self, id);
    }
}

static void move_to(constraint *self, position next) {
    self->now = next;
    if (next.stretch == IN_VALUE)
        self->now.value = match_keep(&self->matcher, next.value);
}

void constraint_advance(constraint *self, int32_t id) {
    if (!ends_row(self, id))
        move_to(self, after_token(self, id));
}

bool constraint_take_text(constraint *self, const char *text, size_t bytes) {
    for (size_t i = 0; i < bytes; i++)
        move_to(self, step(self, self->now, (uint8_t)text[i]));
    return self->now.stretch != DEAD_END;
}

bool constraint_is_done(const constraint *self) {
    return self->now.stretch == IN_VALUE && match_is_done(&self->matcher, self->now.value);
}

// ---- Lifetime

static void spell_marks(constraint *self, const reply_framing *framing) {
    const char *const texts[MARKS] = {framing->reasoning_open, framing->reasoning_close,
                                      framing->answer_open,
                                      self->setting.may_call ? framing->call_open : NULL};
    for (mark_kind kind = 0; kind < MARKS; kind++) {
        mark *each = &self->marks[kind];
        extend_mark(self, each, texts[kind] && kind >= OPENS_ANSWER ? framing->next_message : NULL);
        each->lead = each->count;
        extend_mark(self, each, texts[kind]);
    }
    // Only a token that is not plain may end the reasoning.
    mark *end = &self->marks[CLOSES_REASONING];
    const int32_t last = end->count ? end->symbols[end->count - 1] : 0;
    if (last < FIRST_CONTROL && last != '>')
        end->count = self->marks[OPENS_REASONING].count = 0;
}

constraint *constraint_open(const constraint_setting *setting, osp_error *error) {
    constraint *self = calloc(1, sizeof *self);
    if (!self) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    self->setting = *setting;
    self->matcher.schema = setting->schema;
    if (setting->format)
        spell_marks(self, &setting->format->framing);
    const match_state start = match_begin(&self->matcher);
    self->now = before_answer(self, start, setting->stage != REPLY_AT_START);
    if (setting->stage == REPLY_IN_REASONING && self->marks[CLOSES_REASONING].count)
        self->now = (position){.stretch = IN_REASONING, .value = start};
    return self;
}

void constraint_close(constraint *self) {
    free(self);
}
