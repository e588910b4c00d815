#include "generate/prompt_lookup.h"

enum { LONGEST_MATCH = 8 };

int32_t prompt_lookup(int32_t *ids, int32_t known, int32_t limit) {
    int32_t best_length = 0, best_end = 0;
    for (int32_t end = known - 1; end > 0 && best_length < LONGEST_MATCH; end--) {
        int32_t length = 0;
        while (length < end && length < LONGEST_MATCH &&
               ids[end - 1 - length] == ids[known - 1 - length])
            length++;
        if (length > best_length)
            best_length = length, best_end = end;
    }
    if (!best_length)
        return 0;
    // The copy may run on into the draft itself, as a repeating text would.
    for (int32_t i = 0; i < limit; i++)
        ids[known + i] = ids[best_end + i];
    return limit;
}
