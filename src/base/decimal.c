#include "base/decimal.h"

#include <locale.h>
#include <stdio.h>
#include <stdlib.h>

// Switches only this thread's locale. glibc has a static object for "C", so this cannot fail.
static locale_t enter_c_locale(void) {
    return uselocale(newlocale(LC_ALL_MASK, "C", (locale_t)0));
}

static void leave_c_locale(locale_t before) {
    freelocale(uselocale(before));
}

double decimal_parse(const char *text, char **end) {
    locale_t before = enter_c_locale();
    double value = strtod(text, end);
    leave_c_locale(before);
    return value;
}

decimal_text decimal_round(double value, int digits) {
    decimal_text result;
    locale_t before = enter_c_locale();
    snprintf(result.text, sizeof result.text, "%.*g", digits, value);
    leave_c_locale(before);
    return result;
}

decimal_text decimal_format(double value) {
    for (int digits = 15; digits < 17; digits++) {
        decimal_text result = decimal_round(value, digits);
        if (decimal_parse(result.text, NULL) == value)
            return result;
    }
    return decimal_round(value, 17);
}
