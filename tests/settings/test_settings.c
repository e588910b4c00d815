#include "unit.h"

#include "base/sizes.h"
#include "settings/settings.h"

typedef struct {
    osp_options options;
    settings settings;
    osp_error error;
    char notices[4096];
    osp_observer observer;
} trial;

static void keep_notice(void *context, const char *text) {
    trial *self = context;
    size_t used = strlen(self->notices);
    snprintf(self->notices + used, sizeof self->notices - used, "%s\n", text);
}

// `flags` is such as "seed=1 max_steps=2".
static bool set_flags(trial *self, const char *flags) {
    char words[256], *rest = words;
    snprintf(words, sizeof words, "%s", flags);
    options_init(&self->options);
    *self->notices = 0;
    self->observer = (osp_observer){.context = self, .notice = keep_notice};
    while (rest && *rest) {
        const char *name = strsep(&rest, "="), *value = strsep(&rest, " ");
        if (!osp_options_set(&self->options, name, value, &self->error))
            return false;
    }
    return true;
}

static bool resolve(trial *self, settings_purpose purpose, const char *flags, const char *config) {
    return set_flags(self, flags) &&
           (!config || osp_options_set(&self->options, "deepspeed", config, &self->error)) &&
           settings_resolve(&self->settings, &self->options, purpose, &self->observer,
                            &self->error);
}

static recipe *recipe_for(trial *self, const char *flags, const char *config) {
    if (!resolve(self, SETTINGS_FOR_TRAINING, flags, config))
        fail_msg("%s", self->error.message);
    return &self->settings.recipe;
}

static void faults_are_named(void **state) {
    static const char *const cases[][3] = {
        {"learning_rat=1", NULL, "unknown option --learning_rat; did you mean --learning-rate?"},
        {"learning-rate=1,5", NULL, "--learning-rate is \"1,5\", but must be a finite number"},
        {"learning-rate=nan", NULL, "must be a finite number"},
        {"max-steps=2.5", NULL, "must be a whole number"},
        {"adam-beta2=1", NULL, "from 0 to below 1"},
        {"memory=lots", NULL, "such as 512MiB"},
        {"device=tpu", NULL, "must be cpu"},
        {"packing=maybe", NULL, "true or false"},
        {"stop=", NULL, "--stop is 0 bytes long"},
        {"warmup-steps=2.5", NULL, "--warmup-steps is \"2.5\", but must be a whole number"},
        {"bf16=true dtype=f32", NULL, "different types"},
        {"lora-alpha=4", NULL, "need --lora-rank"},
        {"", "/no/such/file", "/no/such/file: cannot open it"},
        {"", "{a: 1\n\"b\": [1,\n", "line 3: expected ']', but the text ends"},
        {"", "{} }", "nothing after the closing brace"},
        {"", "{/* open", "to close this comment"},
        {"", "{fp16: {hysteresis: 1,\nhysteresis: 2}}", "line 2: fp16.hysteresis is given twice"},
        {"", "{bf16: {enabled: true}, bfloat16: {enabled: false}}", "two spellings"},
        {"", "{bf16: {enabled: true}, fp16: {enabled: true}}", "at most one"},
        {"", "{fp16: true}", "fp16 is true, but must be an object"},
        {"", "{fp16: {enabled: 'on'}}", "fp16.enabled is \"on\", but must be true, false or"},
        {"", "{zero_optimization: {stage: 4}}", "zero_optimization.stage is 4, but must be 0, 1,"},
        {"", "{zero_optimization: {stge: 2}}", "no such key (did you mean stage?)"},
        {"", "{zero_optimization: {offload_param: {device: ssd}}}",
         "zero_optimization.offload_param.device is \"ssd\", but must be none, cpu or nvme"},
        {"", "{gradient_clipping: -1}", "gradient_clipping is -1"},
        {"", "{train_batch_size: 2.5}", "train_batch_size is 2.5"},
        {"", "{train_batch_size: 10, gradient_accumulation_steps: 4}", "train_batch_size is 10"},
        {"", "{optimizer: {params: {max_coeff: 1}, type: Lamb}}", "optimizer.type is \"Lamb\""},
        {"", "{optimizer: {params: {lr: 1}}}", "optimizer.type is missing"},
        {"", "{optimizer: {type: Adam, params: {amsgrad: true}}}", "params.amsgrad is true"},
        {"", "{optimizer: {type: Adam, params: {betas: [0.9]}}}", "a list of two numbers"},
        {"", "{scheduler: {type: OneCycle}}", "scheduler.type is \"OneCycle\""},
        {"", "{scheduler: {type: WarmupCosineLR, params: {warmup_max_lr: 1}}}", "warmup_max_lr"},
        {"", "{zero_optimization: {zenflow: {topk_ratio: 0.1}}}", "zero_optimization.zenflow"},
        {"", "{compression_training: {a: {b: {enabled: true}}}}", "compression_training"},
        {"max_grad_norm=2", "{gradient_clipping: 0.5}", "is 0.5, but --max-grad-norm is 2"},
        {"dtype=f32", "{fp16: {enabled: true}}", "fp16.enabled is true, but --dtype"},
        {"dtype=bf16", "{bf16: {enabled: false}}", "bf16.enabled is false, but --dtype"},
        {"lr-scheduler-type=cosine", "{scheduler: {type: WarmupLR}}", "--lr-scheduler-type"},
    };
    trial *self = *state;
    for (int i = 0; i < COUNT_OF(cases); i++) {
        if (resolve(self, SETTINGS_FOR_TRAINING, cases[i][0], cases[i][1]))
            fail_msg("case %d passed", i);
        assert_contains(self->error.message, cases[i][2]);
    }
    char deep[1000] = "{a:";
    memset(deep + 3, '[', sizeof deep - 4);
    assert_false(resolve(self, SETTINGS_FOR_TRAINING, "", deep));
    assert_contains(self->error.message, "nested");
}

