#include "text/schema/lexers.h"

#include "base/sizes.h"
#include "text/tokenizer/characters.h"

#include <string.h>

static bool is_digit(uint8_t byte) {
    return byte >= '0' && byte <= '9';
}

// Or -1.
static int hex_value(uint8_t byte) {
    const int letter = (byte | 0x20) - 'a';
    return is_digit(byte) ? byte - '0' : letter >= 0 && letter < 6 ? 10 + letter : -1;
}

// ---- Strings

enum {
    BETWEEN_CHARACTERS,
    LAST_BYTE, // of a character in UTF-8; the next two stages come before it
    AFTER_BACKSLASH = LAST_BYTE + 3,
    HEX_DIGITS,                      // four stages
    PAIR_BACKSLASH = HEX_DIGITS + 4, // after a high surrogate
    PAIR_LETTER,
    PAIR_DIGITS, // four stages
};

static bool continue_character(lexer *self, uint8_t byte) {
    const uint8_t lead = (uint8_t)self->detail;
    self->detail = 0;
    self->stage--;
    return character_may_continue(lead, byte);
}

// A surrogate comes only as one of a pair.
static bool continue_code(lexer *self, uint8_t byte) {
    const bool is_second = self->stage >= PAIR_DIGITS;
    const int digits = ++self->stage - (is_second ? PAIR_DIGITS : HEX_DIGITS);
    const int code = self->detail = self->detail * 16 + hex_value(byte);
    if (digits == 4) {
        self->stage =
            !is_second && code >> 10 == 0xd800 >> 10 ? PAIR_BACKSLASH : BETWEEN_CHARACTERS;
        self->detail = 0;
    }
    return hex_value(byte) >= 0 && (digits == 1   ? !is_second || code == 0xd
                                    : digits == 2 ? (code >> 2 == 0xdc >> 2) == is_second
                                                  : true);
}

static bool continue_string(lexer *self, uint8_t byte) {
    if (self->stage < AFTER_BACKSLASH)
        return continue_character(self, byte);
    if (self->stage == AFTER_BACKSLASH) {
        self->stage = byte == 'u' ? HEX_DIGITS : BETWEEN_CHARACTERS;
        return byte && strchr("\"\\/bfnrtu", byte);
    }
    if (self->stage == PAIR_BACKSLASH || self->stage == PAIR_LETTER)
        return byte == (self->stage++ == PAIR_BACKSLASH ? '\\' : 'u');
    return continue_code(self, byte);
}

lexing lex_string(lexer *self, int64_t least, int64_t most, uint8_t byte) {
    if (self->stage)
        return continue_string(self, byte) ? BYTE_TAKEN : BYTE_REFUSED;
    if (byte == '"')
        return self->count >= least ? BYTE_ENDS : BYTE_REFUSED;
    if (self->count++ == most || byte < ' ' || !character_may_begin(byte))
        return BYTE_REFUSED;
    if (byte == '\\')
        self->stage = AFTER_BACKSLASH;
    if (byte >= 0x80) {
        self->stage = (uint8_t)(LAST_BYTE + character_bytes((char)byte) - 2);
        self->detail = byte;
    }
    return BYTE_TAKEN;
}

// ---- Formats. In a shape, a run of y, m, d, h or s is a year, a month, a day, an hour, or minutes
// or seconds; x is a hexadecimal digit, and v is one from 8 to b. The rest stands for itself.

static int64_t days_of(int64_t year, int64_t month) {
    const bool leap = year % 4 == 0 && (year % 100 || year % 400 == 0);
    return month == 2 ? 28 + leap : 30 + (month + month / 8) % 2;
}

// Whether `digits`, which end at `at`, leave a valid number to the run.
static bool may_become_valid(const char *at, int64_t digits) {
    const int64_t span = *at == 'y' ? 10000 : 100;
    int64_t unit = 1;
    for (const char *later = at + 1; *later == *at; later++)
        unit *= 10;
    const int64_t all = digits * unit, lowest = all % span;
    const int64_t most = *at == 'y'   ? 9999
                         : *at == 'm' ? 12
                         : *at == 'd' ? days_of(all / 10000, all / 100 % 100)
                         : *at == 'h' ? 23
                                      : 59;
    return lowest <= most && lowest + unit > (*at != 'h' && *at != 's');
}

