#include "formats/hub/client.h"

#include "base/machine.h"
#include "base/path.h"
#include "base/sizes.h"
#include "io/files.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

enum { BODY_LIMIT_BYTES = 4 << 20, EVICT_BYTES = 8 << 20 };
// The hub's storage refuses to send more than 50 GB in one answer.
enum { RANGE_BYTES = 1 << 30 };
// A hub that has never answered gets fewer retries. The hub's rate limits last five minutes.
enum { RETRIES = 7, RETRIES_UNANSWERED = 2, LONGEST_PAUSE_SECONDS = 600 };

// What the headers of one request said. A large file is a redirect that describes what it links to.
typedef struct {
    char etag[80], linked_etag[80], length[24], linked_length[24], error_code[40];
    char error_message[256], retry_after[40], rate_limit[80];
    long status;
    bool has_data;
} reply;

struct hub_client {
    CURL *curl;
    struct curl_slist *headers;
    const osp_observer *observer;
    hub_access access;
    bool has_answered;
    char curl_message[CURL_ERROR_SIZE];

    // The request under way.
    reply reply;
    bool headers_only, failed; // failed: a callback has filled `error`
    osp_error *error;
    buffer *body; // or else the file
    int descriptor;
    int64_t written_bytes, file_bytes;
    bool only_start; // file_bytes is what is wanted of a longer file
    osp_progress progress;
};

static void keep_header(const char *line, size_t bytes, const char *name, char *value,
                        size_t room) {
    size_t length = strlen(name);
    if (bytes > length && !strncasecmp(line, name, length)) {
        while (length < bytes && line[length] == ' ')
            length++;
        snprintf(value, room, "%.*s", (int)(bytes - length), line + length);
        while (*value >= ' ' && *value <= '~') // some are shown to the user
            value++;
        *value = 0;
    }
}

static size_t on_header(char *line, size_t unit, size_t count, void *context) {
    hub_client *client = context;
    reply *seen = &client->reply;
    size_t bytes = unit * count;
    if (bytes > 5 && !strncmp(line, "HTTP/", 5)) {
        seen->etag[0] = seen->length[0] = 0;
        curl_easy_getinfo(client->curl, CURLINFO_RESPONSE_CODE, &seen->status);
        client->has_answered = true;
    }
    keep_header(line, bytes, "ETag:", seen->etag, sizeof seen->etag);
    keep_header(line, bytes, "Content-Length:", seen->length, sizeof seen->length);
    keep_header(line, bytes, "X-Linked-ETag:", seen->linked_etag, sizeof seen->linked_etag);
    keep_header(line, bytes, "X-Linked-Size:", seen->linked_length, sizeof seen->linked_length);
    keep_header(line, bytes, "X-Error-Code:", seen->error_code, sizeof seen->error_code);
    keep_header(line, bytes, "X-Error-Message:", seen->error_message, sizeof seen->error_message);
    keep_header(line, bytes, "Retry-After:", seen->retry_after, sizeof seen->retry_after);
    keep_header(line, bytes, "RateLimit:", seen->rate_limit, sizeof seen->rate_limit);
    // The storage behind the link need not answer HEAD, so end the request here.
    return client->headers_only && *seen->linked_etag && *seen->linked_length ? 0 : bytes;
}

static bool add_to_body(hub_client *client, const char *data, size_t bytes) {
    if (client->body->size + bytes > BODY_LIMIT_BYTES)
        return FAIL(client->error, OSP_ERROR_UNSUPPORTED, "the hub's answer is longer than %s",
                    size_format(BODY_LIMIT_BYTES).text);
    buffer_append(client->body, data, bytes);
    return buffer_check(client->body, client->error);
}

// Writes at explicit offsets, so that two processes whose locks do not work still write the same
// bytes to the same place.
static bool add_to_file(hub_client *client, const char *data, size_t bytes) {
    if (!client->reply.has_data && client->reply.status == 200) // the whole file, and not the range
        client->written_bytes = 0;
    client->reply.has_data = true;
    int64_t start = client->written_bytes, end = start + (int64_t)bytes;
    if (client->only_start)
        end = min64(end, client->file_bytes);
    if (end > client->file_bytes) {
        (void)!ftruncate(client->descriptor, 0);
        return FAIL(client->error, OSP_ERROR_SYSTEM,
                    "the hub sent more than the %" PRId64 " bytes that it announced",
                    client->file_bytes);
    }
    if (!file_write_at(&io_system_calls, client->descriptor, data, (size_t)(end - start), start))
        return FAIL_SYSTEM(client->error, "cannot write to the cache");
    client->written_bytes = end;
    return start / EVICT_BYTES == end / EVICT_BYTES || io_evict(client->descriptor, 0, 0) ||
           FAIL_SYSTEM(client->error, "cannot write to the cache");
}

