#pragma once

#include "engine/engine.h"

// Tells one model from another without reading it: a hash of an adapter's scale, and the start, the
// middle and the end of every parameter, wherever its file lies.
bool engine_fingerprint_weights(osp_engine *self, uint64_t *hash, osp_error *error);
// The same, with the configuration.
bool engine_fingerprint_model(osp_engine *self, uint64_t *hash, osp_error *error);
