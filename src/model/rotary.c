#include "model/rotary.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define ORIGINAL_CONTEXT "original_max_position_embeddings"

typedef struct {
    const fields *values;
    double theta;
    int columns; // of a head that turn
    int context, original_context;
} rotary_source;

double read_theta(const fields *config, const char *key, double fallback) {
    return fields_number(config, key, fallback, 1.001, 1e30);
}

// Positions in which a pair turns by one radian, before any scaling.
static float period(const rotary_source *source, int pair) {
    return powf((float)source->theta, (float)(2 * pair) / (float)source->columns);
}

static double optional_factor(const rotary_source *source, const char *key, double fallback) {
    return fields_number(source->values, key, fallback, 1e-6, 1e9);
}

static double required_factor(const rotary_source *source, const char *key) {
    if (!fields_value(source->values, key))
        fields_reject(source->values, key, OSP_ERROR_INPUT, "this kind of scaling needs it");
    return optional_factor(source, key, 1);
}

static double stretch_factor(const rotary_source *source) {
    return optional_factor(source, "factor", (double)source->context / source->original_context);
}

// Each kind fills in the table and returns the positions that it serves.

static double fill_default(rotary_table *table, const rotary_source *source) {
    for (int pair = 0; pair < table->pairs; pair++)
        table->frequencies[pair] = 1 / period(source, pair);
    return source->context;
}

static double fill_linear(rotary_table *table, const rotary_source *source) {
    const double factor = required_factor(source, "factor");
    for (int pair = 0; pair < table->pairs; pair++)
        table->frequencies[pair] = 1 / period(source, pair) / (float)factor;
    return source->context * factor;
}

// The slower pairs stand still.
static double fill_proportional(rotary_table *table, const rotary_source *source) {
    const double share = fields_number(source->values, "partial_rotary_factor", 1, 0, 1);
    const float factor = (float)optional_factor(source, "factor", 1);
    for (int pair = 0; pair < (int)(share * source->columns / 2); pair++)
        table->frequencies[pair] = 1 / period(source, pair) / factor;
    return source->context;
}

// Long waves are slowed by the factor, short ones kept, and those between blended.
static double fill_llama3(rotary_table *table, const rotary_source *source) {
    const float factor = (float)required_factor(source, "factor");
    const double low = required_factor(source, "low_freq_factor");
    const double high = required_factor(source, "high_freq_factor");
    const double original = source->original_context;
    for (int pair = 0; pair < table->pairs; pair++) {
        float frequency = 1 / period(source, pair);
        const float wavelength = 1 / frequency * (float)(2 * M_PI);
        if (wavelength > (float)(original / low)) {
            frequency /= factor;
        } else if (wavelength >= (float)(original / high) && high > low) {
            const float kept =
                (1 / wavelength * (float)original - (float)low) / (float)(high - low);
            frequency = (1 - kept) * frequency / factor + kept * frequency;
        }
        table->frequencies[pair] = frequency;
    }
    return source->context;
}

static double yarn_magnitude(double factor, double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * log(factor) + 1;
}

static double yarn_scale(const rotary_source *source, double factor) {
    const double above = fields_number(source->values, "mscale", 0, 0, 1e6);
    const double below = fields_number(source->values, "mscale_all_dim", 0, 0, 1e6);
    return optional_factor(source, "attention_factor",
                           above > 0 && below > 0
                               ? yarn_magnitude(factor, above) / yarn_magnitude(factor, below)
                               : yarn_magnitude(factor, 1));
}

// The pair that makes the key's number of whole turns within the original context.
static double yarn_pair(const rotary_source *source, const char *key, double turns) {
    if (fields_is_set(source->values, key))
        turns = optional_factor(source, key, turns);
    return source->columns * log(source->original_context / (turns * 2 * M_PI)) /
           (2 * log(source->theta));
}

static double fill_yarn(rotary_table *table, const rotary_source *source) {
    const double factor = stretch_factor(source);
    double low = fmax(yarn_pair(source, "beta_fast", 32), 0);
    double high = fmin(yarn_pair(source, "beta_slow", 1), source->columns - 1);
    if (fields_flag(source->values, "truncate", true)) {
        low = floor(low);
        high = ceil(high);
    }
    const float span = high == low ? 0.001f : (float)(high - low);
    for (int pair = 0; pair < table->pairs; pair++) {
        const float kept = 1 - fminf(fmaxf(((float)pair - (float)low) / span, 0), 1);
        const float slowed = 1 / ((float)factor * period(source, pair));
        table->frequencies[pair] = slowed * (1 - kept) + 1 / period(source, pair) * kept;
    }
    table->scale = (float)yarn_scale(source, factor);
    return source->original_context * factor;
}

static void divide_by_list(float *frequencies, int pairs, const rotary_source *source,
                           const char *key) {
    json_object *factors = fields_list(source->values, key, pairs);
    for (int pair = 0; pair < pairs; pair++) {
        json_object *item = factors ? json_object_array_get_idx(factors, pair) : NULL;
        const double factor = fields_number_of(item);
        if (!(factor >= 1e-6 && factor <= 1e9))
            fields_reject(source->values, key, OSP_ERROR_INPUT,
                          "it must be a list of %d positive numbers", pairs);
        else
            frequencies[pair] = 1 / ((float)factor * period(source, pair));
    }
}

