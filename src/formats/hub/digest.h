// Checking a file against its ETag, which on a hub is a digest of its content.
#pragma once

#include "base/observer.h"
#include "formats/hub/client.h"

// A mirror's ETags may be of no known kind.
bool hub_digest_is_known(const hub_blob *blob);
// Reads the open file through, and leaves none of it in the page cache.
bool hub_digest_check(const hub_blob *blob, int descriptor, const osp_observer *observer,
                      bool *matches, osp_error *error);
