#include "model/quantization_config.h"

#include <string.h>

#define INSTEAD "use the original model, or a GGUF file of it"

static int block_side(json_object *sides, size_t index) {
    const double side = fields_number_of(json_object_array_get_idx(sides, index));
    return side >= 1 && side <= INT32_MAX && side == (int)side ? (int)side : 0;
}

// Scales for activations, which "static" has, go unused, as they do when transformers dequantizes.
static quantization_config read_fp8(const fields *config) {
    const int unit = dtypes[DTYPE_FP8].scales.columns;
    quantization_config self = {DTYPE_FP8, unit, unit};
    if (strcmp(fields_text(config, "expert_dtype", "fp8"), "fp8") != 0)
        fields_reject(config, "expert_dtype", OSP_ERROR_UNSUPPORTED,
                      "Overspill reads this method's experts only in fp8; " INSTEAD);
    if (fields_is_null(config, "weight_block_size"))
        self.block_rows = self.block_columns = 0;
    json_object *sides = fields_list(config, "weight_block_size", 2);
    if (!sides)
        return self;
    self.block_rows = block_side(sides, 0);
    self.block_columns = block_side(sides, 1);
    if (!self.block_rows || !self.block_columns)
        fields_reject(config, "weight_block_size", OSP_ERROR_INPUT, "it must be two whole numbers");
    else if (self.block_columns % unit)
        fields_reject(config, "weight_block_size", OSP_ERROR_UNSUPPORTED,
                      "Overspill reads blocks whose width is a multiple of %d; " INSTEAD, unit);
    return self;
}

quantization_config quantization_config_read(const fields *owner) {
    if (!fields_is_set(owner, "quantization_config"))
        return (quantization_config){.type = DTYPE_F32};
    const fields config = fields_child(owner, "quantization_config");
    const char *method = fields_text(&config, "quant_method", "");
    if (!strcmp(method, "fp8"))
        return read_fp8(&config);
    if (!strcmp(method, "mxfp4"))
        return (quantization_config){.type = DTYPE_MXFP4};
    fields_reject(*method ? &config : owner, *method ? "quant_method" : "quantization_config",
                  OSP_ERROR_UNSUPPORTED, "Overspill reads the methods fp8 and mxfp4; " INSTEAD);
    return (quantization_config){.type = DTYPE_F32};
}