static void precision_comes_from_flags_and_keys(void **state) {
    static const struct {
        const char *flags, *config, *training, *inference;
    } cases[] = {
        {"", NULL, "bf16", "stored"},
        {"fp16=true", NULL, "f16", "f16"},
        {"bf16=false", NULL, "f32", "f32"},
        {"dtype=float32", NULL, "f32", "f32"},
        {"", "{}", "f32", "stored"},
        {"dtype=bf16", "{}", "bf16", "bf16"},
        {"", "{fp16: {enabled: false}}", "f32", "stored"},
        {"", "{fp16: {enabled: true}, bf16: {enabled: auto}}", "f16", "f16"},
        {"", "{fp16: {enabled: auto}, bf16: {enabled: auto}}", "bf16", "stored"},
        {"", "{fp16: {enabled: auto}, bf16: {enabled: false}}", "f32", "f32"},
        {"dtype=f16", "{fp16: {enabled: auto}}", "f16", "f16"},
        {"", "{bfloat16: {enabled: true}}", "bf16", "bf16"},
    };
    trial *self = *state;
    for (int i = 0; i < COUNT_OF(cases); i++) {
        assert_string_equal(
            dtype_name(recipe_for(self, cases[i].flags, cases[i].config)->compute_type),
            cases[i].training);
        assert_true(resolve(self, SETTINGS_FOR_INFERENCE, cases[i].flags, cases[i].config));
        assert_string_equal(self->settings.dtype_chosen ? dtype_name(self->settings.dtype)
                                                        : "stored",
                            cases[i].inference);
    }
}

static void any_two_batch_sizes_give_the_third(void **state) {
    static const struct {
        const char *flags, *config;
        int64_t rows, steps;
    } cases[] = {
        {"", "{train_batch_size: auto}", 8, 1},
        {"", "{train_batch_size: 24}", 24, 1},
        {"", "{train_batch_size: 24, gradient_accumulation_steps: 2}", 12, 2},
        {"", "{train_batch_size: 2.4e1, train_micro_batch_size_per_gpu: 3}", 3, 8},
        {"per-device-train-batch-size=4", "{train_batch_size: 24}", 4, 6},
        {"gradient-accumulation-steps=5", "{train_micro_batch_size_per_gpu: 2}", 2, 5},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const recipe *found = recipe_for(*state, cases[i].flags, cases[i].config);
        assert_int_equal(found->micro_batch_rows, cases[i].rows);
        assert_int_equal(found->accumulation_steps, cases[i].steps);
    }
}

