// drive_recipe ROWS OVERFLOWS [OPTION VALUE]...
// Prints the recipe for an epoch of ROWS rows. OVERFLOWS has a 0 or a 1 for each step to follow,
// whose learning rate and loss scale are printed too.
#include "settings/settings.h"

#include <stdlib.h>

static void print_notice(void *context, const char *text) {
    fprintf(context, "%s\n", text);
}

static void print_steps(const recipe *plan, const char *overflows) {
    loss_scale scale = loss_scale_begin(&plan->loss_scale);
    int64_t update = 1;
    for (const char *step = overflows; *step; update += *step++ == '0') {
        printf("{\"learning_rate\": %.17g, \"loss_scale\": %.17g}\n",
               schedule_rate(&plan->schedule, update), scale.scale);
        if (!loss_scale_update(&scale, &plan->loss_scale, *step == '1'))
            break;
    }
}

int main(int count, char **arguments) {
    static osp_options options;
    static settings resolved;
    osp_error error;
    osp_observer observer = {.context = stderr, .notice = print_notice};
    options_init(&options);
    bool ok = true;
    for (int i = 3; ok && i + 1 < count; i += 2)
        ok = osp_options_set(&options, arguments[i], arguments[i + 1], &error);
    if (!ok || !settings_resolve(&resolved, &options, SETTINGS_FOR_TRAINING, &observer, &error) ||
        !recipe_settle(&resolved.recipe, strtoll(arguments[1], NULL, 10), &error)) {
        print_notice(stderr, error.message);
        return 1;
    }
    json_object *object = recipe_to_json(&resolved.recipe);
    puts(json_object_to_json_string(object));
    json_object_put(object);
    print_steps(&resolved.recipe, arguments[2]);
    return 0;
}
