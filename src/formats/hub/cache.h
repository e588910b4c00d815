// One repository in the cache of huggingface_hub:
//
//   models--OWNER--NAME/blobs/ETAG             a file's content; ETAG.incomplete while it grows
//   models--OWNER--NAME/snapshots/COMMIT/FILE  a link to its blob
//   models--OWNER--NAME/refs/REVISION          the commit that a branch or a tag stood for
//   models--OWNER--NAME/.no_exist/COMMIT/FILE  says that the commit has no such file
//   .locks/models--OWNER--NAME/ETAG.lock       held by whoever downloads the blob
#pragma once

#include "base/path.h"
#include "formats/hub/client.h"

enum { COMMIT_DIGITS = 40 };

typedef struct {
    path_text folder, locks;
    char commit[COMMIT_DIGITS + 1];
} hub_cache;

bool hub_is_commit(const char *text);

bool hub_cache_locate(hub_cache *cache, const char *repository, osp_error *error);
// Sets the commit, if the cache knows the revision.
bool hub_cache_recall(hub_cache *cache, const char *revision);
// Writes the revision's ref. Failure is ignored, since a cache may be read-only.
void hub_cache_remember(const hub_cache *cache, const char *revision);

path_text hub_cache_snapshot(const hub_cache *cache);
bool hub_cache_has(const hub_cache *cache, const char *name);
bool hub_cache_knows_absence(const hub_cache *cache, const char *name);
void hub_cache_note_absence(const hub_cache *cache, const char *name); // does what it can
int64_t hub_cache_missing_bytes(const hub_cache *cache, const hub_blob *blob);

typedef struct {
    const char *name, *url_path;
    hub_blob blob;
    osp_progress progress;
} hub_fetch;

// Downloads the blob unless another process does, checks it, and links it into the snapshot.
bool hub_cache_add(const hub_cache *cache, hub_client *client, const hub_fetch *fetch,
                   const osp_observer *observer, osp_error *error);