static void a_hand_written_file_reads_as_a_clean_one(void **state) {
    trial *self = *state;
    const recipe *found =
        recipe_for(self, "",
                   "{ // a comment\r\n"
                   "  '_comment': 'one', \"_comment\": \"two\" # another\r\n"
                   "  gradient_clipping: .5/* a third */,\n"
                   "  \"gradient_clipping\": 5e-1, amp: {enabled: False},\n"
                   "  optimizer: {type: adam, params: {lr: \"3e-4\"\n"
                   "    betas: [0.8, 0.9,], adam_w_mode: False,},}\n"
                   "  zero_optimization: {offload_param: {device: nvme\n"
                   "    nvme_path: /mnt//fast disk#1 # here\n}}, scheduler: null}");
    assert_true(found->max_grad_norm == 0.5 && found->schedule.peak_rate == 3e-4);
    assert_true(found->adam.beta1 == 0.8 && found->adam.beta2 == 0.9 && found->adam.coupled_decay);
    assert_string_equal(self->settings.offload_dir, "/mnt//fast disk#1");
}

static void one_notice_names_what_was_not_used(void **state) {
    trial *self = *state;
    recipe_for(self, "",
               "{gradient_cliping: 2, aio: {block_size: 1}, zero_optimization: {stage: 3, "
               "stage3_max_live_parameters: 1e9, cpu_offload: true}}");
    assert_string_equal(
        self->notices,
        "the DeepSpeed configuration: unknown and ignored: gradient_cliping (did "
        "you mean gradient_clipping?); not needed: aio, stage3_max_live_parameters\n");
}

// Trainer makes a bucket of 0.9 times the square of the width.
static void a_size_may_be_auto_or_have_a_fraction(void **state) {
    trial *self = *state;
    recipe_for(self, "",
               "{zero_optimization: {stage: 3, stage3_prefetch_bucket_size: 15099494.4, "
               "reduce_bucket_size: auto, offload_param: {device: nvme, buffer_size: 1.5e8}}}");
    assert_true(self->settings.parameters_on_disk);
    assert_contains(self->notices, "not needed: stage3_prefetch_bucket_size, reduce_bucket_size");
}

static void inference_looks_only_at_its_own_keys(void **state) {
    trial *self = *state;
    const char *config = "{train_batch_size: -1, optimizer: {type: Lamb}, zero_optimization: {"
                         "zenflow: {a: 1}, offload_optimizer: {device: nvme, nvme_path: '/a'},"
                         "offload_param: {device: nvme, nvme_path: '/b'}}}";
    assert_true(resolve(self, SETTINGS_FOR_INFERENCE, "", config));
    assert_true(self->settings.parameters_on_disk && !self->settings.optimizer_on_disk);
    assert_string_equal(self->settings.offload_dir, "/b");
    assert_true(resolve(self, SETTINGS_FOR_INFERENCE, "offload-dir=/c", config));
    assert_string_equal(self->settings.offload_dir, "/c");
}

static void a_run_of_unknown_length_cannot_decay(void **state) {
    trial *self = *state;
    recipe *found = recipe_for(self, "learning-rate=2", NULL);
    assert_true(recipe_settle(found, 0, &self->error));
    assert_true(schedule_rate(&found->schedule, 1000000) == 2);
    assert_false(
        recipe_settle(recipe_for(self, "lr-scheduler-type=linear", NULL), 0, &self->error));
    assert_contains(self->error.message, "the linear schedule needs the number of steps");
    assert_false(recipe_settle(recipe_for(self, "warmup-ratio=0.1", NULL), 0, &self->error));
}

