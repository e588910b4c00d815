// GGUF, llama.cpp's file: metadata by key, a list of tensors, and their data. A large model may be
// a set of parts, NAME-00001-of-00003.gguf and so on, of which the first has the metadata.
// weights_open_gguf lists the tensors.
#pragma once

#include "base/json.h"
#include "base/path.h"

typedef struct gguf_file gguf_file;

// Whether the path ends in ".gguf", or the file there begins as GGUF does.
bool gguf_recognize(const char *path);

// Reads the metadata of a file, or of the set that it is any part of.
gguf_file *gguf_open(const char *path, osp_error *error);
void gguf_close(gguf_file *self);             // NULL is allowed
const char *gguf_path(const gguf_file *self); // of the first part
int64_t gguf_memory_bytes(const gguf_file *self);

// One flat object with keys such as "llama.block_count", to read through base/fields.h. It has the
// numbers, the flags, the texts, and the lists of up to GGUF_SHORT_LIST numbers or flags. Any other
// value stays in the file, and an object with its "count" stands for it.
enum { GGUF_SHORT_LIST = 1024 };
json_object *gguf_metadata(const gguf_file *self); // borrowed

// ---- Lists of any length

// Of items; 0 if the key is absent or holds no list.
int64_t gguf_list_count(const gguf_file *self, const char *key);

typedef struct {
    int64_t index;
    const char *text; // in a list of texts; it lasts for the call, and no NUL ends it
    size_t bytes;
    double number; // in a list of numbers
} gguf_item;

typedef enum { GGUF_TEXTS, GGUF_NUMBERS } gguf_list_kind;
typedef bool gguf_item_reader(void *context, const gguf_item *item, osp_error *error);
// Calls `read` for each item, in little memory. An absent list has none.
bool gguf_list_read(const gguf_file *self, const char *key, gguf_list_kind kind,
                    gguf_item_reader *read, void *context, osp_error *error);

// ---- Headers: files cut off before their data, which stand in for those not yet downloaded

// Its tensors can be listed, but not read.
bool gguf_is_header(const gguf_file *self);
// Turns the start of a file, open at `path`, into a header. Messages call it `name`. A failure sets
// *needs_more if the start may just be too short.
bool gguf_make_header(const char *path, const char *name, int descriptor, bool *needs_more,
                      osp_error *error);

// ---- The names of a set

typedef struct {
    int number, count; // from 1; a name without them is part 1 of 1
    int stem_bytes;    // what precedes them, or the ".gguf"
} gguf_part;

gguf_part gguf_part_of(const char *path);
// The path of another part of the same set.
path_text gguf_part_path(const char *path, int number);
