#include "settings/trainer_arguments.h"

#include "base/buffer.h"
#include "base/decimal.h"
#include "base/observer.h"
#include "base/sizes.h"
#include "settings/options.h"
#include "settings/truth.h"

#include <assert.h>
#include <math.h>
#include <strings.h>

typedef struct {
    osp_option public;   // `help` says why a value is refused
    const char *neutral; // the values that are not needed, between bars; NULL for all
    // The option that the argument stands for. Unless `when` is NULL, only that value of the
    // argument does so, and sets the option `to` this.
    const char *option, *when, *to;
} argument;

// The forms of a value.
#define SWITCH NULL
#define NUMBER "N"
#define TEXT "TEXT"
#define WORDS "WORD..."

#define EMPTY "|none|{}|[]"
#define NO_SUCH_STEP "that is not implemented; drop the flag"
#define USE_ZERO "ranks divide a model by --zero-stage"
#define USE_LORA "LoRA is asked for by --lora-rank N"
#define USE_SHUFFLE "the rows are shuffled by --seed, or with --no-shuffle taken in order"
#define USE_FIELDS "the fields of a row say which of its tokens are targets"

// clang-format off
#define NAMED(name, form, help) {name, form, help, OSP_FOR_TRAIN | OSP_FOR_EVAL}
#define ANY(name, form) {NAMED(name, form, "not needed"), .neutral = NULL}
#define ONLY(name, form, values, why) {NAMED(name, form, why), .neutral = (values)}
#define SAME(name, form, as) {NAMED(name, form, "the same as --" as), .option = (as)}
#define TO_EVAL(name, form) {{name, form, "not needed", OSP_FOR_EVAL}, .neutral = NULL}
#define WHEN(name, form, values, why, value, as, set) {NAMED(name, form, why), values, as, value, set}

