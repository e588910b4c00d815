// A repository's GGUF files. Their vocabulary and shape lie in the same file as their weights, so
// a job that needs no weights fetches only the start of each part, to HEADERS/COMMIT/FILE.
#include "base/sizes.h"
#include "formats/gguf.h"
#include "formats/gguf/choice.h"
#include "formats/hub/resolution.h"
#include "formats/model_folder.h"
#include "io/files.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define HEADERS "/.overspill-headers/"

enum {
    FOLDER_DEPTH = 8,
    SMALL_MODEL_BYTES = 32 << 20, // its header is much of it, so it comes whole
    FIRST_TRY_BYTES = 1 << 20,
};

static path_text header_folder(const resolution *self) {
    return path_format("%s" HEADERS "%s", self->cache.folder.text, self->cache.commit);
}

bool repository_recall_header(resolution *self, const char *path, char commit[COMMIT_DIGITS + 1]) {
    const char *rest = strstr(path, HEADERS);
    if (!rest || strcspn(rest += strlen(HEADERS), "/") != COMMIT_DIGITS || !rest[COMMIT_DIGITS])
        return false;
    snprintf(commit, COMMIT_DIGITS + 1, "%.*s", COMMIT_DIGITS, rest);
    self->tag = path_format("%s", rest + COMMIT_DIGITS + 1);
    return true;
}

// ---- Choosing

static void list_files(const resolution *self, buffer *names) {
    if (!self->client) {
        gguf_list_files(hub_cache_snapshot(&self->cache).text, FOLDER_DEPTH, names);
        if (self->need == HUB_WITH_WEIGHTS)
            return;
        buffer headers = {0};
        gguf_list_files(header_folder(self).text, FOLDER_DEPTH, &headers);
        FOR_EACH_NAME(name, &headers) {
            if (!hub_cache_has(&self->cache, name))
                names_add(names, name);
        }
        names->failed |= headers.failed;
        buffer_free(&headers);
    }
    FOR_EACH_NAME(name, &self->listing) {
        if (path_name_matches(name, "*.gguf") && path_stays_inside(name))
            names_add(names, name);
    }
}

// Whether the repository has the file, or may have.
static bool may_offer(resolution *self, const char *name) {
    return repository_offers(self, name) ||
           (!self->client && !hub_cache_knows_absence(&self->cache, name));
}

// Many repositories of GGUF files keep the original's config.json beside them.
static bool has_other_model(resolution *self) {
    if (repository_offers(self, "adapter_config.json") ||
        (self->need == HUB_TOKENIZER && repository_offers(self, "tokenizer.json")))
        return true;
    if (!repository_offers(self, "config.json"))
        return false;
    bool found = false;
    for (const char *const *name = model_weight_names; *name && !found; name++)
        found = may_offer(self, *name);
    FOR_EACH_NAME(name, &self->listing) {
        found |= path_has_suffix(name, ".safetensors"); // transformers_weights may name it
    }
    return found;
}

bool repository_means_gguf(resolution *self) {
    if (*self->tag.text || self->need == HUB_ADAPTER)
        return *self->tag.text;
    buffer names = {0};
    list_files(self, &names);
    const bool found = gguf_lists_model(&names);
    buffer_free(&names);
    return found && !has_other_model(self);
}

typedef struct {
    resolution *search;
    resolution sized; // the listing again, with sizes, from the first time that one is needed
} measuring;

static int64_t measure_file(void *context, const char *name) {
    measuring *self = context;
    resolution *sized = &self->sized;
    struct stat status;
    if (!stat(path_join(hub_cache_snapshot(&self->search->cache).text, name).text, &status))
        return status.st_size;
    if (!self->search->client)
        return -1;
    osp_error ignored;
    if (!sized->client) {
        *sized = *self->search;
        sized->listing = sized->sizes = (buffer){0};
        sized->pin = self->search->cache.commit;
        if (!repository_describe(sized, false, true, &ignored))
            buffer_truncate(&sized->listing, 0);
    }
    const int64_t index = repository_find(sized, name);
    hub_blob blob = {.bytes = index < 0 ? -1 : BUFFER_ITEMS(&sized->sizes, int64_t)[index]};
    // A mirror may list no sizes.
    return blob.bytes >= 0 || hub_client_describe(sized->client, repository_url(sized, name).text,
                                                  &blob, &ignored)
               ? blob.bytes
               : -1;
}