static void a_changed_recipe_is_named(void **state) {
    trial *self = *state;
    json_object *written = recipe_to_json(recipe_for(self, "", NULL)), *saved;
    const char *text = json_object_to_json_string(written);
    assert_true(json_parse(text, strlen(text), &saved, &self->error));
    const char *same = "memory=1G per-device-train-batch-size=2 gradient-accumulation-steps=4";
    assert_true(recipe_check_unchanged(recipe_for(self, same, NULL), saved, &self->error));
    assert_false(recipe_check_unchanged(recipe_for(self, "learning-rate=1e-4 seed=1", NULL), saved,
                                        &self->error));
    assert_contains(self->error.message,
                    ": learning_rate was 5e-05 and is now 0.0001; seed was 42 and is now 1");
    json_object_put(written);
    json_object_put(saved);
}

static sampling sampling_for(trial *self, const char *flags, const char *generation) {
    json_object *model = json_tokener_parse("{\"eos_token_id\": 2}");
    json_object *config = json_tokener_parse(generation);
    sampling found;
    assert_true(set_flags(self, flags));
    assert_true(settings_resolve_sampling(&found, &self->options, config, model, &self->observer,
                                          &self->error));
    json_object_put(model);
    json_object_put(config);
    return found;
}

static void flags_overrule_generation_defaults(void **state) {
    trial *self = *state;
    const char *model = "{\"do_sample\": true, \"temperature\": 0.6, \"top_p\": 0.9, "
                        "\"eos_token_id\": [5, 7], \"num_beams\": 4, \"typical_p\": 1.0}";
    sampling found = sampling_for(self, "", "null");
    assert_true(!found.temperature && found.max_new_tokens == 256 && sampling_ends_row(&found, 2));
    found = sampling_for(self, "top-p=0.5 ignore-generation-keys=num_beams", model);
    assert_true(found.temperature == 0.6 && found.top_p == 0.5 && found.top_k == 50);
    assert_true(sampling_ends_row(&found, 7) && !sampling_ends_row(&found, 2));
    assert_string_equal(self->notices, "");
    found =
        sampling_for(self, "temperature=0 ignore-eos=true ignore-generation-keys=num_beams", model);
    assert_true(!found.temperature && !sampling_ends_row(&found, 7));
    found = sampling_for(self, "top-k=5", "{\"temperature\": 0.6}");
    assert_true(!found.temperature);
    assert_contains(self->notices, "decoding is greedy");
}

static void only_generation_options_change_later(void **state) {
    trial *self = *state;
    assert_true(set_flags(self, "stop=a stop=b"));
    osp_options later = self->options;
    assert_true(options_override(&later, &self->options, "stop", "c", &self->error));
    assert_true(options_override(&later, &self->options, "top_k", "3", &self->error));
    assert_true(later.stop.count == 3 && later.top_k == 3 && OPTION_GIVEN(&later, top_k));
    assert_true(options_override(&later, &self->options, "stop", NULL, &self->error));
    assert_true(options_override(&later, &self->options, "top-k", NULL, &self->error));
    assert_true(later.stop.count == 2 && !OPTION_GIVEN(&later, top_k));
    assert_false(options_override(&later, &self->options, "memory", "1G", &self->error));
}

int main(void) {
    static trial shared;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(faults_are_named, &shared),
        cmocka_unit_test_prestate(precision_comes_from_flags_and_keys, &shared),
        cmocka_unit_test_prestate(any_two_batch_sizes_give_the_third, &shared),
        cmocka_unit_test_prestate(a_hand_written_file_reads_as_a_clean_one, &shared),
        cmocka_unit_test_prestate(one_notice_names_what_was_not_used, &shared),
        cmocka_unit_test_prestate(a_size_may_be_auto_or_have_a_fraction, &shared),
        cmocka_unit_test_prestate(inference_looks_only_at_its_own_keys, &shared),
        cmocka_unit_test_prestate(a_run_of_unknown_length_cannot_decay, &shared),
        cmocka_unit_test_prestate(a_changed_recipe_is_named, &shared),
        cmocka_unit_test_prestate(flags_overrule_generation_defaults, &shared),
        cmocka_unit_test_prestate(only_generation_options_change_later, &shared),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