static double fill_longrope(rotary_table *table, const rotary_source *source) {
    const double factor = stretch_factor(source);
    const double scale = factor <= 1 ? 1 : sqrt(1 + log(factor) / log(source->original_context));
    divide_by_list(table->frequencies, table->pairs, source, "short_factor");
    divide_by_list(table->frequencies + table->pairs, table->pairs, source, "long_factor");
    table->scale = (float)optional_factor(source, "attention_factor", scale);
    table->long_after = source->original_context;
    return source->original_context * factor;
}

static double fill(rotary_table *table, const rotary_form *form, const rotary_source *source) {
    static const struct {
        const char *name;
        double (*fill)(rotary_table *, const rotary_source *);
    } kinds[] = {
        {"default", fill_default},
        {"linear", fill_linear},
        {"llama3", fill_llama3},
        {"yarn", fill_yarn},
        {"longrope", fill_longrope},
        {"su", fill_longrope},
        {"proportional", fill_proportional},
    };
    const char *kind = fields_text(source->values, "rope_type|type", "default");
    if (form->yarn_is_longrope && strcmp(kind, "yarn") == 0)
        kind = "longrope";
    if (!fields_value(source->values, "rope_type|type") &&
        fields_value(source->values, "factor|full_attention|sliding_attention"))
        fields_reject(source->values, "rope_type", OSP_ERROR_INPUT,
                      "the keys beside it mean nothing without it");
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
        if (strcmp(kind, kinds[i].name) == 0)
            return kinds[i].fill(table, source);
    fields_reject(source->values, "rope_type|type", OSP_ERROR_UNSUPPORTED,
                  "Overspill has the rotary kinds default, linear, llama3, yarn, longrope and "
                  "proportional; run this model with transformers");
    return 0;
}

static int turning_columns(const rotary_form *form, const fields *values, const fields *config,
                           int head_size) {
    const char *key = "partial_rotary_factor";
    const fields *holder = fields_value(values, key)              ? values
                           : fields_value(&form->parameters, key) ? &form->parameters
                                                                  : config;
    const bool whole = strcmp(fields_text(values, "rope_type|type", ""), "proportional") == 0;
    const double usual = form->turned_share > 0 ? form->turned_share : 1;
    const int columns =
        whole ? head_size : (int)(head_size * fields_number(holder, key, usual, 0, 1));
    if (columns < head_size && form->turned_share == 0)
        fields_reject(holder, key, OSP_ERROR_UNSUPPORTED,
                      "in this family transformers turns whole heads; remove the key");
    if (columns == 0 || columns + columns % 2 > head_size)
        fields_reject(config, "head_dim", OSP_ERROR_INPUT,
                      "%d of a head's %d columns cannot turn in pairs", columns, head_size);
    return columns;
}

static int original_context(const rotary_form *form, const fields *values, const fields *config,
                            int context) {
    const int fallback = form->original_context ? form->original_context : context;
    const int nested = fields_integer(values, ORIGINAL_CONTEXT, fallback, 2, CONTEXT_LIMIT);
    return fields_integer(config, ORIGINAL_CONTEXT, nested, 2, CONTEXT_LIMIT);
}

static const fields *values_of(const rotary_form *form) {
    const bool scaled = form->scaling.object && json_object_object_length(form->scaling.object);
    return scaled ? &form->scaling : &form->parameters;
}

double rotary_score_factor(const rotary_form *form) {
    const rotary_source source = {.values = values_of(form)};
    const double weight = fields_number(source.values, "mscale_all_dim", 0, 0, 1e6);
    if (weight == 0 || !strcmp(fields_text(source.values, "rope_type|type", "default"), "default"))
        return 1;
    return pow(yarn_magnitude(required_factor(&source, "factor"), weight), 2);
}

static void read_form(rotary_table *table, const rotary_form *form, const fields *config,
                      int head_size, int64_t *context) {
    const fields *values = values_of(form);
    const double theta = read_theta(&form->parameters, "rope_theta", form->theta);
    const rotary_source source = {
        .values = values,
        .theta = read_theta(values, "rope_theta", theta),
        .columns = turning_columns(form, values, config, head_size),
        .context = (int)*context,
        .original_context = original_context(form, values, config, (int)*context),
    };
    if (!fields_ok(config))
        return;

    *table = (rotary_table){.pairs = (source.columns + 1) / 2, .scale = 1};
    const size_t set_bytes = sizeof(float) * (size_t)table->pairs;
    table->frequencies = calloc(2, set_bytes);
    if (!table->frequencies) {
        (void)FAIL_MEMORY(config->error);
        return;
    }
    const double served = fill(table, form, &source);
    if (!table->long_after)
        memcpy(table->frequencies + table->pairs, table->frequencies, set_bytes);
    if (!form->context_is_scaled)
        *context = (int64_t)fmin(fmax(served, source.context), CONTEXT_LIMIT);
}

void rotary_read(rotary_table *table, const rotary_form *form, const fields *config, int head_size,
                 int64_t *context) {
    rotary_form complete = *form;
    json_object *fallback = NULL;
    if (form->if_absent && !form->parameters.object) {
        complete.parameters.object = fallback = json_tokener_parse(form->if_absent);
        if (!fallback)
            (void)FAIL_MEMORY(config->error);
    }
    read_form(table, &complete, config, form->head_size ? form->head_size : head_size, context);
    json_object_put(fallback);
}
