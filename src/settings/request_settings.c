// The options and the model's generation config, as the defaults of every request.
#include "settings/settings.h"

#include "base/sizes.h"

#include <string.h>

// The text itself if it opens an object, and else the file that it names.
static bool read_object(const char *option, const char *text, json_object **object,
                        osp_error *error) {
    const bool is_inline = text[strspn(text, " \t\r\n")] == '{';
    return !*text ||
           (is_inline ? json_parse_exactly(text, strlen(text), object, error)
                      : json_read_file(text, object, error)) ||
           FAIL_WITHIN(error, "--%s", option);
}

#define READ_OBJECT(field, object)                                                                 \
    read_object(option_name(offsetof(osp_options, field)), options->field, object, error)

#define PUT_IF_GIVEN(object, key, field, type)                                                     \
    (!OPTION_GIVEN(options, field) ||                                                              \
     json_put_new(object, key, json_object_new_##type(options->field)))

// Keys of transformers' that take the place of the model's. A null one hides the model's.
static bool gather_keys(json_object **keys, const osp_options *options, osp_error *error) {
    if (!READ_OBJECT(generation_config, keys))
        return false;
    *keys = *keys ? *keys : json_object_new_object();
    return (*keys && PUT_IF_GIVEN(*keys, "do_sample", do_sample, boolean) &&
            PUT_IF_GIVEN(*keys, "typical_p", typical_p, double) &&
            PUT_IF_GIVEN(*keys, "min_length", min_length, int64) &&
            PUT_IF_GIVEN(*keys, "max_length", total_length, int64) &&
            (!json_object_object_get(*keys, "max_length") ||
             json_object_object_get(*keys, "max_new_tokens") ||
             json_put(*keys, "max_new_tokens", NULL))) ||
           FAIL_MEMORY(error);
}

// The options that no model's file has a say in, as the fields of a row.
static bool gather_fields(json_object *fields, json_object *keys, const osp_options *options,
                          osp_error *error) {
    static const char sequences[] = "num_return_sequences";
    json_object *schema = NULL, *biases = NULL, *listed = json_object_object_get(keys, sequences);
    const bool read = READ_OBJECT(json_schema, &schema) && READ_OBJECT(logit_bias, &biases);
    const bool done =
        read && ((fields && (!schema || json_put(fields, "json_schema", json_object_get(schema))) &&
                  (!biases || json_put(fields, "logit_bias", json_object_get(biases))) &&
                  (!listed || json_put(fields, sequences, json_object_get(listed))) &&
                  PUT_IF_GIVEN(fields, sequences, num_return_sequences, int64) &&
                  (!json_object_object_get(fields, sequences) || json_put(keys, sequences, NULL)) &&
                  PUT_IF_GIVEN(fields, "top_logprobs", top_logprobs, int64) &&
                  PUT_IF_GIVEN(fields, "frequency_penalty", frequency_penalty, double) &&
                  PUT_IF_GIVEN(fields, "presence_penalty", presence_penalty, double)) ||
                 FAIL_MEMORY(error));
    json_object_put(schema);
    json_object_put(biases);
    return done;
}

// A row may turn sampling on, and then gets the other keys as a job that samples would.
static void prepare_to_sample(request_defaults *self, sampling_sources sources) {
    sampling *usual = &self->rules.sampling, sampled = *usual;
    sources.samples_anyway = true;
    if (!usual->temperature &&
        !settings_resolve_sampling_from(&sampled, &sources, NULL, &self->sampling_fault))
        return;
    self->sampling_temperature = sampled.temperature;
    sampled.temperature = usual->temperature;
    *usual = sampled;
}

static bool apply_fields(request_defaults *self, json_object *fields, osp_error *error) {
    request_rules rules;
    const bool done = request_rules_read(&rules, self, fields, INT64_MAX, error);
    self->rules = rules;
    return done;
}

bool settings_resolve_requests(request_defaults *self, const osp_options *options,
                               json_object *generation_config, json_object *model_config,
                               int64_t vocabulary, const osp_observer *observer, osp_error *error) {
    *self = (request_defaults){
        .rules = {self, .stops = options->stop, .seed = (uint64_t)options->seed, .sequences = 1},
        .vocabulary = vocabulary};
    sampling *usual = &self->rules.sampling;
    json_object *fields = json_object_new_object();
    bool done = gather_keys(&self->given_keys, options, error) &&
                gather_fields(fields, self->given_keys, options, error);
    const sampling_sources sources = {options, self->given_keys, generation_config, model_config,
                                      false};
    done = done && settings_resolve_sampling_from(usual, &sources, observer, error);
    if (done) {
        prepare_to_sample(self, sources);
        if (usual->stop_strings)
            stop_strings_read(&self->rules.stops, usual->stop_strings);
    }
    done = done && apply_fields(self, fields, error) &&
           READ_OBJECT(chat_template_kwargs, &self->template_variables) &&
           (!*options->system || (self->system = json_object_new_string(options->system)) ||
            FAIL_MEMORY(error));
    self->ignores_rows = options->ignore_row_settings;
    json_object_put(fields);
    return done;
}
