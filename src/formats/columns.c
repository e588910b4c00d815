#include "formats/columns.h"

#include "base/sizes.h"
#include "base/utf8.h"

#include <string.h>
#include <strings.h>

typedef enum { UNKNOWN, ANY_KIND, IDS, CHAT, SHAREGPT, PAIR, ALPACA, TEXT } row_kind;

static const struct {
    const char *name;
    row_kind kind;
} known[] = {
    {"text", TEXT},
    {"prompt", PAIR},
    {"completion", PAIR},
    {"messages", CHAT},
    {"conversations", SHAREGPT},
    {"instruction", ALPACA},
    {"input", ALPACA},
    {"output", ALPACA},
    {"input_ids", IDS},
    {"labels", IDS},
    {"attention_mask", IDS},
    {"assistant_masks", IDS},
    {"completion_mask", IDS},
    {"loss_mask", IDS},
    {"system", ANY_KIND},
    {"history", ANY_KIND},
    {"tools", ANY_KIND},
    {"documents", ANY_KIND},
    {"chat_template_kwargs", ANY_KIND},
};

static row_kind kind_of(const char *name) {
    for (int i = 0; i < COUNT_OF(known); i++)
        if (!strcasecmp(name, known[i].name))
            return known[i].kind;
    return UNKNOWN;
}

static bool refuse_name(const column_entry *entry, osp_error *error) {
    if (kind_of(entry->theirs) != UNKNOWN)
        return FAIL(error, OSP_ERROR_USAGE,
                    "--column takes Overspill's name first; did you mean --column %s=%s?",
                    entry->theirs, entry->ours);
    column_list names = {""};
    for (int i = 0; i < COUNT_OF(known); i++)
        column_list_add(&names, known[i].name);
    return FAIL(error, OSP_ERROR_USAGE,
                "--column begins with \"%s\", but must begin with one of %s", entry->ours,
                names.text);
}

bool columns_add(column_map *self, const char *text, osp_error *error) {
    const size_t bytes = strcspn(text, "=");
    if (!bytes || !text[bytes] || bytes >= COLUMN_NAME_BYTES ||
        strlen(text + bytes + 1) >= COLUMN_NAME_BYTES)
        return FAIL(error, OSP_ERROR_USAGE,
                    "--column is \"%.80s\", but must be like prompt=question, with names of at "
                    "most %d bytes",
                    text, COLUMN_NAME_BYTES - 1);
    column_entry entry = {0};
    memcpy(entry.ours, text, bytes);
    snprintf(entry.theirs, sizeof entry.theirs, "%s", text + bytes + 1);
    if (*entry.theirs && kind_of(entry.ours) == UNKNOWN)
        return refuse_name(&entry, error);
    for (int i = 0; i < self->count; i++)
        if (!strcasecmp(self->entries[i].ours, entry.ours))
            return FAIL(error, OSP_ERROR_USAGE, "--column names \"%s\" twice", entry.ours);
    if (self->count == COLUMN_LIMIT)
        return FAIL(error, OSP_ERROR_USAGE, "--column may be given at most %d times", COLUMN_LIMIT);
    self->entries[self->count++] = entry;
    return true;
}

int columns_find(const column_map *self, const char *theirs) {
    for (int i = 0; self && *theirs && i < self->count; i++)
        if (!strcasecmp(self->entries[i].theirs, theirs))
            return i;
    return -1;
}

bool columns_hide(const column_map *self, unsigned applied, const char *name) {
    const row_kind kind = kind_of(name);
    for (int i = 0; i < self->count; i++) {
        const column_entry *entry = &self->entries[i];
        const row_kind asked = *entry->theirs ? kind_of(entry->ours) : ANY_KIND;
        if (applied >> i & 1 &&
            (!strcasecmp(name, entry->ours) || !strcasecmp(name, entry->theirs) ||
             (asked > ANY_KIND && kind > ANY_KIND && kind != asked)))
            return true;
    }
    return false;
}

bool column_is_answer(const char *ours) {
    return !strcasecmp(ours, "completion") || !strcasecmp(ours, "output") ||
           !strcasecmp(ours, "labels");
}

void column_list_add(column_list *self, const char *name) {
    enum { MOST_NAME_BYTES = 40 };
    const size_t used = strlen(self->text), room = sizeof self->text - used;
    const int bytes = (int)utf8_valid_bytes(name, strnlen(name, MOST_NAME_BYTES));
    if (room > MOST_NAME_BYTES + sizeof ", \"\", ...")
        snprintf(self->text + used, room, "%s\"%.*s\"", used ? ", " : "", bytes, name);
    else if (self->text[used - 1] == '"')
        snprintf(self->text + used, room, ", ...");
}

column_list column_list_of(json_object *row) {
    column_list names = {""};
    json_object_iter field;
    json_object_object_foreachC(row, field) {
        column_list_add(&names, field.key);
    }
    return names;
}

bool columns_explain(const column_list *found, osp_error *error) {
    const osp_error cause = *error;
    if (!*found->text)
        return FAIL(error, cause.status, "%s; found no column", cause.message);
    return FAIL(error, cause.status,
                "%s; found %s. Map other names with --column, as in --column prompt=question",
                cause.message, found->text);
}