// Lists the parts of the chosen model, the first first.
static bool choose_parts(resolution *self, buffer *parts, osp_error *error) {
    buffer names = {0};
    list_files(self, &names);
    measuring state = {.search = self};
    path_text first;
    bool ok =
        gguf_choose(&names, self->tag.text, (gguf_measure){&state, measure_file}, &first, error);
    buffer_free(&state.sized.listing);
    buffer_free(&state.sized.sizes);
    buffer_free(&names);
    const int count = ok ? (int)max64(gguf_part_of(first.text).count, 1) : 0;
    for (int part = 1; ok && part <= count; part++) {
        const path_text name = gguf_part_path(first.text, part);
        names_add(parts, name.text);
        if (self->client && repository_find(self, name.text) < 0)
            ok = FAIL(error, OSP_ERROR_UNSUPPORTED, "the repository lacks the part %s", name.text);
    }
    return ok && buffer_check(parts, error);
}

// ---- Headers

static bool has_all_in(const char *folder, const buffer *parts) {
    FOR_EACH_NAME(name, parts) {
        if (stat(path_join(folder, name).text, &(struct stat){0}))
            return false;
    }
    return true;
}

// Nothing says how long a header is, so twice as much is fetched until it can be read.
static bool download_header(resolution *self, const char *name, const char *path, int descriptor,
                            osp_error *error) {
    const path_text url = repository_url(self, name);
    hub_blob blob;
    if (!hub_client_describe(self->client, url.text, &blob, error))
        return false;
    for (int64_t bytes = FIRST_TRY_BYTES;; bytes *= 2) {
        bool needs_more;
        if (!hub_client_download_start(self->client, url.text, descriptor, min64(bytes, blob.bytes),
                                       error))
            return false;
        if (gguf_make_header(path, name, descriptor, &needs_more, error))
            return true;
        if (!needs_more || bytes >= blob.bytes)
            return false;
    }
}

static bool fetch_header(resolution *self, const char *name, osp_error *error) {
    const path_text path = path_join(header_folder(self).text, name);
    if (path_exists(path.text))
        return true;
    path_text partial = path_format("%s.XXXXXX", path.text); // other ranks may be doing the same
    if (!folder_make(path_parent(path.text).text, error))
        return false;
    const int descriptor = mkstemp(partial.text);
    if (descriptor < 0)
        return FAIL_SYSTEM(error, "cannot create %s", partial.text);
    const bool ok = download_header(self, name, partial.text, descriptor, error) &&
                    ((!fchmod(descriptor, 0644) && !fsync(descriptor)) ||
                     FAIL_SYSTEM(error, "cannot write to the cache")) &&
                    path_rename(&io_system_calls, partial.text, path.text, error);
    close(descriptor);
    if (!ok)
        (void)unlink(partial.text);
    return ok;
}

static bool count_missing(resolution *self, const buffer *parts, int64_t *bytes, osp_error *error) {
    FOR_EACH_NAME(name, parts) {
        hub_blob blob;
        if (*bytes > SMALL_MODEL_BYTES || hub_cache_has(&self->cache, name))
            continue;
        if (!hub_client_describe(self->client, repository_url(self, name).text, &blob, error))
            return FAIL_WITHIN(error, "%s", name);
        *bytes += min64(hub_cache_missing_bytes(&self->cache, &blob), GIB);
    }
    return true;
}

static bool fetch_parts(resolution *self, buffer *parts, osp_error *error) {
    const path_text snapshot = hub_cache_snapshot(&self->cache), headers = header_folder(self);
    const bool may_wait = self->need != HUB_WITH_WEIGHTS && !has_all_in(snapshot.text, parts);
    bool headers_only = may_wait && !self->client && has_all_in(headers.text, parts);
    if (may_wait && self->client) {
        int64_t missing_bytes = 0;
        if (!count_missing(self, parts, &missing_bytes, error))
            return false;
        headers_only = missing_bytes > SMALL_MODEL_BYTES;
    }
    self->gguf = path_join(headers_only ? headers.text : snapshot.text, buffer_text(parts));
    if (!headers_only)
        return repository_fetch(self, parts, error);
    FOR_EACH_NAME(name, parts) {
        if (self->client && !fetch_header(self, name, error))
            return false;
    }
    return true;
}

bool repository_fetch_gguf(resolution *self, osp_error *error) {
    // The cache cannot say which other files a tag would fit.
    self->in_doubt |= !path_name_matches(self->tag.text, "*.gguf");
    buffer parts = {0};
    const bool ok = choose_parts(self, &parts, error) && fetch_parts(self, &parts, error);
    buffer_free(&parts);
    return ok;
}
