#include "formats/hub.h"

#include "base/sizes.h"
#include "formats/adapter.h"
#include "formats/hub/cache.h"
#include "formats/model_folder.h"
#include "io/disk.h"
#include "io/files.h"

#include <ctype.h>

#define NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_./"
#define ANY_WEIGHTS "weights in safetensors or .bin form"

static const char *const adapter_weight_names[WEIGHT_FORMATS] = {ADAPTER_WEIGHTS_FILE,
                                                                 "adapter_model.bin"};

typedef struct {
    path_text repository, revision;
    const char *pin; // a commit or the revision: what is asked for
    hub_need need;
    const osp_observer *observer;
    hub_cache cache;
    hub_client *client; // NULL while only the cache is searched
    buffer listing;     // the repository's files, each ended by a NUL
    bool in_doubt;      // a file is not cached, and the cache cannot say whether it exists
} resolution;

// ---- Asking the hub ----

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
static bool describe_repository(resolution *self, bool patient, osp_error *error) {
    path_text path = path_format("api/models/%s/revision/%s", self->repository.text,
                                 url_escape(self->pin, false).text);
    buffer body = {0};
    FILE *file = NULL;
    bool ok = hub_client_get(self->client, path.text, patient, &body, error) &&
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

static bool download_all(resolution *self, const buffer *names, osp_error *error) {
    buffer fetches = {0};
    osp_progress progress = {.activity = "downloading", .unit = "bytes"};
    bool ok = plan_fetches(self, names, &fetches, &progress, error);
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
    return ok;
}

// ---- Choosing files. One walk both fetches them, and finds whether the cache has them all. ----

static bool offers(resolution *self, const char *name) {
    if (self->client) {
        if (is_listed(self, name))
            return true;
        hub_cache_note_absence(&self->cache, name);
    } else if (hub_cache_has(&self->cache, name)) {
        return true;
    } else {
        self->in_doubt |= !hub_cache_knows_absence(&self->cache, name);
    }
    return false;
}

static bool want(resolution *self, buffer *names, const char *name) {
    bool offered = offers(self, name);
    if (offered)
        buffer_append(names, name, strlen(name) + 1);
    return offered;
}

static bool has_all(const resolution *self, const buffer *names, osp_error *error) {
    FOR_EACH_NAME(name, names) {
        if (!hub_cache_has(&self->cache, name))
            return FAIL(error, OSP_ERROR_INPUT, "the cache lacks %s", name);
    }
    return true;
}

// Fetches those of the files that the snapshot lacks, and empties the list.
static bool fetch_all(resolution *self, buffer *names, osp_error *error) {
    bool ok = buffer_check(names, error) &&
              (self->client ? download_all(self, names, error) : has_all(self, names, error));
    buffer_truncate(names, 0);
    return ok;
}

static bool refuse_lacking(const resolution *self, const char *what, osp_error *error) {
    return (self->need == HUB_ADAPTER || model_refuse_foreign(&self->listing, error)) &&
           FAIL(error, OSP_ERROR_UNSUPPORTED, "the repository has no %s", what);
}

// Lists the best of the formats on offer, as one file or as an index of shards.
static bool want_weights(resolution *self, buffer *names, const char *const *formats) {
    for (int i = 0; i < WEIGHT_FORMATS; i++)
        if (want(self, names, formats[i]) ||
            want(self, names, path_format("%s.index.json", formats[i]).text))
            return true;
    return false;
}

// `names` holds one file, which may be an index.
static bool fetch_with_shards(resolution *self, buffer *names, osp_error *error) {
    path_text path = path_join(hub_cache_snapshot(&self->cache).text, buffer_text(names));
    return fetch_all(self, names, error) &&
           (!path_has_suffix(path.text, ".index.json") ||
            (model_index_shards(path.text, names, error) && fetch_all(self, names, error)));
}

// A quantized model is refused before its weights come.
static bool fetch_model_weights(resolution *self, buffer *names, osp_error *error) {
    json_object *config;
    const char *named = NULL;
    bool ok = model_folder_read_config(hub_cache_snapshot(&self->cache).text, &config, error) &&
              model_named_weights(config, &named, error) &&
              ((named ? want(self, names, named) : want_weights(self, names, model_weight_names)) ||
               refuse_lacking(self, named ? named : ANY_WEIGHTS, error));
    json_object_put(config);
    return ok && fetch_with_shards(self, names, error);
}

// A merged model may have kept the config of an adapter that is gone.
static bool fetch_adapter_weights(resolution *self, buffer *names, osp_error *error) {
    if (want_weights(self, names, adapter_weight_names))
        return fetch_with_shards(self, names, error);
    return self->need != HUB_ADAPTER || refuse_lacking(self, ANY_WEIGHTS, error);
}

// A config is fetched after the tokenizer's files, so that a snapshot with a config has those too.
static bool fetch_files(resolution *self, osp_error *error) {
    const bool has_model = offers(self, "config.json"),
               has_adapter = offers(self, ADAPTER_CONFIG_FILE);
    if (self->need == HUB_ADAPTER ? !has_adapter : !has_model)
        return refuse_lacking(self, self->need == HUB_ADAPTER ? ADAPTER_CONFIG_FILE : "config.json",
                              error);
    buffer names = {0};
    for (int i = 0; model_companions[i]; i++)
        want(self, &names, model_companions[i]);
    want(self, &names, ADAPTER_CONFIG_FILE);
    if (self->need != HUB_ADAPTER)
        want(self, &names, "config.json");
    bool ok = fetch_all(self, &names, error) &&
              (!has_adapter || fetch_adapter_weights(self, &names, error)) &&
              (self->need != HUB_WITH_WEIGHTS || fetch_model_weights(self, &names, error));
    buffer_free(&names);
    return ok;
}

// ---- The cache, or the hub ----

static bool is_cached(resolution *self) {
    return hub_cache_recall(&self->cache, self->pin) && fetch_files(self, &(osp_error){0});
}

static bool has_whole_model(const resolution *self, const char *revision) {
    resolution search = {.pin = revision, .need = HUB_WITH_WEIGHTS, .cache = self->cache};
    return is_cached(&search);
}

// Offline, a revision means the commit in its ref file. So the ref is never moved from a commit
// whose whole model is cached to one that is cached only in part.
static void move_ref(const resolution *self) {
    if (has_whole_model(self, self->cache.commit) || !has_whole_model(self, self->revision.text) ||
        hub_cache_knows_absence(&self->cache, "config.json"))
        hub_cache_remember(&self->cache, self->revision.text);
}

static bool download(resolution *self, bool patient, osp_error *error) {
    self->client = hub_client_open(self->observer, error);
    bool ok = self->client &&
              (describe_repository(self, patient, error) ||
               (patient && FAIL_WITHIN(error, "no such folder here, and as a hub name"))) &&
              fetch_files(self, error);
    hub_client_close(self->client);
    self->client = NULL;
    buffer_free(&self->listing);
    return ok;
}

static bool resolve(resolution *self, osp_error *error) {
    const char *offline = hub_offline_variable();
    const bool cached = is_cached(self);
    const hub_cache copy = self->cache;
    if (offline)
        return cached ||
               FAIL(error, OSP_ERROR_INPUT, "no such folder, %s is set, and %s lacks its files",
                    offline, self->cache.folder.text);
    // A commit never changes. With a copy to fall back on, a hub in trouble is not waited for.
    if ((cached && !self->in_doubt && hub_is_commit(self->pin)) || download(self, !cached, error)) {
        move_ref(self);
        return true;
    }
    if (!cached || (error->status != OSP_ERROR_SYSTEM && error->status != OSP_ERROR_INPUT))
        return false;
    self->cache = copy;
    notify(self->observer, "using the cached copy of %s, which could not be brought up to date: %s",
           self->repository.text, error->message);
    return true;
}

static bool is_hub_name(const char *name) {
    size_t length = strlen(name);
    return length < 200 && strspn(name, NAME_CHARACTERS) == length &&
           (isalnum((unsigned char)*name) || *name == '_') && path_stays_inside(name) &&
           strchr(name, '/') == strrchr(name, '/') && !strstr(name, "--");
}

static bool resolve_name(resolution *self, const char *model, const char *commit,
                         osp_error *error) {
    int length = (int)strcspn(model, "@");
    self->repository = path_format("%.*s", length, model);
    self->revision = path_format("%s", model[length] ? model + length + 1 : "main");
    self->pin = commit ? commit : self->revision.text;
    if (!is_hub_name(self->repository.text) || !path_stays_inside(self->revision.text))
        return FAIL(error, OSP_ERROR_INPUT,
                    "%s: no such folder, and not a hub name of the form OWNER/NAME[@REVISION]",
                    model);
    return (hub_cache_locate(&self->cache, self->repository.text, error) && resolve(self, error)) ||
           FAIL_WITHIN(error, "%s", model);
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
    resolution self = {.need = need, .observer = observer};
    if (!resolve_name(&self, model, NULL, error))
        return false;
    *folder = hub_cache_snapshot(&self.cache);
    return true;
}

// A snapshot's folder is named by its commit.
bool hub_add_weights(const char *model, const osp_observer *observer, const path_text *folder,
                     osp_error *error) {
    resolution self = {.need = HUB_WITH_WEIGHTS, .observer = observer};
    return !strcmp(model, folder->text) ||
           resolve_name(&self, model, strrchr(folder->text, '/') + 1, error);
}
