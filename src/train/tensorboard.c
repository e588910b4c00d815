// An event file is a series of TFRecords: a length, its checksum, an Event message of protobuf, and
// its checksum. Numbers are little-endian, as on every CPU that Overspill runs on.
#include "train/tensorboard.h"

#include <assert.h>
#include <math.h>
#include <string.h>

// A field starts with its number, times 8, plus its wire type.
enum { VARINT = 0, FIXED64 = 1, COUNTED = 2, FIXED32 = 5 };
enum {
    EVENT_WALL_TIME = 1 << 3 | FIXED64,
    EVENT_STEP = 2 << 3 | VARINT,
    EVENT_FILE_VERSION = 3 << 3 | COUNTED,
    EVENT_SUMMARY = 5 << 3 | COUNTED,
    SUMMARY_VALUE = 1 << 3 | COUNTED,
    VALUE_TAG = 1 << 3 | COUNTED,
    VALUE_SIMPLE = 2 << 3 | FIXED32,
};

static void add_bytes(event_records *to, const void *data, size_t bytes) {
    assert(to->bytes + bytes <= sizeof to->data);
    memcpy(to->data + to->bytes, data, bytes);
    to->bytes += bytes;
}

static void add_varint(event_records *to, uint64_t value) {
    for (; value >= 128; value >>= 7)
        add_bytes(to, &(unsigned char){(unsigned char)(value | 128)}, 1);
    add_bytes(to, &(unsigned char){(unsigned char)value}, 1);
}

static void add_field(event_records *to, unsigned field, const void *data, size_t bytes) {
    add_varint(to, field);
    if (field % 8 == COUNTED)
        add_varint(to, bytes);
    add_bytes(to, data, bytes);
}

// The data, and then its CRC-32C, masked as TFRecords have it.
static void add_checked(event_records *to, const void *data, size_t bytes) {
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < bytes; i++) {
        crc ^= ((const unsigned char *)data)[i];
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78 : 0);
    }
    crc = (~crc >> 15 | ~crc << 17) + 0xa282ead8;
    add_bytes(to, data, bytes);
    add_bytes(to, &crc, sizeof crc);
}

static void add_event(event_records *to, double time, int64_t step, unsigned field,
                      const void *data, size_t bytes) {
    event_records event = {0};
    add_field(&event, EVENT_WALL_TIME, &time, sizeof time);
    add_varint(&event, EVENT_STEP);
    add_varint(&event, (uint64_t)step);
    add_field(&event, field, data, bytes);
    add_checked(to, &(uint64_t){event.bytes}, sizeof(uint64_t));
    add_checked(to, event.data, event.bytes);
}

static void add_scalar(event_records *to, double time, int64_t step, const char *tag,
                       double number) {
    if (!isfinite(number))
        return;
    event_records value = {0}, summary = {0};
    add_field(&value, VALUE_TAG, tag, strlen(tag));
    add_field(&value, VALUE_SIMPLE, &(float){(float)number}, sizeof(float));
    add_field(&summary, SUMMARY_VALUE, value.data, value.bytes);
    add_event(to, time, step, EVENT_SUMMARY, summary.data, summary.bytes);
}

event_records tensorboard_header(double time) {
    static const char version[] = "brain.Event:2";
    event_records records = {0};
    add_event(&records, time, 0, EVENT_FILE_VERSION, version, strlen(version));
    return records;
}

event_records tensorboard_step(const osp_logged_step *line, double time) {
    const int64_t step = line->step.step;
    event_records records = {0};
    add_scalar(&records, time, step, "train/loss", line->step.loss);
    add_scalar(&records, time, step, "train/grad_norm", line->step.grad_norm);
    add_scalar(&records, time, step, "train/learning_rate", line->step.learning_rate);
    add_scalar(&records, time, step, "train/mean_token_accuracy", line->mean_token_accuracy);
    add_scalar(&records, time, step, "train/epoch", line->epoch);
    add_scalar(&records, time, step, "train/tokens_per_second", line->tokens_per_second);
    return records;
}

event_records tensorboard_evaluation(const osp_evaluation *evaluation, double time) {
    const int64_t step = evaluation->step;
    event_records records = {0};
    add_scalar(&records, time, step, "eval/loss", evaluation->score.loss);
    add_scalar(&records, time, step, "eval/mean_token_accuracy", evaluation->mean_token_accuracy);
    return records;
}
