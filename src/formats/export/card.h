// An export's model card. Its last line has a checksum of the rest, by which a card that nobody has
// edited is told from a user's own README.md.
#pragma once

#include "base/json.h"

#define CARD_FILE "README.md"

// Both objects may be NULL, or hold anything: none of it becomes markup.
typedef struct {
    json_object *names; // "base", to show; and "hub_base", as OWNER/NAME
    json_object *run;   // with the keys of a checkpoint's state.json, or of a run's record
    bool of_adapter;
} card_facts;

void card_format(const card_facts *facts, buffer *text);

typedef enum { CARD_ABSENT, CARD_OURS, CARD_OTHERS } card_writer;
bool card_find_writer(const char *folder, card_writer *writer, osp_error *error);
