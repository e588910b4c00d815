// Finding the parts of a set, by their names, and checking that they belong together.
#include "base/model_file.h"
#include "formats/gguf/internal.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#define SUFFIX ".gguf"
#define NUMBERING "-00001-of-00001"
#define FIVE_DIGITS "[0-9][0-9][0-9][0-9][0-9]"

bool gguf_recognize(const char *path) {
    if (path_name_matches(path, "*" SUFFIX))
        return !path_is_folder(path);
    char magic[5] = "";
    FILE *file = model_file_open(path, NULL, &(osp_error){0});
    bool found = file && pread(fileno(file), magic, 4, 0) == 4 && !strcmp(magic, "GGUF");
    if (file)
        fclose(file);
    return found;
}

gguf_part gguf_part_of(const char *path) {
    gguf_part part = {1, 1, (int)strlen(path)};
    if (path_name_matches(path, "*" SUFFIX))
        part.stem_bytes -= (int)strlen(SUFFIX);
    if (path_name_matches(path, "*-" FIVE_DIGITS "-of-" FIVE_DIGITS SUFFIX)) {
        part.stem_bytes -= (int)strlen(NUMBERING);
        part.number = (int)strtol(path + part.stem_bytes + strlen("-"), NULL, 10);
        part.count = (int)strtol(path + part.stem_bytes + strlen("-00001-of-"), NULL, 10);
    }
    return part;
}

path_text gguf_part_path(const char *path, int number) {
    const gguf_part part = gguf_part_of(path);
    if (number == part.number)
        return path_format("%s", path);
    return path_format("%.*s-%05d%s", part.stem_bytes, path, number,
                       path + part.stem_bytes + strlen("-00001"));
}

static bool check_kinship(const gguf_file *known, const gguf_file *other, int number,
                          osp_error *error) {
    if (other->part != number || other->parts != known->parts)
        return FAIL(error, OSP_ERROR_INPUT,
                    "%s should be part %d of %d, but says that it is part %d of %d",
                    other->path.text, number, known->parts, other->part, other->parts);
    // The gguf package pads every part alike, but gives only the first the key.
    if (other->alignment_bytes != known->alignment_bytes)
        return FAIL(error, OSP_ERROR_INPUT,
                    "%s has another general.alignment than %s, so its data could begin in two "
                    "places; use the model as one file",
                    other->path.text, known->path.text);
    return other->tensors_in_all_parts == known->tensors_in_all_parts ||
           FAIL(error, OSP_ERROR_INPUT,
                "%s is part of another model: one of %" PRId64 " tensors, not %" PRId64,
                other->path.text, other->tensors_in_all_parts, known->tensors_in_all_parts);
}

static bool find_part(const gguf_file *known, int number, path_text *path, osp_error *error) {
    const gguf_part named = gguf_part_of(known->path.text);
    if (named.number != known->part || named.count != known->parts)
        return FAIL(error, OSP_ERROR_INPUT,
                    "%s is part %d of %d, and the others can be found only if its name ends in "
                    "-%05d-of-%05d" SUFFIX,
                    known->path.text, known->part, known->parts, known->part, known->parts);
    *path = gguf_part_path(known->path.text, number);
    return path_exists(path->text) ||
           FAIL(error, OSP_ERROR_INPUT, "%s is missing; download all %d parts into one folder",
                path->text, known->parts);
}

gguf_file *gguf_open_part(const gguf_file *known, int number, osp_error *error) {
    path_text path;
    gguf_file *part = find_part(known, number, &path, error)
                          ? gguf_open_alone(path.text, path.text, error)
                          : NULL;
    if (!part || check_kinship(known, part, number, error))
        return part;
    gguf_close(part);
    return NULL;
}

gguf_file *gguf_open(const char *path, osp_error *error) {
    gguf_file *given = gguf_open_alone(path, path, error);
    if (!given || given->part == 1)
        return given;
    gguf_file *first = gguf_open_part(given, 1, error);
    gguf_close(given);
    return first;
}
