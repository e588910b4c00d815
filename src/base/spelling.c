#include "base/spelling.h"

#include "base/sizes.h"

#include <ctype.h>
#include <string.h>

enum { MOST_EDITS = 2, LETTERS_PER_EDIT = 4 };

static bool same_letter(char a, char b) {
    return tolower((unsigned char)a) == tolower((unsigned char)b);
}

// Whether a is within `edits` of b, counting each letter added, dropped, changed or swapped.
static bool is_within(const char *a, const char *b, int edits) {
    for (; *a && same_letter(*a, *b); a++)
        b++;
    if (!*a || !*b)
        return strlen(a) + strlen(b) <= (size_t)edits;
    return edits-- &&
           (is_within(a + 1, b, edits) || is_within(a, b + 1, edits) ||
            is_within(a + 1, b + 1, edits) ||
            (same_letter(a[0], b[1]) && same_letter(a[1], b[0]) && is_within(a + 2, b + 2, edits)));
}

void spelling_consider(spelling *self, const char *known) {
    int allowed = (int)min64(MOST_EDITS, (int64_t)strlen(known) / LETTERS_PER_EDIT), edits = 0;
    while (edits <= allowed && !is_within(self->typed, known, edits))
        edits++;
    if (edits <= allowed && (!self->meant || edits < self->edits)) {
        self->meant = known;
        self->edits = edits;
    }
}
