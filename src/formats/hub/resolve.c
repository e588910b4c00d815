#include "formats/hub.h"

#include "formats/adapter.h"
#include "formats/gguf.h"
#include "formats/gguf/choice.h"
#include "formats/hub/resolution.h"
#include "formats/model_folder.h"
#include "io/files.h"

#define ANY_WEIGHTS "weights in safetensors or .bin form"

// ---- Choosing files. One walk both fetches them, and finds whether the cache has them all. ----

static bool want(resolution *self, buffer *names, const char *name) {
    bool offered = repository_offers(self, name);
    if (offered)
        names_add(names, name);
    return offered;
}

static bool refuse_lacking(const resolution *self, const char *what, osp_error *error) {
    return (self->need == HUB_ADAPTER || model_refuse_foreign(&self->listing, error)) &&
           FAIL(error, OSP_ERROR_UNSUPPORTED, "the repository has no %s", what);
}

static bool want_first(resolution *self, buffer *names, const char *const *choices) {
    while (*choices && !want(self, names, *choices))
        choices++;
    return *choices;
}

// `names` holds one file, which may be an index.
static bool fetch_with_shards(resolution *self, buffer *names, osp_error *error) {
    path_text path = path_join(hub_cache_snapshot(&self->cache).text, buffer_text(names));
    return repository_fetch(self, names, error) &&
           (!path_has_suffix(path.text, ".index.json") ||
            (model_index_shards(path.text, names, error) && repository_fetch(self, names, error)));
}

static bool fetch_model_weights(resolution *self, buffer *names, osp_error *error) {
    json_object *config;
    const char *named = NULL;
    bool ok = model_folder_read_config(hub_cache_snapshot(&self->cache).text, &config, error) &&
              model_named_weights(config, &named, error) &&
              ((named ? want(self, names, named) : want_first(self, names, model_weight_names)) ||
               refuse_lacking(self, named ? named : ANY_WEIGHTS, error));
    json_object_put(config);
    return ok && fetch_with_shards(self, names, error);
}

// A merged model may have kept the config of an adapter that is gone.
static bool fetch_adapter_weights(resolution *self, buffer *names, osp_error *error) {
    if (want(self, names, ADAPTER_WEIGHTS_FILE) || want(self, names, ADAPTER_PICKLE_FILE))
        return repository_fetch(self, names, error);
    return self->need != HUB_ADAPTER || refuse_lacking(self, ANY_WEIGHTS, error);
}

static bool fetch_tokenizer(resolution *self, osp_error *error) {
    buffer names = {0};
    for (int i = 0; model_companions[i]; i++)
        want(self, &names, model_companions[i]);
    const bool found = names.size || refuse_lacking(self, "tokenizer", error);
    want(self, &names, "config.json"); // it may be what names the tokenizer's class
    const bool ok = found && repository_fetch(self, &names, error);
    buffer_free(&names);
    return ok;
}

// A config is fetched after the tokenizer's files, so that a snapshot with a config has those too.
static bool fetch_files(resolution *self, osp_error *error) {
    *self->gguf.text = 0;
    if (repository_means_gguf(self))
        return repository_fetch_gguf(self, error);
    if (self->need == HUB_TOKENIZER)
        return fetch_tokenizer(self, error);
    const bool has_model = repository_offers(self, "config.json"),
               has_adapter = repository_offers(self, ADAPTER_CONFIG_FILE);
    // An adapter may be named as the model, since it leads to its base.
    if (!has_adapter && (self->need == HUB_ADAPTER || !has_model))
        return refuse_lacking(self, self->need == HUB_ADAPTER ? ADAPTER_CONFIG_FILE : "config.json",
                              error);
    buffer names = {0};
    for (int i = 0; model_companions[i]; i++)
        want(self, &names, model_companions[i]);
    want(self, &names, ADAPTER_CONFIG_FILE);
    if (self->need != HUB_ADAPTER)
        want(self, &names, "config.json");
    bool ok = repository_fetch(self, &names, error) &&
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
    resolution search = {
        .tag = self->tag, .pin = revision, .need = HUB_WITH_WEIGHTS, .cache = self->cache};
    return is_cached(&search);
}

