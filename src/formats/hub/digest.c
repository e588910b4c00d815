#include "formats/hub/digest.h"

#include "base/sizes.h"
#include "io/io.h"

#include <errno.h>
#include <inttypes.h>
#include <nettle/base16.h>
#include <nettle/nettle-meta.h>
#include <nettle/sha1.h>
#include <nettle/sha2.h>
#include <nettle/version.h>
#include <string.h>
#include <unistd.h>

enum { PIECE_BYTES = 64 << 10, EVICT_BYTES = 8 << 20 };

// A large file goes by the hash of its content. One that git holds goes by its blob id, which is
// the hash of a short header and the content; a repository uses either SHA-1 or SHA-256 for that.
typedef struct {
    const struct nettle_hash *hash;
    bool is_blob_id;
} recipe;

static const recipe recipes[] = {
    {&nettle_sha256, false}, {&nettle_sha256, true}, {&nettle_sha1, true}, {&nettle_sha1, false}};

typedef union {
    struct sha1_ctx sha1;
    struct sha256_ctx sha256;
} hash_state;

static bool could_give(const recipe *how, const hub_blob *blob) {
    return strlen(blob->etag) == BASE16_ENCODE_LENGTH((size_t)how->hash->digest_size);
}

bool hub_digest_is_known(const hub_blob *blob) {
    for (int i = 0; i < COUNT_OF(recipes); i++)
        if (could_give(&recipes[i], blob))
            return true;
    return false;
}

static bool ends_in(const struct nettle_hash *hash, hash_state *state, const char *etag) {
    uint8_t digest[SHA256_DIGEST_SIZE];
    char text[BASE16_ENCODE_LENGTH(sizeof digest) + 1] = {0};
#if NETTLE_VERSION_MAJOR < 4
    hash->digest(state, hash->digest_size, digest);
#else
    hash->digest(state, digest);
#endif
    base16_encode_update(text, hash->digest_size, digest);
    return !strcmp(text, etag);
}

static bool follow(const recipe *how, const hub_blob *blob, int descriptor,
                   const osp_observer *observer, bool *matches, osp_error *error) {
    uint8_t piece[PIECE_BYTES];
    hash_state state;
    how->hash->init(&state);
    if (how->is_blob_id) {
        int length = snprintf((char *)piece, sizeof piece, "blob %" PRId64, blob->bytes);
        how->hash->update(&state, (size_t)length + 1, piece);
    }
    osp_progress progress = {"checking", "bytes", .total = blob->bytes};
    for (ssize_t moved; (moved = pread(descriptor, piece, sizeof piece, progress.done));) {
        if (moved < 0 && errno == EINTR)
            continue;
        if (moved < 0)
            return FAIL_SYSTEM(error, "cannot read from the cache");
        how->hash->update(&state, (size_t)moved, piece);
        progress.done += moved;
        if (progress.done % EVICT_BYTES >= moved)
            continue;
        (void)io_evict(descriptor, 0, progress.done);
        notify_progress(observer, progress);
        if (!may_continue(observer, error))
            return false;
    }
    *matches = ends_in(how->hash, &state, blob->etag);
    return true;
}

bool hub_digest_check(const hub_blob *blob, int descriptor, const osp_observer *observer,
                      bool *matches, osp_error *error) {
    bool ok = true;
    *matches = false;
    for (const recipe *how = recipes; ok && !*matches && how < recipes + COUNT_OF(recipes); how++)
        // larger files are never in git itself
        if (could_give(how, blob) && (!how->is_blob_id || blob->bytes <= GIB))
            ok = follow(how, blob, descriptor, observer, matches, error);
    (void)io_evict(descriptor, 0, 0);
    return ok;
}
