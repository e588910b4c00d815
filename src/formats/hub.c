#include "formats/hub.h"

#include "base/sizes.h"
#include "formats/adapter.h"
#include "formats/hub_cache.h"
#include "formats/model_folder.h"
#include "io/disk.h"
#include "io/files.h"

#include <ctype.h>
#include <stdlib.h>
#include <strings.h>

#define NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_./"

static const char *const adapter_weight_names[WEIGHT_FORMATS] = {ADAPTER_WEIGHTS_FILE,
                                                                 "adapter_model.bin"};

typedef struct {
    path_text repository, revision;
    hub_need need;
    const osp_observer *observer;
    hub_cache cache;
    hub_client *client;
    buffer listing; // the repository's files, each ended by a NUL
} resolution;

static const char *config_name(const resolution *self) {
    return self->need == HUB_ADAPTER ? ADAPTER_CONFIG_FILE : "config.json";
}

// Each format is one file or an index of shards, so there are twice as many candidates as formats.
static path_text weights_candidate(const resolution *self, int candidate) {
    const char *const *names =
        self->need == HUB_ADAPTER ? adapter_weight_names : model_weight_names;
    return path_format("%s%s", names[candidate / 2], candidate % 2 ? ".index.json" : "");
}

static bool list_shards(const resolution *self, const char *index, buffer *names,
                        osp_error *error) {
    return !path_has_suffix(index, ".index.json") ||
           model_index_shards(path_join(hub_cache_snapshot(&self->cache).text, index).text, names,
                              error);
}

// ---- From the cache alone ----

static bool weights_are_cached(const resolution *self) {
    for (int candidate = 0; candidate < 2 * WEIGHT_FORMATS; candidate++) {
        path_text name = weights_candidate(self, candidate);
        if (!hub_cache_has(&self->cache, name.text))
            continue;
        buffer shards = {0};
        bool whole = list_shards(self, name.text, &shards, &(osp_error){0});
        FOR_EACH_NAME(shard, &shards) {
            whole = whole && hub_cache_has(&self->cache, shard);
        }
        buffer_free(&shards);
        return whole;
    }
    return false;
}

static bool is_cached(resolution *self) {
    return hub_cache_recall(&self->cache, self->revision.text) &&
           hub_cache_has(&self->cache, config_name(self)) &&
           (self->need == HUB_WITHOUT_WEIGHTS || weights_are_cached(self));
}

// ---- From the hub ----

static path_text url_escape(const char *text, bool keep_slashes) {
    path_text escaped = {0};
    for (size_t used = 0; *text && used + 3 < PATH_MAX; text++) {
        bool plain = strchr(NAME_CHARACTERS, *text) && (keep_slashes || *text != '/');
        used += (size_t)sprintf(escaped.text + used, plain ? "%c" : "%%%02X", (unsigned char)*text);
    }
    return escaped;
}

static bool read_siblings(json_stream *stream, buffer *listing, osp_error *error) {
    json_walk walk = {.bracket = '['};
    for (bool ok = true; ok && json_stream_item(stream, &walk, error);) {
        json_object *sibling = NULL;
        ok = json_stream_value(stream, 16 * KIB, &sibling, error);
        const char *name = json_object_get_string(json_object_object_get(sibling, "rfilename"));
        if (name && *name)
            buffer_append(listing, name, strlen(name) + 1);
        json_object_put(sibling);
    }
    return walk.done && buffer_check(listing, error);
}

static bool read_description(resolution *self, json_stream *stream, osp_error *error) {
    buffer commit = {0};
    json_walk walk = {.bracket = '{'};
    for (bool read = true; read && json_stream_item(stream, &walk, error);) {
        if (json_stream_key_is(stream, "sha"))
            read = json_stream_string(stream, &commit, error);
        else if (json_stream_key_is(stream, "siblings"))
            read = read_siblings(stream, &self->listing, error);
        else
            read = json_stream_skip(stream, error);
    }
    bool ok =
        walk.done &&
        ((hub_is_commit(buffer_text(&commit)) && hub_cache_recall(&self->cache, commit.data)) ||
         FAIL(error, OSP_ERROR_SYSTEM, "the hub's answer names no commit"));
    buffer_free(&commit);
    return ok;
}