lexing lex_shaped(lexer *self, const char *shape, uint8_t byte) {
    const char *at = shape + self->detail++;
    bool fits = byte == (uint8_t)*at;
    if (*at == 'x' || *at == 'v')
        fits = *at == 'x' ? hex_value(byte) >= 0 : hex_value(byte) >> 2 == 2;
    else if (strchr("ymdhs", *at))
        fits = is_digit(byte) && may_become_valid(at, self->count = self->count * 10 + byte - '0');
    return !fits ? BYTE_REFUSED : at[1] ? BYTE_TAKEN : BYTE_ENDS;
}

// ---- Numbers

enum {
    BEFORE_NUMBER,
    AFTER_MINUS,
    AFTER_ZERO,
    IN_WHOLE,
    AFTER_POINT,
    IN_FRACTION,
    AFTER_E,
    AFTER_SIGN,
    IN_EXPONENT,
    NO_NUMBER,
    NEGATIVE = 0x80, // beside the stage
};

enum { MOST_DIGITS = 19, MOST_EXPONENT_DIGITS = 2 };

static int stage_after(int stage, uint8_t byte) {
    const bool is_whole = stage == AFTER_ZERO || stage == IN_WHOLE;
    if (is_digit(byte))
        return stage <= AFTER_MINUS   ? byte == '0' ? AFTER_ZERO : IN_WHOLE
               : stage == AFTER_ZERO  ? NO_NUMBER
               : stage == IN_WHOLE    ? IN_WHOLE
               : stage <= IN_FRACTION ? IN_FRACTION
                                      : IN_EXPONENT;
    if (byte == '.' && is_whole)
        return AFTER_POINT;
    if ((byte | 0x20) == 'e' && (is_whole || stage == IN_FRACTION))
        return AFTER_E;
    if ((byte == '-' || byte == '+') && stage == AFTER_E)
        return AFTER_SIGN;
    return byte == '-' && stage == BEFORE_NUMBER ? AFTER_MINUS : NO_NUMBER;
}

// Saturates at INT64_MAX, which lies beyond every range.
static int64_t shifted(int64_t value, int places, int digit) {
    for (; places; places--)
        value = value > (INT64_MAX - digit) / 10 ? INT64_MAX : value * 10 + digit;
    return value;
}

// Whether the range has a value whose size is from `lowest` to `highest`, with the lexer's sign.
static bool meets(const lexer *self, const schema_node *node, int64_t lowest, int64_t highest) {
    return self->stage & NEGATIVE
               ? max64(max64(lowest, 1), -node->most) <= min64(highest, -node->least)
               : max64(lowest, node->least) <= min64(highest, node->most);
}

// How many of the node's decimal places lie beyond the digits so far.
static int open_places(const lexer *self, const schema_node *node) {
    return node->decimals - ((self->stage & ~NEGATIVE) == IN_FRACTION ? self->detail : 0);
}

static bool may_reach_range(const lexer *self, const schema_node *node) {
    const int stage = self->stage & ~NEGATIVE;
    int places = open_places(self, node);
    if (stage == AFTER_MINUS)
        return meets(self, node, 0, INT64_MAX);
    if (stage >= AFTER_E || places < (stage == AFTER_POINT))
        return false;
    int64_t lowest = shifted(self->count, places, 0), highest = shifted(self->count, places, 9);
    for (; stage == IN_WHOLE && lowest < INT64_MAX && !meets(self, node, lowest, highest);
         lowest = shifted(lowest, 1, 0))
        highest = shifted(highest, 1, 9);
    return meets(self, node, lowest, highest);
}

// `detail` counts the digits of the present part, and `count` is all digits as one number.
bool lex_number(lexer *self, const schema_node *node, uint8_t byte) {
    const int stage = stage_after(self->stage & ~NEGATIVE, byte);
    if (stage == NO_NUMBER)
        return false;
    self->stage = (uint8_t)(stage | (stage == AFTER_MINUS ? NEGATIVE : self->stage & NEGATIVE));
    self->detail = is_digit(byte) ? self->detail + 1 : 0;
    if (node->kind == NODE_NUMBER)
        return self->detail <= (stage == IN_EXPONENT ? MOST_EXPONENT_DIGITS : MOST_DIGITS);
    if (is_digit(byte))
        self->count = shifted(self->count, 1, byte - '0');
    return may_reach_range(self, node);
}

bool number_may_end(const lexer *self, const schema_node *node) {
    const int stage = self->stage & ~NEGATIVE;
    if (stage != AFTER_ZERO && stage != IN_WHOLE && stage != IN_FRACTION && stage != IN_EXPONENT)
        return false;
    if (node->kind == NODE_NUMBER)
        return true;
    const int64_t size = shifted(self->count, open_places(self, node), 0);
    return meets(self, node, size, size);
}