static bool has_any_gguf(const resolution *self, const char *revision) {
    hub_cache cache = self->cache;
    buffer names = {0};
    if (hub_cache_recall(&cache, revision))
        gguf_list_files(hub_cache_snapshot(&cache).text, 1, &names);
    const bool found = gguf_lists_model(&names);
    buffer_free(&names);
    return found;
}

// Offline, a revision means the commit in its ref file. So the ref is never moved from a commit
// whose whole model is cached to one that is cached only in part.
static void move_ref(const resolution *self) {
    const char *revision = self->revision.text;
    if (has_whole_model(self, self->cache.commit) ||
        !(has_whole_model(self, revision) || has_any_gguf(self, revision)) ||
        (!*self->gguf.text && hub_cache_knows_absence(&self->cache, "config.json")))
        hub_cache_remember(&self->cache, revision);
}

static bool download(resolution *self, bool patient, osp_error *error) {
    self->client = hub_client_open(self->observer, error);
    bool ok = self->client &&
              (repository_describe(self, patient, false, error) ||
               (patient && FAIL_WITHIN(error, "no such folder here, and as a hub name"))) &&
              fetch_files(self, error);
    hub_client_close(self->client);
    self->client = NULL;
    buffer_free(&self->listing);
    buffer_free(&self->sizes);
    return ok;
}

static bool refuse_offline(resolution *self, const char *variable, osp_error *error) {
    if (has_any_gguf(self, self->pin) && repository_means_gguf(self) &&
        !repository_fetch_gguf(self, error))
        return FAIL_WITHIN(error, "%s is set, so only the cache is searched", variable);
    return FAIL(error, OSP_ERROR_INPUT, "no such folder, %s is set, and %s lacks its files",
                variable, self->cache.folder.text);
}

static bool resolve(resolution *self, osp_error *error) {
    const char *offline = hub_offline_variable();
    const bool cached = is_cached(self);
    const resolution copy = *self;
    if (offline)
        return cached || refuse_offline(self, offline, error);
    // A commit never changes. With a copy to fall back on, a hub in trouble is not waited for.
    if ((cached && !self->in_doubt && hub_is_commit(self->pin)) || download(self, !cached, error)) {
        move_ref(self);
        return true;
    }
    if (!cached || (error->status != OSP_ERROR_SYSTEM && error->status != OSP_ERROR_INPUT))
        return false;
    *self = copy;
    notify(self->observer, "using the cached copy of %s, which could not be brought up to date: %s",
           self->repository.text, error->message);
    return true;
}

// What follows `mark` in a name, up to the other mark.
static path_text name_part(const char *model, char mark, const char *otherwise) {
    const char *part = strchr(model, mark);
    return part ? path_format("%.*s", (int)strcspn(part + 1, mark == '@' ? ":" : "@"), part + 1)
                : path_format("%s", otherwise);
}

hub_name hub_name_parse(const char *model) {
    return (hub_name){path_format("%.*s", (int)strcspn(model, "@:"), model),
                      name_part(model, '@', "main"), name_part(model, ':', "")};
}

path_text hub_pinned_name(const char *model, const char *found) {
    const hub_name name = hub_name_parse(model);
    hub_cache cache;
    if (!hub_cache_locate(&cache, name.repository.text, &(osp_error){0}) ||
        strncmp(found, cache.folder.text, strlen(cache.folder.text)) != 0)
        return (path_text){""};
    const path_text snapshots = path_join(cache.folder.text, "snapshots/");
    const size_t bytes = strlen(snapshots.text);
    if (strncmp(found, snapshots.text, bytes) != 0) // a GGUF file's header lies elsewhere
        return path_format("%s", model);
    return path_format("%s@%.*s%s%s", name.repository.text, COMMIT_DIGITS, found + bytes,
                       *name.tag.text ? ":" : "", name.tag.text);
}

