#include "text/row/refused_fields.h"

#include "text/row/fields.h"

static const char *filled_among(json_object *row, const char *const *names) {
    while (*names && !row_listed_field(row, *names))
        names++;
    return *names;
}

static const char *preference_field(json_object *row) {
    static const char *const answers[] = {"chosen",
                                          "rejected",
                                          "chosen_response",
                                          "rejected_response",
                                          "rejected_messages",
                                          "preferred_output",
                                          "non_preferred_output"};
    for (int i = 0; i < COUNT_OF(answers); i++) {
        json_object *answer = row_listed_field(row, answers[i]);
        if (answer && value_as_boolean(answer) == TRUTH_NEITHER) // a boolean is only a label
            return answers[i];
    }
    if (row_filled_field(row, "kto_tag"))
        return "kto_tag";
    return value_as_boolean(row_field(row, "label")) == TRUTH_NEITHER ? NULL : "label";
}

static const char *media_field(json_object *row, bool for_training) {
    static const char *const lists[] = {"images",       "videos",         "audios",
                                        "pixel_values", "input_features", NULL};
    static const char *const singles[] = {"image", "video", "audio", NULL};
    const char *name = filled_among(row, lists);
    // Beside a plain prompt, nothing reads these: they just come back with the result.
    bool plain_prompt = !for_training && is_text(row_filled_field(row, "prompt"));
    return name || plain_prompt ? name : filled_among(row, singles);
}

static bool refuse_for_training(json_object *row, osp_error *error) {
    static const char *const targets[] = {"shift_labels", "label_ids", "loss_weights", NULL};
    static const char *const masks[] = {"assistant_masks", "completion_mask", "loss_mask", NULL};
    const char *name = preference_field(row);
    if (name)
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "\"%s\" makes this a preference row. TRL's DPOTrainer trains on chosen and "
                    "rejected, and its KTOTrainer on a boolean label, both with "
                    "overspill.torch.OffloadAdamW; to train here, keep the good answers and "
                    "remove the field",
                    name);
    if ((name = filled_among(row, targets)))
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "\"%s\" is not supported; mark the targets with \"labels\"", name);
    if (!row_filled_field(row, "input_ids") && (name = filled_among(row, masks)))
        return FAIL(error, OSP_ERROR_INPUT, "\"%s\" needs the \"input_ids\" that it masks", name);
    return true;
}

bool refuse_fields(json_object *row, bool for_training, osp_error *error) {
    static const char *const inputs[] = {"inputs_embeds", "adapter_names", "cu_seq_lens_q", NULL};
    const char *name = media_field(row, for_training);
    if (name)
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "the row has \"%s\", but only text is supported; remove the field to use the "
                    "row's text alone",
                    name);
    if ((name = filled_among(row, inputs)))
        return FAIL(error, OSP_ERROR_UNSUPPORTED, "\"%s\" is not supported", name);
    return !for_training || refuse_for_training(row, error);
}
