// The bytes of TensorBoard's event files, with the tags that transformers' Trainer writes.
#pragma once

#include "overspill.h"

// A few whole records. Each is the same length whatever its time and value.
typedef struct {
    unsigned char data[1024];
    size_t bytes;
} event_records;

// `time` is in seconds since 1970. A number that is not finite is left out.
event_records tensorboard_header(double time);
event_records tensorboard_step(const osp_logged_step *line, double time);
event_records tensorboard_evaluation(const osp_evaluation *evaluation, double time);