// Learns the commit and its files.
static bool describe_repository(resolution *self, osp_error *error) {
    path_text path = path_format("api/models/%s/revision/%s", self->repository.text,
                                 url_escape(self->revision.text, false).text);
    buffer body = {0};
    FILE *file = NULL;
    bool ok = hub_client_get(self->client, path.text, &body, error) &&
              ((file = fmemopen(body.data, body.size, "r")) || FAIL_MEMORY(error));
    if (ok) {
        json_stream stream = json_stream_begin(file, "the hub's answer");
        ok = read_description(self, &stream, error);
        json_stream_end(&stream);
        fclose(file);
    }
    buffer_free(&body);
    return ok;
}

static bool is_listed(const resolution *self, const char *wanted) {
    FOR_EACH_NAME(name, &self->listing) {
        if (!strcmp(name, wanted))
            return true;
    }
    return false;
}

static path_text file_url(const resolution *self, const char *name) {
    return path_format("%s/resolve/%s/%s", self->repository.text, self->cache.commit,
                       url_escape(name, true).text);
}

// Asks for all sizes first, to check the disk and to show progress over the whole.
static bool plan_fetches(resolution *self, const buffer *names, buffer *fetches,
                         osp_progress *progress, osp_error *error) {
    int64_t missing_bytes = 0;
    FOR_EACH_NAME(name, names) {
        hub_fetch fetch = {.name = name};
        if (hub_cache_has(&self->cache, name))
            continue;
        if (!hub_client_describe(self->client, file_url(self, name).text, &fetch.blob, error))
            return FAIL_WITHIN(error, "%s", name);
        missing_bytes += hub_cache_missing_bytes(&self->cache, &fetch.blob);
        if (!disk_require(self->cache.folder.text, missing_bytes, "the download", error))
            return false;
        progress->total += fetch.blob.bytes;
        BUFFER_PUSH(fetches, hub_fetch, fetch);
    }
    if (missing_bytes >= 16 * MIB)
        notify(self->observer, "downloading %s of %s to %s", size_format(missing_bytes).text,
               self->repository.text, self->cache.folder.text);
    return buffer_check(fetches, error);
}

// Fetches the files that the snapshot lacks, and empties the list.
static bool fetch_all(resolution *self, buffer *names, osp_error *error) {
    buffer fetches = {0};
    osp_progress progress = {.activity = "downloading", .unit = "bytes"};
    bool ok = buffer_check(names, error) && plan_fetches(self, names, &fetches, &progress, error);
    for (int64_t i = 0; ok && i < BUFFER_COUNT(&fetches, hub_fetch); i++) {
        hub_fetch fetch = BUFFER_ITEMS(&fetches, hub_fetch)[i];
        path_text url = file_url(self, fetch.name);
        fetch.url_path = url.text;
        fetch.progress = progress;
        ok = hub_cache_add(&self->cache, self->client, &fetch, self->observer, error) ||
             FAIL_WITHIN(error, "%s", fetch.name);
        progress.done += fetch.blob.bytes;
        if (ok)
            notify_progress(self->observer, progress);
    }
    buffer_free(&fetches);
    buffer_truncate(names, 0);
    return ok;
}

static void want(const resolution *self, buffer *names, const char *name) {
    if (is_listed(self, name))
        buffer_append(names, name, strlen(name) + 1);
}

static bool refuse_lacking(const resolution *self, const char *what, osp_error *error) {
    return (self->need == HUB_ADAPTER || model_refuse_foreign(&self->listing, error)) &&
           FAIL(error, OSP_ERROR_UNSUPPORTED, "the repository has no %s", what);
}