static const argument table[] = {
    // Other names for our options.
    SAME("activation-checkpointing", SWITCH, "gradient-checkpointing"),
    SAME("evaluation-strategy", TEXT, "eval-strategy"),
    SAME("max-seq-length", NUMBER, "max-length"),
    SAME("per-gpu-train-batch-size", NUMBER, "per-device-train-batch-size"),
    WHEN("use-cpu", SWITCH, "false", "the same as --device cpu", "true", "device", "cpu"),
    WHEN("no-cuda", SWITCH, "false", "the same as --device cpu", "true", "device", "cpu"),
    WHEN("train-sampling-strategy", TEXT, "random", USE_SHUFFLE, "sequential", "no-shuffle", "true"),

    // Logging. The first five are options of train, which eval accepts too.
    TO_EVAL("report-to", WORDS), TO_EVAL("logging-steps", NUMBER), TO_EVAL("logging-dir", TEXT),
    TO_EVAL("logging-strategy", TEXT), TO_EVAL("logging-first-step", SWITCH),
    ANY("log-level", TEXT), ANY("log-level-replica", TEXT),
    ANY("logging-nan-inf-filter", SWITCH), ANY("no-logging-nan-inf-filter", SWITCH),
    ANY("log-on-each-node", SWITCH), ANY("no-log-on-each-node", SWITCH),
    ANY("skip-memory-metrics", SWITCH), ANY("no-skip-memory-metrics", SWITCH),
    ANY("include-num-input-tokens-seen", "[WORD]"), ANY("include-tokens-per-second", SWITCH),
    ANY("disable-tqdm", SWITCH), ANY("run-name", TEXT), ANY("project", TEXT),
    ANY("trackio-space-id", TEXT), ANY("trackio-bucket-id", TEXT),
    ANY("trackio-static-space-id", TEXT), ANY("ray-scope", TEXT),
    ONLY("debug", WORDS, EMPTY, NO_SUCH_STEP),

    // What a script is to do, and with what.
    ANY("do-train", SWITCH), ANY("do-eval", SWITCH),
    ONLY("do-predict", SWITCH, "false", "predictions come from `overspill generate`"),
    ONLY("output-dir", TEXT, EMPTY, "the output folder is given to fit"),
    ONLY("model-name-or-path", TEXT, EMPTY, "the model is named without a flag"),
    ONLY("dataset-name", TEXT, EMPTY, "the rows come from --data FILE, or --data OWNER/NAME:SPLIT"),
    ONLY("train-file", TEXT, EMPTY, "the rows come from --data FILE"),
    ONLY("validation-file", TEXT, EMPTY, "the rows to score come from --eval-data FILE"),
    ONLY("use-peft", SWITCH, "false", USE_LORA), ONLY("lora-r", NUMBER, EMPTY, USE_LORA),
    ONLY("model-init-kwargs", TEXT, EMPTY, "the model is the one in its folder; see --dtype"),
    ANY("trust-remote-code", SWITCH), ANY("attn-implementation", TEXT),

    // Speed and memory, which the plan sees to.
    ANY("dataloader-num-workers", NUMBER), ANY("dataloader-prefetch-factor", NUMBER),
    ANY("dataloader-pin-memory", SWITCH), ANY("no-dataloader-pin-memory", SWITCH),
    ANY("dataloader-in-order", SWITCH), ANY("no-dataloader-in-order", SWITCH),
    ANY("dataloader-persistent-workers", SWITCH), ANY("dataloader-multiprocessing-context", TEXT),
    ANY("dataset-num-proc", NUMBER), ANY("dataset-batch-size", NUMBER),
    ANY("preprocessing-num-workers", NUMBER), ANY("auto-find-batch-size", SWITCH),
    ANY("activation-checkpointing-kwargs", TEXT), ANY("gradient-checkpointing-kwargs", TEXT),
    ANY("no-gradient-checkpointing", SWITCH), ANY("activation-offloading", SWITCH),
    ANY("torch-compile", SWITCH), ANY("torch-compile-backend", TEXT),
    ANY("torch-compile-mode", TEXT), ANY("torchdynamo", TEXT), ANY("jit-mode-eval", SWITCH),
    ANY("use-liger-kernel", SWITCH), ANY("use-liger", SWITCH), ANY("liger-kernel-config", TEXT),
    ANY("use-ipex", SWITCH), ANY("use-cache", SWITCH), ANY("torch-empty-cache-steps", NUMBER),
    ANY("tf32", SWITCH), ANY("bf16-full-eval", SWITCH), ANY("fp16-full-eval", SWITCH),
    ANY("half-precision-backend", TEXT), ANY("fp16-backend", TEXT), ANY("fp16-opt-level", TEXT),
    ANY("padding-free", SWITCH), ANY("pad-to-multiple-of", TEXT), ANY("pad-token", TEXT),
    ANY("full-determinism", SWITCH),
    ONLY("use-mps-device", SWITCH, "false", "--device is cpu or cuda"),
    ONLY("tpu-num-cores", NUMBER, EMPTY, "--device is cpu or cuda"),
    ANY("tpu-metrics-debug", SWITCH),

    // Ranks.
    ANY("local-rank", NUMBER), ANY("ddp-backend", TEXT), ANY("ddp-timeout", NUMBER),
    ANY("ddp-find-unused-parameters", SWITCH), ANY("ddp-bucket-cap-mb", NUMBER),
    ANY("ddp-broadcast-buffers", SWITCH), ANY("ddp-static-graph", SWITCH),
    ONLY("fsdp", "[WORD]", EMPTY "|false", USE_ZERO), ONLY("sharded-ddp", TEXT, EMPTY, USE_ZERO),
    ONLY("parallelism-config", TEXT, EMPTY, USE_ZERO), ONLY("mp-parameters", TEXT, EMPTY, USE_ZERO),
    ONLY("tp-size", NUMBER, "0|1", USE_ZERO), ANY("fsdp-config", TEXT),
    ANY("fsdp-min-num-params", NUMBER), ANY("fsdp-transformer-layer-cls-to-wrap", TEXT),
    ONLY("accelerator-config", TEXT,
         EMPTY "|{\"split_batches\": false, \"dispatch_batches\": null, \"even_batches\": true, "
         "\"use_seedable_sampler\": true, \"non_blocking\": false, "
         "\"gradient_accumulation_kwargs\": null}",
         "Accelerate is not used; drop the flag"),
    ANY("dispatch-batches", SWITCH),
    ONLY("split-batches", SWITCH, "false", "each rank takes --per-device-train-batch-size rows"),
    ONLY("average-tokens-across-devices", SWITCH, "true", "the loss is the mean over all ranks' targets"),
    ONLY("no-average-tokens-across-devices", SWITCH, "false", "the loss is the mean over all ranks' targets"),

    // Evaluation.
    ANY("per-device-eval-batch-size", NUMBER), ANY("per-gpu-eval-batch-size", NUMBER),
    ANY("eval-accumulation-steps", NUMBER), ANY("eval-packing", SWITCH),
    ANY("eval-do-concat-batches", SWITCH), ANY("no-eval-do-concat-batches", SWITCH),
    ANY("eval-use-gather-object", SWITCH), ANY("prediction-loss-only", SWITCH),
    ANY("include-for-metrics", WORDS), ANY("include-inputs-for-metrics", SWITCH),
    ANY("batch-eval-metrics", SWITCH), ANY("use-legacy-prediction-loop", SWITCH),

    // Saving and resuming.
    ONLY("resume-from-checkpoint", TEXT, EMPTY "|false", "--resume goes on from the output folder's newest checkpoint"),
    ONLY("ignore-data-skip", SWITCH, "false", "a resumed run goes on with the rows that it stopped at"),
    ONLY("save-safetensors", SWITCH, "true", "the export is always in safetensors"),
    ONLY("no-save-safetensors", SWITCH, "false", "the export is always in safetensors"),
    ONLY("save-on-each-node", SWITCH, "false", "all ranks save to one folder"),
    ANY("save-only-model", SWITCH), ANY("enable-jit-checkpoint", SWITCH),
    ANY("restore-callback-states-from-checkpoint", SWITCH),
    ONLY("push-to-hub", SWITCH, "false", "nothing is uploaded; `hf upload` takes the output folder"),
    ANY("hub-model-id", TEXT), ANY("hub-token", TEXT), ANY("hub-strategy", TEXT),
    ANY("hub-revision", TEXT), ANY("hub-private-repo", SWITCH), ANY("hub-always-push", SWITCH),
    ANY("push-to-hub-model-id", TEXT), ANY("push-to-hub-organization", TEXT),
    ANY("push-to-hub-token", TEXT),

    // The loss and the update.
    ONLY("label-smoothing-factor", NUMBER, "0", NO_SUCH_STEP),
    ONLY("neftune-noise-alpha", NUMBER, "0", NO_SUCH_STEP),
    ONLY("router-aux-loss-coef", NUMBER, "0", NO_SUCH_STEP),
    ONLY("loss-type", TEXT, "nll|chunked_nll", NO_SUCH_STEP),
    ONLY("past-index", NUMBER, "-1", NO_SUCH_STEP),
    ONLY("lr-scheduler-kwargs", TEXT, EMPTY, "a schedule takes no more than its warm-up"),
    ONLY("adafactor", SWITCH, "false", "the optimizer is AdamW; see --optim"),
    ONLY("optim-args", TEXT, EMPTY, "the optimizer is AdamW; see --optim"),
    ONLY("optim-target-modules", WORDS, EMPTY, "the optimizer is AdamW; see --optim"),

    // The rows and their order.
    ANY("data-seed", NUMBER), ANY("length-column-name", TEXT),
    ANY("remove-unused-columns", SWITCH), ANY("no-remove-unused-columns", SWITCH),
    ONLY("group-by-length", SWITCH, "false", "padding costs nothing here, and " USE_SHUFFLE),
    ONLY("shuffle-dataset", SWITCH, "false", USE_SHUFFLE),
    ONLY("dataloader-drop-last", SWITCH, "false", "the last step of an epoch takes the rows that are left"),
    ONLY("label-names", WORDS, EMPTY "|labels", USE_FIELDS),
    ONLY("completion-only-loss", SWITCH, "true", "of a prompt and its completion, only the completion is a target"),
    ONLY("assistant-only-loss", SWITCH, "true", "of a chat, only the assistant's turns are targets"),
    ONLY("dataset-text-field", TEXT, "text", "plain text is read from the field `text`; see --column"),
    ONLY("dataset-kwargs", TEXT, EMPTY, USE_FIELDS),
    ONLY("truncation-mode", TEXT, "keep_start", "a row that is too long loses its end"),
    ONLY("packing-strategy", TEXT, "bfd", "--packing never splits a row"),
    ONLY("chat-template-path", TEXT, EMPTY, "--tokenizer DIR brings another chat template"),
    ONLY("eos-token", TEXT, EMPTY, "the end token is the tokenizer's; see --tokenizer"),
};
// clang-format on

