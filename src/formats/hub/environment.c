#include "formats/hub/environment.h"

#include "base/sizes.h"
#include "io/disk.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#define BLANKS " \t\r\n"
#define VARIABLE_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_"

static const char *value_of(const char *variable) {
    const char *value = getenv(variable);
    return value ? value : "";
}

static const char *name_in_use(const char *variable, const char *older) {
    return *value_of(variable) ? variable : older;
}

static bool is_true(const char *variable) {
    static const char *const yes[] = {"1", "on", "yes", "true"};
    for (int i = 0; i < COUNT_OF(yes); i++)
        if (!strcasecmp(value_of(variable), yes[i]))
            return true;
    return false;
}

const char *hub_offline_variable(void) {
    const char *variable = name_in_use("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE");
    return is_true(variable) ? variable : NULL;
}

bool hub_may_link(void) {
    return !is_true("HF_HUB_DISABLE_SYMLINKS");
}

// Expands "~", $NAME and ${NAME}, which a Dockerfile or a systemd unit leaves as they are.
static path_text expand(const char *text) {
    path_text path = {0};
    if (*text == '~' && (!text[1] || text[1] == '/') && *value_of("HOME")) {
        path = path_format("%s", value_of("HOME"));
        text++;
    }
    while (*text) {
        int braced = !strncmp(text, "${", 2);
        const char *name = text + 1 + braced;
        int length = *text == '$' ? (int)strspn(name, VARIABLE_CHARACTERS) : 0;
        const char *value = length && (!braced || name[length] == '}')
                                ? getenv(path_format("%.*s", length, name).text)
                                : NULL;
        path =
            value ? path_format("%s%s", path.text, value) : path_format("%s%c", path.text, *text);
        text = value ? name + length + braced : text + 1;
    }
    return path;
}

// What the variable says, or else `name` in the home of Hugging Face's tools.
static bool find_path(const char *variable, const char *name, path_text *path, osp_error *error) {
    *path = expand(value_of(variable));
    if (*path->text)
        return true;
    *path = expand(value_of("HF_HOME"));
    if (!*path->text) {
        if (!user_cache_folder("huggingface", path, error))
            return false;
        *path = expand(path->text);
    }
    *path = path_join(path->text, name);
    return true;
}

bool hub_cache_root(path_text *root, osp_error *error) {
    return find_path(name_in_use("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), "hub", root, error);
}

static path_text first_word(const char *text) {
    text += strspn(text, BLANKS);
    return path_format("%.*s", (int)strcspn(text, BLANKS), text);
}

path_text hub_read_word(const char *path) {
    path_text text = {0};
    FILE *file = fopen(path, "re");
    if (file) {
        text.text[fread(text.text, 1, PATH_MAX, file)] = 0;
        fclose(file);
    }
    return first_word(text.text);
}

static long seconds_from(const char *variable, long usual) {
    long seconds = strtol(value_of(variable), NULL, 10);
    return seconds > 0 ? min64(seconds, SHRT_MAX) : usual; // libcurl takes no more
}

bool hub_access_read(hub_access *access, osp_error *error) {
    const char *endpoint = value_of("HF_ENDPOINT");
    *access = (hub_access){.endpoint = *endpoint ? endpoint : "https://huggingface.co",
                           .withholds_token = is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN"),
                           .stall_seconds = seconds_from("HF_HUB_DOWNLOAD_TIMEOUT", 30)};
    access->answer_seconds = seconds_from("HF_HUB_ETAG_TIMEOUT", access->stall_seconds);
    if (access->withholds_token)
        return true;
    access->token_source = path_format("%s", name_in_use("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"));
    access->token = first_word(value_of(access->token_source.text));
    if (*access->token.text)
        return true;
    if (!find_path("HF_TOKEN_PATH", "token", &access->token_source, error))
        return false;
    access->token = hub_read_word(access->token_source.text);
    return true;
}
