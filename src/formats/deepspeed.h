// A DeepSpeed configuration, checked and reduced to the keys that Overspill obeys.
#pragma once

#include "base/observer.h"

typedef enum { KEY_MISSING, KEY_AUTO, KEY_SET } key_state;

typedef struct {
    key_state state;
    double value;     // if set: the number, 0 or 1 for a switch, or one of the enums below
    const char *path; // "optimizer.params.lr"; NULL if missing
} deepspeed_key;

typedef enum { DEEPSPEED_ADAM, DEEPSPEED_ADAMW } deepspeed_optimizer;
typedef enum {
    DEEPSPEED_WARMUP,
    DEEPSPEED_WARMUP_DECAY,
    DEEPSPEED_WARMUP_COSINE
} deepspeed_scheduler;
typedef enum { DEEPSPEED_LOG, DEEPSPEED_LINEAR } deepspeed_warmup;
typedef enum { DEEPSPEED_NONE, DEEPSPEED_CPU, DEEPSPEED_NVME } deepspeed_device;
// Each has several names, so a key's value is one of these modulo DEEPSPEED_TYPES.
typedef enum { DEEPSPEED_F16, DEEPSPEED_F32, DEEPSPEED_BF16, DEEPSPEED_TYPES } deepspeed_type;

typedef struct {
    deepspeed_key device, pin_memory;
    char nvme_path[4096];
} deepspeed_offload;

// Zeroed, it is an empty configuration.
typedef struct {
    deepspeed_key train_batch_size, micro_batch_size, accumulation_steps, gradient_clipping;
    deepspeed_key bf16, fp16, loss_scale, initial_scale_power, loss_scale_window, hysteresis,
        consecutive_hysteresis, min_loss_scale;
    deepspeed_key optimizer, lr, betas[2], eps, weight_decay, bias_correction, adam_w_mode,
        torch_adam;
    deepspeed_key scheduler, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type,
        total_num_steps, warmup_min_ratio, cos_min_ratio, last_batch_iteration;
    deepspeed_key zero_stage;
    const char *only_for_one_rank; // a key that would change the result on several, or NULL
    deepspeed_offload offload_optimizer, offload_param;
    deepspeed_key inference_type, gradient_type, auto_cast, managed_accumulation; // for a module
} deepspeed_config;

// `source` is a path, or the text itself if it starts with a brace. Unless `training`, keys that
// concern only training stay missing and are not checked. One notice names the keys not needed.
// A few keys matter only `for_module`, where another framework runs the passes.
bool deepspeed_read(deepspeed_config *config, const char *source, bool training, bool for_module,
                    const osp_observer *observer, osp_error *error);

// What messages call the source.
const char *deepspeed_source_name(const char *source);

static inline double key_or(deepspeed_key key, double fallback) {
    return key.state == KEY_SET ? key.value : fallback;
}
