// The fields of transformers' TrainingArguments and TRL's SFTConfig that are no options of ours, so
// that a command written for Trainer can be pasted. Each is not needed, stands for an option, or is
// refused unless its value asks for nothing that we do not do.
#pragma once

#include "base/error.h"

enum { TRAINER_ARGUMENT_LIMIT = 192 };

typedef struct {
    bool not_needed[TRAINER_ARGUMENT_LIMIT]; // those that were given, by their index
    bool has_data_seed;
    double data_seed;
} trainer_arguments;

typedef struct {
    const char *name, *value; // NULL where no option is to be set
} option_setting;

// `index` is that of osp_trainer_option_at. `instead` may borrow `value`.
bool trainer_arguments_set(trainer_arguments *self, size_t index, const char *value,
                           option_setting *instead, osp_error *error);

// Once all options are set: refuses arguments that disagree with them, and names in one notice
// those that were not needed.
bool trainer_arguments_review(const osp_options *options, const osp_observer *observer,
                              osp_error *error);