static bool fetch_weights(resolution *self, buffer *names, osp_error *error) {
    if (self->need == HUB_WITH_WEIGHTS) { // a quantized model is refused before its weights come
        json_object *config;
        if (!model_folder_read_config(hub_cache_snapshot(&self->cache).text, &config, error))
            return false;
        json_object_put(config);
    }
    for (int candidate = 0; candidate < 2 * WEIGHT_FORMATS; candidate++) {
        path_text name = weights_candidate(self, candidate);
        want(self, names, name.text);
        if (names->size || names->failed)
            return fetch_all(self, names, error) && list_shards(self, name.text, names, error) &&
                   fetch_all(self, names, error);
    }
    return refuse_lacking(self, "weights in safetensors or .bin form", error);
}

static bool fetch_files(resolution *self, osp_error *error) {
    if (!is_listed(self, config_name(self)))
        return refuse_lacking(self, config_name(self), error);
    buffer names = {0};
    for (int i = 0; self->need != HUB_ADAPTER && model_companions[i]; i++)
        want(self, &names, model_companions[i]);
    want(self, &names, config_name(self)); // last, so that a snapshot that has it has the others
    bool ok = fetch_all(self, &names, error) &&
              (self->need == HUB_WITHOUT_WEIGHTS || fetch_weights(self, &names, error));
    buffer_free(&names);
    return ok;
}

static bool download(resolution *self, osp_error *error) {
    const char *endpoint = getenv("HF_ENDPOINT");
    path_text token;
    if (!hub_read_token(&token, error))
        return false;
    self->client = hub_client_open(endpoint && *endpoint ? endpoint : "https://huggingface.co",
                                   token.text, self->observer, error);
    bool ok = self->client &&
              (describe_repository(self, error) ||
               FAIL_WITHIN(error, "no such folder here, and as a hub name")) &&
              fetch_files(self, error);
    if (ok)
        hub_cache_remember(&self->cache, self->revision.text);
    hub_client_close(self->client);
    buffer_free(&self->listing);
    return ok;
}

static bool is_offline(void) {
    static const char *const yes[] = {"1", "on", "yes", "true"};
    const char *value = getenv("HF_HUB_OFFLINE");
    for (int i = 0; value && i < COUNT_OF(yes); i++)
        if (!strcasecmp(value, yes[i]))
            return true;
    return false;
}

static bool resolve(resolution *self, osp_error *error) {
    if (is_offline())
        return is_cached(self) ||
               FAIL(error, OSP_ERROR_INPUT,
                    "no such folder, HF_HUB_OFFLINE is set, and %s lacks its files",
                    self->cache.folder.text);
    if (download(self, error))
        return true;
    if ((error->status != OSP_ERROR_SYSTEM && error->status != OSP_ERROR_INPUT) || !is_cached(self))
        return false;
    notify(self->observer, "using the cached copy of %s, which could not be brought up to date",
           self->repository.text);
    return true;
}

static bool is_hub_name(const char *name) {
    size_t length = strlen(name);
    return length < 200 && strspn(name, NAME_CHARACTERS) == length &&
           (isalnum((unsigned char)*name) || *name == '_') && path_stays_inside(name) &&
           strchr(name, '/') == strrchr(name, '/') && !strstr(name, "--");
}

bool hub_resolve(const char *model, hub_need need, const osp_observer *observer, path_text *folder,
                 osp_error *error) {
    *folder = path_format("%s", model);
    if (path_is_folder(model))
        return true;
    if (path_exists(model))
        return model_file_check(model, NULL, error) && model_refuse_foreign_file(model, error) &&
               FAIL(error, OSP_ERROR_INPUT, "%s is a file; name the folder that holds the model",
                    model);
    int length = (int)strcspn(model, "@");
    resolution self = {.repository = path_format("%.*s", length, model),
                       .revision = path_format("%s", model[length] ? model + length + 1 : "main"),
                       .need = need,
                       .observer = observer};
    if (!is_hub_name(self.repository.text) || !path_stays_inside(self.revision.text))
        return FAIL(error, OSP_ERROR_INPUT,
                    "%s: no such folder, and not a hub name of the form OWNER/NAME[@REVISION]",
                    model);
    if (!hub_cache_locate(&self.cache, self.repository.text, error) || !resolve(&self, error))
        return FAIL_WITHIN(error, "%s", model);
    *folder = hub_cache_snapshot(&self.cache);
    return true;
}
