#include "base/duration.h"

#include "base/decimal.h"
#include "base/sizes.h"

#include <stdio.h>

duration_text duration_format(double seconds) {
    static const struct {
        double seconds;
        const char *name;
    } units[] = {{86400, "days"}, {3600, "hours"}, {60, "minutes"}, {1, "seconds"}};
    int unit = 0;
    while (unit + 1 < COUNT_OF(units) && seconds < 2 * units[unit].seconds)
        unit++;
    duration_text result;
    snprintf(result.text, sizeof result.text, "%s %s",
             decimal_round(seconds / units[unit].seconds, 3).text, units[unit].name);
    return result;
}
