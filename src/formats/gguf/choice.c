#include "formats/gguf/choice.h"

#include "base/sizes.h"
#include "formats/gguf.h"
#include "io/files.h"

#include <strings.h>

enum { LISTING_BYTES = 760 }; // of a message

// ---- Names

static const char *base_name(const char *name) {
    const char *slash = strrchr(name, '/');
    return slash ? slash + 1 : name;
}

static void list_below(const char *folder, const char *prefix, int depth, buffer *names) {
    buffer found = {0};
    (void)folder_list(path_join(folder, prefix).text, &found, &(osp_error){0});
    FOR_EACH_NAME(entry, &found) {
        const path_text name = path_format("%s%s", prefix, entry);
        if (*entry == '.')
            continue;
        if (!path_is_folder(path_join(folder, name.text).text)) {
            if (path_name_matches(entry, "*.gguf"))
                names_add(names, name.text);
        } else if (depth) {
            list_below(folder, path_format("%s/", name.text).text, depth - 1, names);
        }
    }
    names->failed |= found.failed;
    buffer_free(&found);
}

void gguf_list_files(const char *folder, int depth, buffer *names) {
    list_below(folder, "", depth, names);
}

// Beside a model lie its vision tower, its quantizer's statistics, its per-layer embeddings, and
// heads that draft for it. The last are told by lower case alone, since "MTP" stands in the names
// of whole models.
static bool is_model(const char *name) {
    static const char *const drafts[] = {"mtp-", "dflash-", "eagle3-", "dspark-"};
    for (int i = 0; i < COUNT_OF(drafts); i++)
        if (strstr(base_name(name), drafts[i]))
            return false;
    return path_name_matches(name, "[!.]*.gguf") && !path_name_matches(name, "*mmproj*") &&
           !path_name_matches(name, "*imatrix*") && !path_name_matches(name, "draft[-_.]*") &&
           !path_name_matches(name, "ple-*");
}

bool gguf_lists_model(const buffer *names) {
    FOR_EACH_NAME(name, names) {
        if (is_model(name))
            return true;
    }
    return false;
}

static bool is_same_stem(const char *name, const char *other) {
    const int bytes = gguf_part_of(name).stem_bytes;
    return bytes == gguf_part_of(other).stem_bytes && !strncmp(name, other, (size_t)bytes);
}

static bool is_same_set(const char *name, const char *other) {
    return is_same_stem(name, other) && gguf_part_of(name).count == gguf_part_of(other).count;
}

// One name for each model. Both folders and the hub list the parts of a set in a row.
static void list_models(const buffer *names, buffer *models) {
    const char *previous = "";
    FOR_EACH_NAME(name, names) {
        if (!is_model(name))
            continue;
        if (!is_same_set(name, previous))
            names_add(models, name);
        previous = name;
    }
}

// ---- Tags

// 0 unless the tag is a whole word of the name. Q4_K_M prefers NAME-Q4_K_M to NAME-UD-Q4_K_M, and
// both to NAME-Q4_K_M-pure.
static int fit_of(const char *name, const char *tag) {
    const int bytes = (int)strlen(tag), stem_bytes = gguf_part_of(name).stem_bytes;
    int best = !bytes;
    for (int at = 0; bytes && at + bytes <= stem_bytes; at++) {
        if (strncasecmp(name + at, tag, (size_t)bytes) != 0 ||
            (at && !strchr("-./", name[at - 1])) || !strchr("-./", name[at + bytes]))
            continue;
        const bool is_variant = at >= 3 && !strncasecmp(name + at - 3, "UD-", 3);
        best = (int)max64(best, 1 + !is_variant + 2 * (at + bytes == stem_bytes));
    }
    return best;
}

// Sets *count to how many fit equally well. A model that is there both whole and in parts is one.
static const char *best_fit(const buffer *models, const char *tag, int *count) {
    const char *best = NULL;
    int best_score = 1;
    *count = 0;
    FOR_EACH_NAME(name, models) {
        const int score = fit_of(name, tag);
        if (score > best_score || (score == best_score && !best)) {
            best = name;
            best_score = score;
            *count = 1;
        } else if (score == best_score && !is_same_stem(name, best)) {
            ++*count;
        } else if (score == best_score && gguf_part_of(name).count < gguf_part_of(best).count) {
            best = name;
        }
    }
    return best;
}

static const char *find_file(const buffer *names, const char *tag) {
    const char *found = NULL;
    int count = 0;
    FOR_EACH_NAME(name, names) {
        if (!strcmp(name, tag))
            return name;
        if (!strcasecmp(name, tag) || !strcasecmp(base_name(name), tag)) {
            found = name;
            count++;
        }
    }
    return count == 1 ? found : NULL;
}

// ---- Listing

// The fewest last words of a model's name that choose it, with any "UD-" before them.
static path_text shortest_tag(const buffer *models, const char *name) {
    const int stem_bytes = gguf_part_of(name).stem_bytes;
    for (int at = stem_bytes - 1, count; at >= 0; at--) {
        if ((at && !strchr("-./", name[at - 1])) ||
            (at >= 3 && !strncasecmp(name + at - 3, "UD-", 3)))
            continue;
        path_text tag = path_format("%.*s", stem_bytes - at, name + at);
        if (best_fit(models, tag.text, &count) == name && count == 1)
            return tag;
    }
    return path_format("%s", name);
}

static void describe_model(const buffer *models, const char *name, gguf_measure measure,
                           buffer *text) {
    int64_t total = 0;
    for (int part = 1; total >= 0 && part <= gguf_part_of(name).count; part++) {
        const int64_t bytes = measure.file_bytes(measure.context, gguf_part_path(name, part).text);
        total = bytes < 0 || bytes > INT64_MAX - total ? -1 : total + bytes;
    }
    buffer_format(text, "%s%.200s", text->size ? ", " : "", shortest_tag(models, name).text);
    if (total >= 0)
        buffer_format(text, " (%s)", size_format(total).text);
}

static bool refuse_with_list(const buffer *models, const char *tag, int fitting,
                             gguf_measure measure, osp_error *error) {
    buffer list = {0};
    int left_out = 0;
    FOR_EACH_NAME(name, models) {
        if (fitting && !fit_of(name, tag))
            continue;
        if (list.size < LISTING_BYTES)
            describe_model(models, name, measure, &list);
        else
            left_out++;
    }
    if (left_out)
        buffer_format(&list, " and %d more", left_out);
    const path_text cause =
        !*tag
            ? path_format("it holds several GGUF models; add a colon and")
            : path_format("%s %.100s; use",
                          fitting ? "several of its GGUF models fit" : "it has no GGUF model", tag);
    if (models->size)
        error_set(error, OSP_ERROR_UNSUPPORTED, "%s one of: %s", cause.text, buffer_text(&list));
    else
        error_set(error, OSP_ERROR_UNSUPPORTED, "it holds no GGUF model");
    buffer_free(&list);
    return false;
}

bool gguf_choose(const buffer *names, const char *tag, gguf_measure measure, path_text *first,
                 osp_error *error) {
    buffer models = {0};
    list_models(names, &models);
    int count = 1;
    const char *name = path_name_matches(tag, "*.gguf") ? find_file(names, tag) : NULL;
    if (!name)
        name = best_fit(&models, tag, &count);
    const bool ok = buffer_check(names, error) && buffer_check(&models, error) &&
                    ((name && count == 1) || refuse_with_list(&models, tag, count, measure, error));
    if (ok)
        *first = gguf_part_path(name, 1);
    buffer_free(&models);
    return ok;
}
