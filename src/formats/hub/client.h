// The three requests that Overspill makes of a Hugging Face hub. Paths follow the endpoint's URL.
#pragma once

#include "base/buffer.h"
#include "base/observer.h"
#include "formats/hub/environment.h"

typedef struct hub_client hub_client;

// The token goes to the endpoint's own host and port, and to no other.
hub_client *hub_client_open(const osp_observer *observer, osp_error *error);
void hub_client_close(hub_client *client);

// A refusal by the hub is OSP_ERROR_INPUT, and trouble on the way to it is OSP_ERROR_SYSTEM. Each
// request is tried again after such trouble; this one only if `patient`.
bool hub_client_get(hub_client *client, const char *path, bool patient, buffer *body,
                    osp_error *error);

typedef struct {
    char etag[65]; // hexadecimal; names the file in the cache
    int64_t bytes;
} hub_blob;

bool hub_client_describe(hub_client *client, const char *path, hub_blob *blob, osp_error *error);

// Completes the open file to `bytes`, going on from what it holds, and syncs it. `progress` says
// what came before this file.
bool hub_client_download(hub_client *client, const char *path, int descriptor, int64_t bytes,
                         osp_progress progress, osp_error *error);
// The same for the first `bytes` of a longer file.
bool hub_client_download_start(hub_client *client, const char *path, int descriptor, int64_t bytes,
                               osp_error *error);
