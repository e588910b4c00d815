#include "text/tokenizer/pipeline.h"

#include <string.h>

static const char gpt2_words[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

bool pipeline_add(pipeline *self, component added, const char *expression, osp_error *error) {
    if (self->count == COMPONENT_LIMIT)
        return FAIL(error, OSP_ERROR_UNSUPPORTED, "there are more than %d components",
                    COMPONENT_LIMIT);
    if (expression && !pattern_compile(&added.sought, expression, error))
        return false;
    self->items[self->count++] = added;
    return true;
}

bool pipeline_add_metaspace(pipeline *self, const char *marker, prefix_scheme scheme,
                            osp_error *error) {
    component prepend = {.kind = COMPONENT_PREPEND,
                         .text = marker,
                         .only_first = scheme == PREFIX_FIRST,
                         .only_missing = true};
    component replace = {.kind = COMPONENT_REPLACE, .sought = {NULL, " ", 1}, .text = marker};
    return (scheme == PREFIX_NEVER || pipeline_add(self, prepend, NULL, error)) &&
           pipeline_add(self, replace, NULL, error);
}

bool pipeline_add_byte_level(pipeline *self, bool prefix_space, bool split, osp_error *error) {
    component prepend = {.kind = COMPONENT_PREPEND, .text = " ", .only_missing = true};
    return (!prefix_space || pipeline_add(self, prepend, NULL, error)) &&
           (!split || pipeline_add(self, (component){.kind = COMPONENT_SPLIT}, gpt2_words, error));
}

void pipeline_truncate(pipeline *self, int count) {
    while (self->count > count)
        pattern_free(&self->items[--self->count].sought);
}

void pipeline_work_release(pipeline_work *self, bool keep) {
    for (int i = 0; i < COMPONENT_LIMIT; i++) {
        scratch_release(&self->outputs[i].text, keep);
        scratch_release(&self->outputs[i].origins, keep);
    }
    scratch_release(&self->characters, keep);
}
