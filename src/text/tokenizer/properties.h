// Oniguruma's \p{NAME}, as PCRE2 spells it.
#pragma once

#include "base/buffer.h"

// `at` is at a \p or \P. Returns how much it read, or 0 if there is no faithful translation.
size_t translate_property(const char *at, bool in_class, buffer *out);