static bool resolve_name(resolution *self, const char *model, const char *commit, path_text *found,
                         osp_error *error) {
    const hub_name name = hub_name_parse(model);
    self->repository = name.repository;
    self->revision = name.revision;
    if (!*self->tag.text)
        self->tag = name.tag;
    self->pin = commit ? commit : self->revision.text;
    if (!hub_is_name(self->repository.text) || !path_stays_inside(self->revision.text) ||
        (strchr(model, ':') && (!*name.tag.text || self->need == HUB_ADAPTER)))
        return FAIL(error, OSP_ERROR_INPUT,
                    "%s: no such folder, and not a hub name of the form OWNER/NAME[@REVISION]%s",
                    model, self->need == HUB_ADAPTER ? "" : "[:TAG]");
    if (!hub_cache_locate(&self->cache, self->repository.text, error) || !resolve(self, error))
        return FAIL_WITHIN(error, "%s", model);
    *found = *self->gguf.text ? self->gguf : hub_cache_snapshot(&self->cache);
    return true;
}

// ---- What is on this machine

static int64_t measure_local(void *folder, const char *name) {
    int64_t bytes;
    return model_file_check(path_join(folder, name).text, &bytes, &(osp_error){0}) ? bytes : -1;
}

static bool resolve_folder(path_text folder, const char *tag, hub_need need, path_text *found,
                           osp_error *error) {
    *found = folder;
    if (!*tag &&
        (need == HUB_ADAPTER || model_folder_has_other(folder.text, need == HUB_TOKENIZER)))
        return true;
    buffer names = {0};
    gguf_list_files(folder.text, 1, &names);
    path_text first;
    bool ok = buffer_check(&names, error);
    if (ok && (*tag || gguf_lists_model(&names))) {
        ok = gguf_choose(&names, tag, (gguf_measure){folder.text, measure_local}, &first, error) ||
             FAIL_WITHIN(error, "%s", folder.text);
        *found = ok ? path_join(folder.text, first.text) : folder;
    }
    buffer_free(&names);
    return ok;
}

path_text hub_local_folder(const char *model) {
    const char *colon = path_exists(model) ? NULL : strrchr(model, ':');
    const path_text folder = path_format("%.*s", (int)(colon ? colon - model : PATH_MAX), model);
    return path_is_folder(folder.text) ? folder : (path_text){0};
}

// Otherwise "https" would be asked for as a repository, with the rest for a tag.
static bool is_web_address(const char *model) {
    return strstr(model, "://") || !strncmp(model, "hf.co/", strlen("hf.co/")) ||
           !strncmp(model, "huggingface.co/", strlen("huggingface.co/"));
}

bool hub_resolve(const char *model, hub_need need, const osp_observer *observer, path_text *found,
                 osp_error *error) {
    const path_text folder = hub_local_folder(model);
    const char *tag = model + strlen(folder.text);
    *found = path_format("%s", model);
    if (*folder.text && (!*tag || need != HUB_ADAPTER))
        return resolve_folder(folder, *tag ? tag + 1 : "", need, found, error);
    if (!path_exists(model) && is_web_address(model))
        return FAIL(error, OSP_ERROR_INPUT,
                    "%s is a web address; name a repository of the hub as OWNER/NAME, and a GGUF "
                    "file in it as OWNER/NAME:Q4_K_M or OWNER/NAME:FILE.gguf",
                    model);
    if (!path_exists(model) && (strchr(model, ':') || !path_name_matches(model, "*.gguf")))
        return resolve_name(&(resolution){.need = need, .observer = observer}, model, NULL, found,
                            error);
    if (!model_file_check(model, NULL, error) ||
        !(path_name_matches(model, "*.gguf") || model_refuse_foreign_file(model, error)))
        return false;
    if (!gguf_recognize(model))
        return FAIL(error, OSP_ERROR_INPUT, "%s is a file; name the folder that holds the model",
                    model);
    return need != HUB_ADAPTER ||
           FAIL(error, OSP_ERROR_UNSUPPORTED,
                "%s is a GGUF file; name the adapter's folder, as PEFT saves it", model);
}

// A snapshot's folder is named by its commit.
bool hub_add_weights(const char *model, const osp_observer *observer, path_text *found,
                     osp_error *error) {
    resolution self = {.need = HUB_WITH_WEIGHTS, .observer = observer};
    if (!strcmp(model, found->text))
        return true;
    if (path_is_folder(found->text))
        return resolve_name(&self, model, strrchr(found->text, '/') + 1, &(path_text){0}, error);
    char commit[COMMIT_DIGITS + 1];
    return !repository_recall_header(&self, found->text, commit) ||
           resolve_name(&self, model, commit, found, error);
}