static size_t on_data(char *data, size_t unit, size_t count, void *context) {
    hub_client *client = context;
    client->failed = !(client->body ? add_to_body : add_to_file)(client, data, unit * count);
    // A server that ignores ranges would go on to the end.
    const bool has_enough = client->only_start && client->reply.status == 200 &&
                            client->written_bytes == client->file_bytes;
    return client->failed || has_enough ? 0 : unit * count;
}

static int on_tick(void *context, curl_off_t a, curl_off_t b, curl_off_t c, curl_off_t d) {
    (void)a, (void)b, (void)c, (void)d;
    hub_client *client = context;
    if (!client->body && !client->headers_only && !client->only_start) {
        osp_progress progress = client->progress;
        progress.done += client->written_bytes;
        notify_progress(client->observer, progress);
    }
    client->failed = client->failed || !may_continue(client->observer, client->error);
    return client->failed;
}

// The file of CA certificates, or NULL for libcurl's default. A wheel's libcurl would look where
// the system that built it keeps them.
static const char *trusted_certificates(void) {
    static const char *const variables[] = {"CURL_CA_BUNDLE", "SSL_CERT_FILE",
                                            "REQUESTS_CA_BUNDLE"};
    static const char *const places[] = {"/etc/ssl/certs/ca-certificates.crt",
                                         "/etc/pki/tls/certs/ca-bundle.crt",
                                         "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"};
    for (int i = 0; i < COUNT_OF(variables); i++) {
        const char *named = getenv(variables[i]);
        if (named && *named)
            return named;
    }
    const char *built_in = curl_version_info(CURLVERSION_NOW)->cainfo;
    for (int i = 0; built_in && !path_exists(built_in) && i < COUNT_OF(places); i++)
        if (path_exists(places[i]))
            return places[i];
    return NULL;
}

static void configure(hub_client *client) {
    CURL *curl = client->curl;
    const char *bundle = trusted_certificates(), *folder = getenv("SSL_CERT_DIR");
    if (bundle)
        curl_easy_setopt(curl, CURLOPT_CAINFO, bundle);
    if (folder && *folder)
        curl_easy_setopt(curl, CURLOPT_CAPATH, folder);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, 10L);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "overspill/" OVERSPILL_VERSION);
    // libcurl leaves out Authorization once a redirect changes the host, the port or the scheme.
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, client->headers);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
    // HTTP/2 would add megabytes of buffers, and gains nothing for one transfer at a time.
    curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 256L << 10);
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, client->curl_message);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, client);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_data);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, client);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, client);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
}

