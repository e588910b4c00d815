// Telling a log's files from others of the same names. A crash may have cut one short, and a power
// cut may have left zeros in place of its end.
#include "io/files.h"
#include "train/chart.h"
#include "train/log.h"

// Whether `text` agrees with `opening` as far as both go.
static bool opens_like(const char *text, const char *opening) {
    return !strncmp(text, opening, strnlen(text, strlen(opening)));
}

static bool is_row(const char *line, bool of_scores) {
    int end = 0;
    if (of_scores)
        (void)sscanf(line,
                     "{\"step\": %*[0-9], \"loss\": %*[^,], \"perplexity\": %*[^,], "
                     "\"tokens\": %*[0-9]%n",
                     &end);
    else
        (void)sscanf(line,
                     "{\"step\": %*[0-9], \"loss\": %*[^,], \"grad_norm\": %*[^,], "
                     "\"learning_rate\": %*[^,], \"tokens\": %*[0-9], \"seconds\": %*[^,}]%n",
                     &end);
    return end &&
           (opens_like(line + end, "}\n") || opens_like(line + end, ", \"skipped\": true}\n"));
}

static bool is_own_beginning(const char *line, const char *name) {
    if (!path_has_suffix(name, ".jsonl"))
        return opens_like(line, CHART_OPENING);
    bool torn = !strpbrk(line, "}\n") && strlen(line) < LOG_ROW_BYTES - 1;
    return torn ? opens_like(line, "{\"step\": ") : is_row(line, !strcmp(name, LOG_SCORES_FILE));
}

bool train_log_inspect(const char *folder, const char *name, log_content *content,
                       osp_error *error) {
    path_text path = path_join(folder, name);
    path_kind kind;
    if (!path_find_kind(path.text, &kind, error))
        return false;
    *content = kind == PATH_ABSENT || kind == PATH_FILE ? LOG_EMPTY : LOG_FOREIGN;
    if (kind != PATH_FILE)
        return true;
    FILE *file = fopen(path.text, "re");
    if (!file)
        return FAIL_SYSTEM(error, "cannot open %s", path.text);
    char line[LOG_ROW_BYTES];
    if (fgets(line, sizeof line, file))
        *content = is_own_beginning(line, name) ? LOG_WRITTEN : LOG_FOREIGN;
    bool ok = !ferror(file) || FAIL_SYSTEM(error, "cannot read %s", path.text);
    (void)fclose(file);
    return ok;
}
