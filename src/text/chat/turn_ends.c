#include "text/chat/turn_ends.h"

#include <stdlib.h>

bool turn_ends_init(turn_ends *self, int32_t vocabulary_size, osp_error *error) {
    self->uses = calloc((size_t)vocabulary_size, sizeof *self->uses);
    self->count = self->uses ? vocabulary_size : 0;
    return self->uses || FAIL_MEMORY(error);
}

void turn_ends_free(turn_ends *self) {
    free(self->uses);
}

void turn_ends_note(turn_ends *self, int32_t id, token_use use) {
    if (id >= 0 && id < self->count)
        self->uses[id] |= use;
}

static int list_use(const turn_ends *self, token_use use, int32_t ids[EOS_ID_LIMIT]) {
    int count = 0;
    for (int32_t id = 0; id < self->count && count < EOS_ID_LIMIT; id++)
        if ((self->uses[id] & (use | WITHIN_TURN)) == use)
            ids[count++] = id;
    return count;
}

int turn_ends_list(const turn_ends *self, int32_t ids[EOS_ID_LIMIT]) {
    int count = list_use(self, ENDS_REPLY, ids);
    return count ? count : list_use(self, ENDS_HISTORY, ids);
}