static_assert(COUNT_OF(table) <= TRAINER_ARGUMENT_LIMIT, "each needs a place in `not_needed`");

const osp_option *osp_trainer_option_at(size_t index) {
    return index < COUNT_OF(table) ? &table[index].public : NULL;
}

// NaN for any other text.
static double number_of(const char *text) {
    char *end;
    double number = decimal_parse(text, &end);
    return end == text || *end ? NAN : number;
}

static bool is_among(const char *value, const char *choices) {
    for (const char *at = choices;; at++) {
        size_t bytes = strcspn(at, "|");
        char *end;
        double number = decimal_parse(at, &end);
        if ((bytes == strlen(value) && !strncasecmp(at, value, bytes)) ||
            (bytes && end == at + bytes && number == number_of(value)))
            return true;
        if (!*(at += bytes))
            return false;
    }
}

// Leaves a switch's value as "true" or "false".
static bool check_form(const osp_option *flag, const char **value, osp_error *error) {
    bool on = false, valid = true;
    if (flag->value)
        valid = strcmp(flag->value, NUMBER) != 0 || isfinite(number_of(*value));
    else if ((valid = truth_parse(*value, &on)))
        *value = on ? "true" : "false";
    return valid || FAIL(error, OSP_ERROR_USAGE, "--%s is \"%.80s\", but must be %s", flag->name,
                         *value, flag->value ? "a number" : "true or false");
}