hub_client *hub_client_open(const osp_observer *observer, osp_error *error) {
    hub_access access;
    if (!hub_access_read(&access, error))
        return NULL;
    const char *token = access.token.text;
    hub_client *client = calloc(1, sizeof *client);
    if (!client || curl_global_init(CURL_GLOBAL_DEFAULT)) {
        free(client);
        error_set(error, OSP_ERROR_SYSTEM, "cannot start libcurl");
        return NULL;
    }
    client->observer = observer;
    client->access = access;
    client->curl = curl_easy_init();
    if (*token)
        client->headers =
            curl_slist_append(NULL, path_format("Authorization: Bearer %s", token).text);
    if (!client->curl || (*token && !client->headers)) {
        hub_client_close(client);
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    configure(client);
    return client;
}

void hub_client_close(hub_client *client) {
    if (!client)
        return;
    curl_easy_cleanup(client->curl);
    curl_slist_free_all(client->headers);
    curl_global_cleanup();
    free(client);
    release_free_heap(); // TLS leaves megabytes of it
}

static bool is_transient(long status) {
    return status == 408 || status == 429 || status >= 500;
}

static void explain_status(const hub_client *client, osp_error *error) {
    const reply *seen = &client->reply;
    const hub_access *access = &client->access;
    const char *hub = access->endpoint, *code = seen->error_code;
    const char *login = access->withholds_token
                            ? "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, so that your token is sent"
                        : client->headers ? "set HF_TOKEN to a token that has access"
                                          : "set HF_TOKEN to your token";
    path_text said = path_format("HTTP %ld%s%s", seen->status, *seen->error_message ? ": " : "",
                                 seen->error_message);
    if (is_transient(seen->status))
        error_set(error, OSP_ERROR_SYSTEM, "%s %s (%s)", hub,
                  seen->status == 429 ? "has had too many requests" : "is in trouble", said.text);
    else if (client->headers && seen->status == 401 &&
             (!*code || strstr(seen->error_message, "Invalid credentials")))
        error_set(error, OSP_ERROR_INPUT,
                  "%s rejected the token from %s (%s); replace it, or remove it", hub,
                  access->token_source.text, said.text);
    else if (!strcmp(code, "GatedRepo"))
        error_set(error, OSP_ERROR_INPUT,
                  "it is gated: accept its terms on its page at %s, and %s (%s)", hub, login,
                  said.text);
    else if (!strcmp(code, "RevisionNotFound"))
        error_set(error, OSP_ERROR_INPUT, "the hub has no such revision (%s)", said.text);
    else if (seen->status == 401 || seen->status == 404)
        error_set(error, OSP_ERROR_INPUT,
                  "not found at %s (%s); check the name, and if it is private, %s", hub, said.text,
                  login);
    else
        error_set(error, OSP_ERROR_INPUT, "%s refused (%s)", hub, said.text);
}

// Asks for the part of the file that is still missing, at most RANGE_BYTES at a time.
static void choose_range(const hub_client *client) {
    int64_t start = client->written_bytes;
    char range[48];
    snprintf(range, sizeof range, "%" PRId64 "-%" PRId64, start,
             min64(start + RANGE_BYTES, client->file_bytes) - 1);
    bool in_ranges = client->only_start || client->file_bytes > RANGE_BYTES;
    curl_easy_setopt(client->curl, CURLOPT_RANGE, in_ranges ? range : NULL);
    curl_easy_setopt(client->curl, CURLOPT_RESUME_FROM_LARGE, (curl_off_t)(in_ranges ? 0 : start));
}

static CURLcode perform(hub_client *client, const char *path, osp_error *error) {
    CURL *curl = client->curl;
    const hub_access *access = &client->access;
    client->reply = (reply){0};
    client->failed = false;
    client->error = error;
    if (client->body)
        buffer_truncate(client->body, 0);
    curl_easy_setopt(curl, CURLOPT_URL, path_join(access->endpoint, path).text);
    curl_easy_setopt(curl, client->headers_only ? CURLOPT_NOBODY : CURLOPT_HTTPGET, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME,
                     client->file_bytes ? access->stall_seconds : access->answer_seconds);
    choose_range(client);
    CURLcode result = curl_easy_perform(curl);
    if (!result || client->failed)
        return result;
    if (result == CURLE_WRITE_ERROR && client->headers_only)
        return CURLE_OK;
    if (result == CURLE_HTTP_RETURNED_ERROR)
        explain_status(client, error);
    else
        error_set(error, OSP_ERROR_SYSTEM, "no answer from %s: %s", access->endpoint,
                  *client->curl_message ? client->curl_message : curl_easy_strerror(result));
    return result;
}

// How long to wait before a retry. The hub may say, in Retry-After or in a spent rate limit such as
// `"api";r=0;t=55`.
static double pause_seconds(const hub_client *client, int failures) {
    const reply *seen = &client->reply;
    const char *reset = strstr(seen->rate_limit, "t=");
    if (seen->status == 429 && reset && strstr(seen->rate_limit, "r=0"))
        return strtod(reset + 2, NULL) + 1;
    curl_off_t asked = 0;
    curl_easy_getinfo(client->curl, CURLINFO_RETRY_AFTER, &asked);
    if (asked > 0 || !strcmp(seen->retry_after, "0"))
        return (double)asked;
    return 0.25 * (1 << min64(failures, 5));
}

static bool pause_before_retry(const hub_client *client, int failures, osp_error *error) {
    double seconds = pause_seconds(client, failures);
    if (seconds > LONGEST_PAUSE_SECONDS)
        return FAIL_WITHIN(error, "try again in %.0f minutes", seconds / 60);
    if (seconds >= 1)
        notify(client->observer, "%s; trying again in %.0f s", error->message, seconds);
    for (double end = monotonic_seconds() + seconds; monotonic_seconds() < end; sleep_seconds(0.05))
        if (!may_continue(client->observer, error))
            return false;
    return true;
}

// Gives up after some tries in a row that get no further.
static bool perform_patiently(hub_client *client, const char *path, osp_error *error) {
    int64_t furthest = client->written_bytes;
    for (int failures = 0;; failures++) {
        CURLcode result = perform(client, path, error);
        if (!result || (client->reply.has_data && !client->failed &&
                        client->written_bytes == client->file_bytes))
            return true;
        if (client->written_bytes > furthest) {
            furthest = client->written_bytes;
            failures = 0;
        }
        if (result == CURLE_RANGE_ERROR) // the server only sends whole files
            client->written_bytes = 0;
        if (client->failed || error->status != OSP_ERROR_SYSTEM ||
            failures >= (client->has_answered ? RETRIES : RETRIES_UNANSWERED) ||
            !pause_before_retry(client, failures, error))
            return false;
    }
}

static void begin(hub_client *client, buffer *body, bool headers_only) {
    client->body = body;
    client->headers_only = headers_only;
    client->written_bytes = client->file_bytes = 0;
    client->only_start = false;
}

bool hub_client_get(hub_client *client, const char *path, bool patient, buffer *body,
                    osp_error *error) {
    begin(client, body, false);
    return patient ? perform_patiently(client, path, error) : !perform(client, path, error);
}

bool hub_client_describe(hub_client *client, const char *path, hub_blob *blob, osp_error *error) {
    begin(client, NULL, true);
    if (!perform_patiently(client, path, error))
        return false;
    const reply *seen = &client->reply;
    const char *etag = *seen->linked_etag ? seen->linked_etag : seen->etag;
    const char *length = *seen->linked_length ? seen->linked_length : seen->length;
    etag += strspn(etag, "W/\"");
    int digits = (int)strspn(etag, "0123456789abcdef");
    if (!digits || digits >= (int)sizeof blob->etag || (etag[digits] && etag[digits] != '"') ||
        !size_parse(length, &blob->bytes))
        return FAIL(error, OSP_ERROR_SYSTEM, "%s gave no usable ETag and size",
                    client->access.endpoint);
    snprintf(blob->etag, sizeof blob->etag, "%.*s", digits, etag);
    return true;
}

static bool transfer_file(hub_client *client, const char *path, osp_error *error) {
    for (bool more = true; more && client->written_bytes < client->file_bytes;) {
        int64_t before = client->written_bytes;
        if (!perform_patiently(client, path, error))
            return client->file_bytes > RANGE_BYTES && client->reply.status == 400
                       ? FAIL_WITHIN(
                             error,
                             "`hf download` can fetch a file of over 50 GB into the same cache")
                       : false;
        more = client->file_bytes > RANGE_BYTES && client->written_bytes > before;
    }
    return client->written_bytes == client->file_bytes ||
           FAIL(error, OSP_ERROR_SYSTEM,
                "the hub sent %" PRId64 " of the %" PRId64 " bytes that it announced",
                client->written_bytes, client->file_bytes);
}

static bool download(hub_client *client, const char *path, int descriptor, int64_t bytes,
                     osp_error *error) {
    client->descriptor = descriptor;
    client->file_bytes = bytes;
    int64_t present = lseek(descriptor, 0, SEEK_END);
    if (present < 0 || (present > bytes && ftruncate(descriptor, 0)))
        return FAIL_SYSTEM(error, "cannot write to the cache");
    client->written_bytes = present > bytes ? 0 : present;
    return transfer_file(client, path, error) &&
           ((io_evict(descriptor, 0, 0) && !fsync(descriptor)) ||
            FAIL_SYSTEM(error, "cannot write to the cache"));
}

bool hub_client_download(hub_client *client, const char *path, int descriptor, int64_t bytes,
                         osp_progress progress, osp_error *error) {
    begin(client, NULL, false);
    client->progress = progress;
    return download(client, path, descriptor, bytes, error);
}

bool hub_client_download_start(hub_client *client, const char *path, int descriptor, int64_t bytes,
                               osp_error *error) {
    begin(client, NULL, false);
    client->only_start = true;
    return download(client, path, descriptor, bytes, error);
}
