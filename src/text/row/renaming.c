#include "text/row/renaming.h"

#include "text/row/fields.h"

// A bit for each entry whose column the row has, or that only hides one.
static unsigned entries_for(json_object *row, const column_map *columns) {
    unsigned applied = 0;
    for (int i = 0; columns && i < columns->count; i++) {
        const char *name = columns->entries[i].theirs;
        applied |= (unsigned)(!*name || row_field(row, name) || row_field_is_null(row, name)) << i;
    }
    return applied;
}

bool row_rename(json_object *row, const column_map *columns, allowance *memory,
                json_object **renamed, osp_error *error) {
    const unsigned applied = entries_for(row, columns);
    *renamed = applied ? json_object_new_object() : json_object_get(row);
    if (!applied)
        return true;
    bool ok = (*renamed || FAIL_MEMORY(error)) && allow(memory, JSON_OBJECT_BYTES, error);
    json_object_iter field;
    json_object_object_foreachC(row, field) {
        ok = ok && (columns_hide(columns, applied, field.key) ||
                    object_share(*renamed, field.key, field.val, memory, error));
    }
    for (int i = 0; ok && i < columns->count; i++) {
        const column_entry *entry = &columns->entries[i];
        if (applied >> i & 1 && *entry->theirs)
            ok = object_share(*renamed, entry->ours, row_field(row, entry->theirs), memory, error);
    }
    return ok;
}
