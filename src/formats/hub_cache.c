#include "formats/hub_cache.h"

#include "base/sizes.h"
#include "io/disk.h"
#include "io/files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

bool hub_is_commit(const char *text) {
    return strspn(text, "0123456789abcdef") == COMMIT_DIGITS && !text[COMMIT_DIGITS];
}

// huggingface_hub expands a leading "~", which a Dockerfile or a unit file leaves as it is.
static bool path_from_environment(const char *variable, path_text *path) {
    const char *value = getenv(variable), *home = getenv("HOME");
    if (!value || !*value)
        return false;
    *path =
        home && !strncmp(value, "~/", 2) ? path_join(home, value + 2) : path_format("%s", value);
    return true;
}

static bool find_path(const char *variable, const char *name, path_text *path, osp_error *error) {
    if (path_from_environment(variable, path))
        return true;
    if (!path_from_environment("HF_HOME", path) && !user_cache_folder("huggingface", path, error))
        return false;
    *path = path_join(path->text, name);
    return true;
}

// The first word of a text or of a file; empty if there is none.
static path_text first_word(const char *text) {
    text += strspn(text, " \t\r\n");
    return path_format("%.*s", (int)strcspn(text, " \t\r\n"), text);
}

static path_text read_word(const char *path) {
    path_text text = {0};
    FILE *file = fopen(path, "re");
    if (file) {
        text.text[fread(text.text, 1, PATH_MAX, file)] = 0;
        fclose(file);
    }
    return first_word(text.text);
}

bool hub_read_token(path_text *token, osp_error *error) {
    const char *value = getenv("HF_TOKEN");
    *token = first_word(value ? value : "");
    if (*token->text)
        return true;
    path_text path;
    if (!find_path("HF_TOKEN_PATH", "token", &path, error))
        return false;
    *token = read_word(path.text);
    return true;
}

bool hub_cache_locate(hub_cache *cache, const char *repository, osp_error *error) {
    path_text root;
    if (!find_path("HF_HUB_CACHE", "hub", &root, error))
        return false;
    const char *slash = strchr(repository, '/');
    path_text name =
        slash ? path_format("models--%.*s--%s", (int)(slash - repository), repository, slash + 1)
              : path_format("models--%s", repository);
    cache->folder = path_join(root.text, name.text);
    cache->locks = path_join(path_join(root.text, ".locks").text, name.text);
    return true;
}

static path_text ref_path(const hub_cache *cache, const char *revision) {
    return path_format("%s/refs/%s", cache->folder.text, revision);
}

bool hub_cache_recall(hub_cache *cache, const char *revision) {
    path_text commit =
        hub_is_commit(revision) ? first_word(revision) : read_word(ref_path(cache, revision).text);
    if (!hub_is_commit(commit.text))
        return false;
    memcpy(cache->commit, commit.text, sizeof cache->commit);
    return true;
}

void hub_cache_remember(const hub_cache *cache, const char *revision) {
    path_text path = ref_path(cache, revision);
    osp_error ignored;
    if (!hub_is_commit(revision) && strcmp(read_word(path.text).text, cache->commit) != 0 &&
        folder_make(path_parent(path.text).text, &ignored))
        (void)file_write(&io_system_calls, path.text, cache->commit, COMMIT_DIGITS, &ignored);
}

path_text hub_cache_snapshot(const hub_cache *cache) {
    return path_format("%s/snapshots/%s", cache->folder.text, cache->commit);
}

// -1 if it is absent.
static int64_t length_of(const char *path) {
    struct stat status;
    return stat(path, &status) ? -1 : status.st_size;
}

bool hub_cache_has(const hub_cache *cache, const char *name) {
    return length_of(path_join(hub_cache_snapshot(cache).text, name).text) >= 0;
}

static path_text blob_path(const hub_cache *cache, const hub_blob *blob, const char *suffix) {
    return path_format("%s/blobs/%s%s", cache->folder.text, blob->etag, suffix);
}

static bool has_blob(const hub_cache *cache, const hub_blob *blob) {
    return length_of(blob_path(cache, blob, "").text) == blob->bytes;
}

int64_t hub_cache_missing_bytes(const hub_cache *cache, const hub_blob *blob) {
    int64_t begun = max64(length_of(blob_path(cache, blob, ".incomplete").text), 0);
    return has_blob(cache, blob) ? 0 : max64(blob->bytes - begun, 0);
}

// Returns a descriptor, or -1.
static int open_with_folder(const char *path, osp_error *error) {
    if (!folder_make(path_parent(path).text, error))
        return -1;
    int descriptor = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (descriptor < 0)
        error_set_system(error, "cannot create %s", path);
    return descriptor;
}

// The holder may be another rank, which shows no progress of its own.
static bool wait_for_lock(const hub_cache *cache, int lock, const hub_fetch *fetch,
                          const osp_observer *observer, osp_error *error) {
    for (int tenths = 0; flock(lock, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK; tenths++) {
        if (tenths == 10)
            notify(observer, "waiting for another process that is downloading %s", fetch->name);
        osp_progress progress = fetch->progress;
        progress.done += fetch->blob.bytes - hub_cache_missing_bytes(cache, &fetch->blob);
        notify_progress(observer, progress);
        if (!may_continue(observer, error))
            return false;
        usleep(100000);
    }
    return true;
}

static bool download_blob(const hub_cache *cache, hub_client *client, const hub_fetch *fetch,
                          osp_error *error) {
    path_text partial = blob_path(cache, &fetch->blob, ".incomplete");
    int descriptor = open_with_folder(partial.text, error);
    if (descriptor < 0)
        return false;
    bool ok = hub_client_download(client, fetch->url_path, descriptor, fetch->blob.bytes,
                                  fetch->progress, error);
    close(descriptor);
    return ok && (path_rename(&io_system_calls, partial.text,
                              blob_path(cache, &fetch->blob, "").text, error) ||
                  has_blob(cache, &fetch->blob));
}

static bool link_blob(const hub_cache *cache, const hub_fetch *fetch, osp_error *error) {
    path_text link = path_join(hub_cache_snapshot(cache).text, fetch->name);
    path_text target = path_format("../../blobs/%s", fetch->blob.etag);
    for (const char *at = fetch->name; (at = strchr(at, '/')); at++)
        target = path_join("..", target.text);
    if (hub_cache_has(cache, fetch->name))
        return true;
    if (!folder_make(path_parent(link.text).text, error) || !path_remove(link.text, error))
        return false;
    // Where there are no links, the snapshot holds the file itself.
    return !symlink(target.text, link.text) || errno == EEXIST ||
           path_rename(&io_system_calls, blob_path(cache, &fetch->blob, "").text, link.text, error);
}

bool hub_cache_add(const hub_cache *cache, hub_client *client, const hub_fetch *fetch,
                   const osp_observer *observer, osp_error *error) {
    int lock = open_with_folder(path_format("%s/%s.lock", cache->locks.text, fetch->blob.etag).text,
                                error);
    if (lock < 0)
        return false;
    bool ok = wait_for_lock(cache, lock, fetch, observer, error) &&
              (hub_cache_has(cache, fetch->name) || has_blob(cache, &fetch->blob) ||
               download_blob(cache, client, fetch, error)) &&
              link_blob(cache, fetch, error);
    close(lock);
    return ok;
}
