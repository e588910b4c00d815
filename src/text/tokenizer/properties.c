#include "text/tokenizer/properties.h"

#include "base/sizes.h"
#include "text/tokenizer/pattern.h"

#include <ctype.h>
#include <string.h>

enum { NAME_LIMIT_BYTES = 48 };

#define GRAPHIC "\\p{L}\\p{M}\\p{N}\\p{P}\\p{S}\\p{Cf}\\p{Co}"
#define LATIN_NUMBERS "²³¹¼½¾" // which Oniguruma counts to \p{Word}, except in a class

// Names that PCRE2 lacks. Each stands for a property that it has, or for a [class].
static const char *const synonyms[][2] = {
    {"letter", "L"},
    {"casedletter", "L&"},
    {"uppercaseletter", "Lu"},
    {"lowercaseletter", "Ll"},
    {"titlecaseletter", "Lt"},
    {"modifierletter", "Lm"},
    {"otherletter", "Lo"},
    {"mark", "M"},
    {"combiningmark", "M"},
    {"nonspacingmark", "Mn"},
    {"spacingmark", "Mc"},
    {"enclosingmark", "Me"},
    {"number", "N"},
    {"decimalnumber", "Nd"},
    {"digit", "Nd"},
    {"letternumber", "Nl"},
    {"othernumber", "No"},
    {"punctuation", "P"},
    {"punct", "P"},
    {"connectorpunctuation", "Pc"},
    {"dashpunctuation", "Pd"},
    {"openpunctuation", "Ps"},
    {"closepunctuation", "Pe"},
    {"initialpunctuation", "Pi"},
    {"finalpunctuation", "Pf"},
    {"otherpunctuation", "Po"},
    {"symbol", "S"},
    {"mathsymbol", "Sm"},
    {"currencysymbol", "Sc"},
    {"modifiersymbol", "Sk"},
    {"othersymbol", "So"},
    {"separator", "Z"},
    {"spaceseparator", "Zs"},
    {"lineseparator", "Zl"},
    {"paragraphseparator", "Zp"},
    {"other", "C"},
    {"control", "Cc"},
    {"cntrl", "Cc"},
    {"format", "Cf"},
    {"surrogate", "Cs"},
    {"privateuse", "Co"},
    {"unassigned", "Cn"},
    {"assigned", "^Cn"},
    {"alnum", "[\\p{Alphabetic}\\p{Nd}]"},
    {"blank", "[\\t\\p{Zs}]"},
    {"graph", "[" GRAPHIC "]"},
    {"print", "[" GRAPHIC "\\p{Zs}]"},
    {"word", "[\\p{Alphabetic}\\p{M}\\p{Nd}\\p{Pc}]"},
    {"xdigit", "ASCIIHexDigit"},
    {"posixpunct", "[\\p{P}\\p{S}]"},
};

static const char *meaning_of(const char *name) {
    for (int i = 0; i < COUNT_OF(synonyms); i++)
        if (!strcmp(name, synonyms[i][0]))
            return synonyms[i][1];
    return name;
}

static bool is_script(const char *name) {
    char probe[NAME_LIMIT_BYTES + 8];
    int fault;
    size_t offset;
    snprintf(probe, sizeof probe, "\\p{sc:%s}", name);
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)probe, PCRE2_ZERO_TERMINATED, PCRE2_UTF, &fault, &offset, NULL);
    bool known = code;
    pcre2_code_free(code);
    return known;
}

size_t translate_property(const char *at, bool in_class, buffer *out) {
    size_t length = strcspn(at, "}"), bytes = 0;
    if (at[2] != '{' || !at[length] || length > NAME_LIMIT_BYTES)
        return 0;
    bool negated = (at[1] == 'P') != (at[3] == '^');
    char name[NAME_LIMIT_BYTES] = {0};
    for (size_t i = 3 + (at[3] == '^'); i < length; i++)
        if (!strchr(" _-", at[i]))
            name[bytes++] = (char)tolower((unsigned char)at[i]);
    const char *meaning = meaning_of(name);
    if (*meaning != '[') // without "sc:", PCRE2 would add a script's extensions
        buffer_format(out, "\\%c{%s%s}", negated ? 'P' : 'p', is_script(name) ? "sc:" : "",
                      meaning);
    else if (!in_class)
        buffer_format(out, "[%s%s%s", negated ? "^" : "", strcmp(name, "word") ? "" : LATIN_NUMBERS,
                      meaning + 1);
    else if (!negated)
        buffer_append(out, meaning + 1, strlen(meaning) - 2);
    else
        return 0;
    return length + 1;
}
