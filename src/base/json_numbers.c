// Numbers that print again as they were written.
#include "base/json.h"

#include <ctype.h>
#include <json_visit.h>
#include <math.h>
#include <string.h>

// json-c keeps the source text of a double, but not of an integer. So an integer that it would
// change gets this exponent before parsing, and the exponent is then cut from the kept text. A
// number that already ends in E-0, E-00 and so on gains one more zero, and loses that instead.
static const char disguise[] = "E-0";

enum { SAFE_DIGITS = 18 }; // always fit in 64 bits

static size_t zero_exponent_bytes(const char *number, size_t bytes) {
    size_t at = bytes;
    while (at && number[at - 1] == '0')
        at--;
    return at < bytes && at >= 2 && !memcmp(number + at - 2, disguise, 2) ? bytes - at + 2 : 0;
}

static const char *disguise_of(const char *number, size_t bytes) {
    size_t digits = 0, sign = *number == '-';
    while (sign + digits < bytes && isdigit((unsigned char)number[sign + digits]))
        digits++;
    if (sign + digits < bytes)
        return zero_exponent_bytes(number, bytes) ? "0" : NULL;
    return digits > SAFE_DIGITS || (sign && digits == 1 && number[1] == '0') ? disguise : NULL;
}

// Leaves `disguised` empty if no number needs it.
static void disguise_numbers(const char *text, size_t bytes, buffer *disguised) {
    size_t copied = 0;
    for (size_t at = 0; at < bytes; at++) {
        if (text[at] == '"' || text[at] == '\'') {
            for (char quote = text[at++]; at < bytes && text[at] != quote; at++)
                at += text[at] == '\\';
        } else if (text[at] == '-' || isdigit((unsigned char)text[at])) {
            size_t begin = at;
            while (at + 1 < bytes && text[at + 1] && strchr("0123456789+-.eE", text[at + 1]))
                at++;
            const char *suffix = disguise_of(text + begin, at + 1 - begin);
            if (!suffix)
                continue;
            buffer_append(disguised, text + copied, at + 1 - copied);
            buffer_append_text(disguised, suffix);
            copied = at + 1;
        }
    }
    if (copied)
        buffer_append(disguised, text + copied, bytes - copied);
}

static int drop_disguise(json_object *value, int flags, json_object *parent, const char *key,
                         size_t *index, void *context) {
    (void)flags, (void)parent, (void)key, (void)index, (void)context;
    char *text =
        json_object_is_type(value, json_type_double) ? json_object_get_userdata(value) : NULL;
    size_t bytes = text ? strlen(text) : 0, exponent = zero_exponent_bytes(text, bytes);
    if (text && exponent)
        text[bytes - (exponent == strlen(disguise) ? exponent : 1)] = 0;
    return JSON_C_VISIT_RETURN_CONTINUE;
}

bool json_parse_exactly(const char *text, size_t bytes, json_object **value, osp_error *error) {
    buffer disguised = {0};
    disguise_numbers(text, bytes, &disguised);
    if (!disguised.size && !disguised.failed)
        return json_parse(text, bytes, value, error);
    *value = NULL;
    bool ok =
        buffer_check(&disguised, error) && json_parse(disguised.data, disguised.size, value, error);
    buffer_free(&disguised);
    if (ok)
        json_c_visit(*value, 0, drop_disguise, NULL);
    return ok;
}

bool json_is_nan(json_object *value) {
    return json_object_is_type(value, json_type_double) && isnan(json_object_get_double(value));
}

bool json_is_integer(json_object *value) {
    const char *text =
        json_object_is_type(value, json_type_double) ? json_object_get_userdata(value) : NULL;
    return text ? !strpbrk(text, ".eE") : json_object_is_type(value, json_type_int);
}
