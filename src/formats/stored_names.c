#include "formats/stored_names.h"

#include "base/sizes.h"

#include <stdio.h>
#include <string.h>

struct stored_naming {
    struct {
        const char *loaded, *stored;
    } renames[3];                 // of which the first that fits applies
    const char *gate, *up, *down; // an expert's modules, if it has any
};

static const stored_naming namings[] = {
    {.gate = "gate_proj", .up = "up_proj", .down = "down_proj"},
    // Mixtral
    {{{".mlp.", ".block_sparse_moe."}}, .gate = "w1", .up = "w3", .down = "w2"},
    {.renames = {{".mlp.", ".block_sparse_moe."}}},
    // Granite
    {.renames = {{".experts.gate_up_proj", ".input_linear.weight"},
                 {".experts.down_proj", ".output_linear.weight"},
                 {".router.weight", ".router.layer.weight"}}},
};

bool stored_naming_splits(const stored_naming *self) {
    return self && self->gate;
}

stored_name stored_name_of(const stored_naming *self, const char *name) {
    stored_name result;
    snprintf(result.text, sizeof result.text, "%s", name);
    for (int i = 0; self && i < COUNT_OF(self->renames) && self->renames[i].loaded; i++) {
        const char *found = strstr(name, self->renames[i].loaded);
        if (!found)
            continue;
        snprintf(result.text, sizeof result.text, "%.*s%s%s", (int)(found - name), name,
                 self->renames[i].stored, found + strlen(self->renames[i].loaded));
        break;
    }
    return result;
}

stored_name stored_section_name(const stored_naming *self, const char *bank, int64_t section) {
    stored_name result = stored_name_of(self, bank);
    char *last = strrchr(result.text, '.') + 1;
    const bool is_down = !strcmp(last, "down_proj");
    snprintf(last, sizeof result.text - (size_t)(last - result.text), "%lld.%s.weight",
             (long long)(is_down ? section : section / 2),
             is_down       ? self->down
             : section % 2 ? self->up
                           : self->gate);
    return result;
}

stored_name stored_part_name(const char *table, int64_t part) {
    stored_name result;
    snprintf(result.text, sizeof result.text, "%.*s.shard_%lld.weight",
             (int)(strrchr(table, '.') - table), table, (long long)part);
    return result;
}

const stored_naming *stored_naming_find(const weights *index, const char *bank) {
    for (int i = 0; i < COUNT_OF(namings) && !weights_has(index, bank); i++) {
        const stored_naming *each = &namings[i];
        const stored_name first =
            each->gate ? stored_section_name(each, bank, 0) : stored_name_of(each, bank);
        if (weights_has(index, first.text))
            return each;
    }
    return NULL;
}