bool trainer_arguments_set(trainer_arguments *self, size_t index, const char *value,
                           option_setting *instead, osp_error *error) {
    const argument *row = &table[index];
    const char *name = row->public.name;
    *instead = (option_setting){0};
    if (!check_form(&row->public, &value, error))
        return false;
    if (row->option && (!row->when || !strcasecmp(value, row->when))) {
        *instead = (option_setting){row->option, row->when ? row->to : value};
        return true;
    }
    if (row->neutral && !is_among(value, row->neutral))
        return FAIL(error, OSP_ERROR_USAGE, "--%s %.80s is not supported: %s", name, value,
                    row->public.help);
    if (!strcmp(name, "data-seed")) {
        self->has_data_seed = true;
        self->data_seed = number_of(value);
    }
    self->not_needed[index] = true;
    return true;
}

bool trainer_arguments_review(const osp_options *options, const osp_observer *observer,
                              osp_error *error) {
    const trainer_arguments *self = &options->trainer;
    if (self->has_data_seed && self->data_seed != (double)options->seed)
        return FAIL(error, OSP_ERROR_USAGE,
                    "a --data-seed that differs from --seed is not supported: " USE_SHUFFLE);
    buffer names = {0};
    for (int i = 0; i < COUNT_OF(table); i++)
        if (self->not_needed[i])
            buffer_format(&names, "%s--%s", names.size ? ", " : "", table[i].public.name);
    if (names.size)
        notify(observer, "Trainer's flags that are not needed here: %s", names.data);
    buffer_free(&names);
    return true;
}
