// Reading a config.json's quantization_config. Which tensors are quantized follows from the files.
#pragma once

#include "base/fields.h"
#include "model/architecture.h"

// `owner` is the part of the config that may have the key. Any other method is refused by name.
quantization_config quantization_config_read(const fields *owner);
