#include "settings/truth.h"

#include "base/sizes.h"

#include <strings.h>

bool truth_parse(const char *text, bool *truth) {
    static const char *const words[][2] = {
        {"false", "true"}, {"no", "yes"}, {"0", "1"}, {"f", "t"}, {"n", "y"}};
    for (int i = 0; i < COUNT_OF(words); i++)
        for (int value = 0; value < 2; value++)
            if (!strcasecmp(text, words[i][value])) {
                *truth = value;
                return true;
            }
    return false;
}
