#include "formats/hub/cache.h"

#include "base/sizes.h"
#include "formats/hub/digest.h"
#include "io/files.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

bool hub_is_commit(const char *text) {
    return strspn(text, "0123456789abcdef") == COMMIT_DIGITS && !text[COMMIT_DIGITS];
}

bool hub_cache_locate(hub_cache *cache, const char *repository, osp_error *error) {
    path_text root;
    if (!hub_cache_root(&root, error))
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
    path_text commit = hub_is_commit(revision) ? path_format("%s", revision)
                                               : hub_read_word(ref_path(cache, revision).text);
    if (!hub_is_commit(commit.text))
        return false;
    memcpy(cache->commit, commit.text, sizeof cache->commit);
    return true;
}

void hub_cache_remember(const hub_cache *cache, const char *revision) {
    path_text path = ref_path(cache, revision);
    osp_error ignored;
    if (!hub_is_commit(revision) && strcmp(hub_read_word(path.text).text, cache->commit) != 0 &&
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

// Returns a descriptor, or -1.
static int open_with_folder(const char *path, osp_error *error) {
    if (!folder_make(path_parent(path).text, error))
        return -1;
    int descriptor = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (descriptor < 0)
        error_set_system(error, "cannot create %s", path);
    return descriptor;
}

static path_text absence_path(const hub_cache *cache, const char *name) {
    return path_format("%s/.no_exist/%s/%s", cache->folder.text, cache->commit, name);
}

bool hub_cache_knows_absence(const hub_cache *cache, const char *name) {
    return length_of(absence_path(cache, name).text) >= 0;
}

void hub_cache_note_absence(const hub_cache *cache, const char *name) {
    int descriptor = open_with_folder(absence_path(cache, name).text, &(osp_error){0});
    if (descriptor >= 0)
        close(descriptor);
}

static path_text blob_path(const hub_cache *cache, const hub_blob *blob, const char *suffix) {
    return path_format("%s/blobs/%s%s", cache->folder.text, blob->etag, suffix);
}

static bool has_blob(const hub_cache *cache, const hub_blob *blob) {
    return length_of(blob_path(cache, blob, "").text) == blob->bytes;
}

int64_t hub_cache_missing_bytes(const hub_cache *cache, const hub_blob *blob) {
    struct stat partial; // another tool's partial download may be sparse
    int64_t begun = stat(blob_path(cache, blob, ".incomplete").text, &partial)
                        ? 0
                        : min64(partial.st_size, partial.st_blocks * 512);
    return has_blob(cache, blob) ? 0 : max64(blob->bytes - begun, 0);
}

// The lock's holder may be another rank, which shows no progress of its own.
static bool wait_for_lock(const hub_cache *cache, int lock, const hub_fetch *fetch,
                          const osp_observer *observer, osp_error *error) {
    for (int tenths = 0; file_try_lock(lock) == FILE_LOCK_BUSY; tenths++) {
        if (tenths == 10)
            notify(observer, "waiting for another process that is downloading %s", fetch->name);
        osp_progress progress = fetch->progress;
        progress.done += fetch->blob.bytes - hub_cache_missing_bytes(cache, &fetch->blob);
        notify_progress(observer, progress);
        if (!may_continue(observer, error))
            return false;
        sleep_seconds(0.1);
    }
    return true;
}

static bool empty_file(int descriptor, osp_error *error) {
    return !ftruncate(descriptor, 0) || FAIL_SYSTEM(error, "cannot write to the cache");
}

// What the file holds already may come from any tool, so only the digest tells whether it was
// right.
static bool complete_file(hub_client *client, const hub_fetch *fetch, int descriptor,
                          const osp_observer *observer, osp_error *error) {
    const bool checked = hub_digest_is_known(&fetch->blob);
    if (!checked) {
        notify(observer, "the hub gives no digest of %s, so only its length is checked",
               fetch->name);
        if (!empty_file(descriptor, error))
            return false;
    }
    for (bool again = false, matches = !checked;; again = true) {
        if (!hub_client_download(client, fetch->url_path, descriptor, fetch->blob.bytes,
                                 fetch->progress, error) ||
            (checked && !hub_digest_check(&fetch->blob, descriptor, observer, &matches, error)))
            return false;
        if (matches)
            return true;
        if (!empty_file(descriptor, error))
            return false;
        if (again)
            return FAIL(error, OSP_ERROR_SYSTEM,
                        "the download is damaged: twice, its %s checksum was not the hub's %s",
                        strlen(fetch->blob.etag) == COMMIT_DIGITS ? "git" : "SHA-256",
                        fetch->blob.etag);
        notify(observer, "%s does not have the hub's checksum; downloading it afresh", fetch->name);
    }
}

static bool download_blob(const hub_cache *cache, hub_client *client, const hub_fetch *fetch,
                          const osp_observer *observer, osp_error *error) {
    path_text partial = blob_path(cache, &fetch->blob, ".incomplete");
    int descriptor = open_with_folder(partial.text, error);
    if (descriptor < 0)
        return false;
    bool ok = complete_file(client, fetch, descriptor, observer, error);
    close(descriptor);
    if (!ok && !length_of(partial.text))
        (void)unlink(partial.text);
    return ok && (path_rename(&io_system_calls, partial.text,
                              blob_path(cache, &fetch->blob, "").text, error) ||
                  has_blob(cache, &fetch->blob));
}

static bool link_blob(const hub_cache *cache, const hub_fetch *fetch, bool is_new,
                      osp_error *error) {
    path_text link = path_join(hub_cache_snapshot(cache).text, fetch->name);
    path_text target = path_format("../../blobs/%s", fetch->blob.etag);
    for (const char *at = fetch->name; (at = strchr(at, '/')); at++)
        target = path_join("..", target.text);
    if (hub_cache_has(cache, fetch->name))
        return true;
    if (!folder_make(path_parent(link.text).text, error) || !path_remove(link.text, error))
        return false;
    if (hub_may_link() && (!symlink(target.text, link.text) || errno == EEXIST))
        return true;
    // Where symbolic links fail, the snapshot holds the file itself. A blob that was there before
    // is copied, since other snapshots may link to it.
    path_text blob = blob_path(cache, &fetch->blob, "");
    return is_new ? path_rename(&io_system_calls, blob.text, link.text, error)
                  : file_copy(&io_system_calls, blob.text, link.text, error);
}

bool hub_cache_add(const hub_cache *cache, hub_client *client, const hub_fetch *fetch,
                   const osp_observer *observer, osp_error *error) {
    int lock = open_with_folder(path_format("%s/%s.lock", cache->locks.text, fetch->blob.etag).text,
                                error);
    if (lock < 0)
        return false;
    bool ok = wait_for_lock(cache, lock, fetch, observer, error);
    bool is_new = !hub_cache_has(cache, fetch->name) && !has_blob(cache, &fetch->blob);
    ok = ok && (!is_new || download_blob(cache, client, fetch, observer, error)) &&
         link_blob(cache, fetch, is_new, error);
    close(lock);
    return ok;
}
