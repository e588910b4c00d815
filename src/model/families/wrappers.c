#include "model/families/wrappers.h"

#include "base/sizes.h"

#include <string.h>

static const wrapper wrappers[] = {
    {"gemma3", "gemma3_text", .tied = true},
    {"gemma4", "gemma4_text", .tied = true},
    {"gemma4_unified", "gemma4_unified_text", .tied = true},
    {"mistral3", "mistral", .names_text_type = true, .tied = true},
    {"qwen3_5", "qwen3_5_text", .loads_as_text = true},
    {"qwen3_5_moe", "qwen3_5_moe_text", .loads_as_text = true},
    {"qwen4", "qwen4_text", .loads_as_text = true},
    {"qwen4_exp", "qwen4_exp_text", .loads_as_text = true},
    {"qwen4_moe", "qwen4_moe_text", .loads_as_text = true},
};

static const char *const towers[] = {
    "vision_tower.", "multi_modal_projector.", "visual.",          "audio_tower.",
    "embed_vision.", "embed_audio.",           "vision_embedder.",
};

const wrapper *wrapper_find(const char *model_type) {
    for (int i = 0; i < COUNT_OF(wrappers); i++)
        if (!strcmp(model_type, wrappers[i].model_type))
            return &wrappers[i];
    return NULL;
}

const char *wrapper_tower_path(const char *tensor_name) {
    for (const char *part = tensor_name; *part; part++) {
        for (int i = 0; (part == tensor_name || part[-1] == '.') && i < COUNT_OF(towers); i++)
            if (!strncmp(part, towers[i], strlen(towers[i])))
                return part;
    }
    return NULL;
}
