// What a repository holds, and fetching it into the cache.
#include "base/json.h"
#include "base/sizes.h"
#include "formats/hub/resolution.h"
#include "io/disk.h"
#include "io/files.h"

#include <ctype.h>

#define NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_./"

bool hub_is_name(const char *name) {
    size_t length = strlen(name);
    return length < 200 && strspn(name, NAME_CHARACTERS) == length &&
           (isalnum((unsigned char)*name) || *name == '_') && path_stays_inside(name) &&
           strchr(name, '/') == strrchr(name, '/') && !strstr(name, "--");
}

static path_text url_escape(const char *text, bool keep_slashes) {
    path_text escaped = {0};
    for (size_t used = 0; *text && used + 3 < PATH_MAX; text++) {
        bool plain = strchr(NAME_CHARACTERS, *text) && (keep_slashes || *text != '/');
        used += (size_t)sprintf(escaped.text + used, plain ? "%c" : "%%%02X", (unsigned char)*text);
    }
    return escaped;
}

static bool read_siblings(resolution *self, json_stream *stream, osp_error *error) {
    json_walk walk = {.bracket = '['};
    for (bool ok = true; ok && json_stream_item(stream, &walk, error);) {
        json_object *sibling = NULL;
        ok = json_stream_value(stream, 16 * KIB, &sibling, error);
        const char *name = json_object_get_string(json_object_object_get(sibling, "rfilename"));
        json_object *size = json_object_object_get(sibling, "size");
        if (name && *name) {
            names_add(&self->listing, name);
            BUFFER_PUSH(&self->sizes, int64_t, size ? json_object_get_int64(size) : -1);
        }
        json_object_put(sibling);
    }
    return walk.done && buffer_check(&self->listing, error) && buffer_check(&self->sizes, error);
}

static bool read_description(resolution *self, json_stream *stream, osp_error *error) {
    buffer commit = {0};
    json_walk walk = {.bracket = '{'};
    for (bool read = true; read && json_stream_item(stream, &walk, error);) {
        if (json_stream_key_is(stream, "sha"))
            read = json_stream_string(stream, &commit, error);
        else if (json_stream_key_is(stream, "siblings"))
            read = read_siblings(self, stream, error);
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

bool repository_describe(resolution *self, bool patient, bool with_sizes, osp_error *error) {
    path_text path =
        path_format("api/models/%s/revision/%s%s", self->repository.text,
                    url_escape(self->pin, false).text, with_sizes ? "?blobs=true" : "");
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

int64_t repository_find(const resolution *self, const char *name) {
    int64_t index = 0;
    FOR_EACH_NAME(listed, &self->listing) {
        if (!strcmp(listed, name))
            return index;
        index++;
    }
    return -1;
}

path_text repository_url(const resolution *self, const char *name) {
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
        if (!hub_client_describe(self->client, repository_url(self, name).text, &fetch.blob, error))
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
        path_text url = repository_url(self, fetch.name);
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

bool repository_offers(resolution *self, const char *name) {
    if (self->client) {
        if (repository_find(self, name) >= 0)
            return true;
        hub_cache_note_absence(&self->cache, name);
    } else if (hub_cache_has(&self->cache, name)) {
        return true;
    } else {
        self->in_doubt |= !hub_cache_knows_absence(&self->cache, name);
    }
    return false;
}

static bool has_all(const resolution *self, const buffer *names, osp_error *error) {
    FOR_EACH_NAME(name, names) {
        if (!hub_cache_has(&self->cache, name))
            return FAIL(error, OSP_ERROR_INPUT, "the cache lacks %s", name);
    }
    return true;
}

bool repository_fetch(resolution *self, buffer *names, osp_error *error) {
    bool ok = buffer_check(names, error) &&
              (self->client ? download_all(self, names, error) : has_all(self, names, error));
    buffer_truncate(names, 0);
    return ok;
}
