// The search for one model's files, in the cache or at the hub.
#pragma once

#include "formats/hub.h"
#include "formats/hub/cache.h"

typedef struct {
    path_text repository, revision;
    path_text tag;   // of a GGUF model; or empty
    const char *pin; // a commit or the revision: what is asked for
    hub_need need;
    const osp_observer *observer;
    hub_cache cache;
    hub_client *client; // NULL while only the cache is searched
    buffer listing;     // the repository's files, each ended by a NUL
    buffer sizes;       // int64_t, for each of them; -1 unless they were asked for
    bool in_doubt;      // a file is not cached, and the cache cannot say whether it exists
    path_text gguf;     // what was found, if it is not the snapshot itself
} resolution;

// ---- repository.c

// Learns the commit and its files.
bool repository_describe(resolution *self, bool patient, bool with_sizes, osp_error *error);
// A file's place in the listing, or -1.
int64_t repository_find(const resolution *self, const char *name);
path_text repository_url(const resolution *self, const char *name);
// Whether the repository has the file; without a client, whether the cache has.
bool repository_offers(resolution *self, const char *name);
// Fetches those of the files that the snapshot lacks, and empties the list. Without a client, it
// fails if there are any.
bool repository_fetch(resolution *self, buffer *names, osp_error *error);

// ---- gguf_files.c

// Whether the model is in GGUF: a tag says so, or the lack of any other weights.
bool repository_means_gguf(resolution *self);
// Chooses the model, fetches it or its headers, and sets self->gguf.
bool repository_fetch_gguf(resolution *self, osp_error *error);
// Whether `path` is that of a header. If so, sets the commit and the tag that choose its file.
bool repository_recall_header(resolution *self, const char *path, char commit[COMMIT_DIGITS + 1]);
