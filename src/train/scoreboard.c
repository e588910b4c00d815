#include "train/scoreboard.h"

#include "base/decimal.h"
#include "base/fields.h"
#include "base/random.h"
#include "train/run_identity.h"

#include <math.h>
#include <stdlib.h>

uint64_t best_rule_hash(const best_rule *rule) {
    return random_derive(random_derive(rule->rows_hash, rule->metric), rule->greater_is_better);
}

// Higher is better.
static double merit(const step_score *score, const best_rule *rule) {
    if (!score->step)
        return -INFINITY;
    double value = rule->metric == METRIC_LOSS ? score->loss : score->accuracy;
    return rule->greater_is_better ? value : -value;
}

void scoreboard_judge(scoreboard *self, const best_rule *rule) {
    double gain = merit(&self->latest, rule) - merit(&self->best, rule);
    self->misses = gain > rule->threshold ? 0 : self->misses + 1;
    if (gain > 0)
        self->best = self->latest;
}

// ---- As JSON

static bool put_if_finite(json_object *object, const char *key, double value) {
    return !isfinite(value) ||
           json_put_new(object, key, json_object_new_double_s(value, decimal_format(value).text));
}

// Returns the new object, or NULL if out of memory.
static json_object *put_score(json_object *object, const char *key, const step_score *score) {
    json_object *entry = json_object_new_object();
    bool done = json_put_new(object, key, entry) &&
                json_put_new(entry, "step", json_object_new_int64(score->step)) &&
                put_if_finite(entry, "loss", score->loss) &&
                put_if_finite(entry, "mean_token_accuracy", score->accuracy);
    return done ? entry : NULL;
}

bool scoreboard_put(const scoreboard *self, json_object *object, osp_error *error) {
    if (self->latest.step && !put_score(object, "evaluation", &self->latest))
        return FAIL_MEMORY(error);
    if (!self->best.step && !self->misses)
        return true;
    json_object *best = put_score(object, "best", &self->best);
    return (best && json_put_new(best, "misses", json_object_new_int64(self->misses)) &&
            hash_put(best, "judged_by", self->judged_by)) ||
           FAIL_MEMORY(error);
}

static int64_t count_in(json_object *entry, const char *key) {
    int64_t count = json_object_get_int64(json_object_object_get(entry, key));
    return count > 0 && count <= INT64_MAX / 2 ? count : 0;
}

static step_score score_in(json_object *entry) {
    return (step_score){count_in(entry, "step"),
                        fields_number_of(json_object_object_get(entry, "loss")),
                        fields_number_of(json_object_object_get(entry, "mean_token_accuracy"))};
}

scoreboard scoreboard_read(json_object *object) {
    json_object *best = json_object_object_get(object, "best");
    const char *hash = json_object_get_string(json_object_object_get(best, "judged_by"));
    return (scoreboard){score_in(json_object_object_get(object, "evaluation")), score_in(best),
                        count_in(best, "misses"), hash ? strtoull(hash, NULL, 16) : 0};
}
