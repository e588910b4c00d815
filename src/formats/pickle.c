#include "formats/pickle.h"

#include "base/sizes.h"

// For all the pickles of a file. Both are enough for over 10,000 tensors.
enum { PICKLE_LIMIT_BYTES = 2 << 20, HELD_LIMIT_BYTES = 12 << 20 };
enum { KEY_LIMIT_BYTES = 64 };

enum opcode {
    MARK = '(',
    STOP = '.',
    NONE = 'N',
    NEWTRUE = 0x88,
    NEWFALSE = 0x89,
    BINFLOAT = 'G',
    BININT = 'J',
    BININT1 = 'K',
    BININT2 = 'M',
    LONG1 = 0x8a,
    BINUNICODE = 'X',
    SHORT_BINUNICODE = 0x8c,
    BINSTRING = 'T',
    SHORT_BINSTRING = 'U',
    EMPTY_TUPLE = ')',
    TUPLE = 't',
    TUPLE1 = 0x85,
    TUPLE2 = 0x86,
    TUPLE3 = 0x87,
    EMPTY_LIST = ']',
    APPEND = 'a',
    APPENDS = 'e',
    EMPTY_DICT = '}',
    SETITEM = 's',
    SETITEMS = 'u',
    BINPUT = 'q',
    LONG_BINPUT = 'r',
    MEMOIZE = 0x94,
    BINGET = 'h',
    LONG_BINGET = 'j',
    GLOBAL = 'c',
    STACK_GLOBAL = 0x93,
    REDUCE = 'R',
    BUILD = 'b',
    BINPERSID = 'Q',
    PROTO = 0x80,
    FRAME = 0x95,
};

enum function { ORDERED_DICT, TENSOR, TENSOR_WITH_DTYPE, PARAMETER };

// What a pickle may name, beside the types of base/dtype.c.
static const struct {
    const char *name;
    pickle_kind kind;
    int number;
} allowed[] = {
    {"collections.OrderedDict", PICKLE_FUNCTION, ORDERED_DICT},
    {"torch._utils._rebuild_tensor", PICKLE_FUNCTION, TENSOR},
    {"torch._utils._rebuild_tensor_v2", PICKLE_FUNCTION, TENSOR},
    {"torch._utils._rebuild_tensor_v3", PICKLE_FUNCTION, TENSOR_WITH_DTYPE},
    {"torch._utils._rebuild_parameter", PICKLE_FUNCTION, PARAMETER},
    {"torch._utils._rebuild_parameter_with_state", PICKLE_FUNCTION, PARAMETER},
    {"torch.storage.UntypedStorage", PICKLE_TYPE, DTYPE_U8},
};

// The first fault is kept and ends the run. Until then the steps go on with the value 0, so that
// none of them needs a check.
typedef struct {
    pickle *store;
    const weight_file *file;
    bool failed;
    osp_error *error;
} unpickler;

static void fail(unpickler *self, osp_status status, const char *cause) {
    if (!self->failed)
        error_set(self->error, status, "%s %s", self->file->path, cause);
    self->failed = true;
}

static bool expect(unpickler *self, bool condition) {
    if (!condition)
        fail(self, OSP_ERROR_INPUT, "is damaged, or is not a state dict from torch.save");
    return condition;
}

static bool within_limit(unpickler *self, bool condition) {
    if (!condition)
        fail(self, OSP_ERROR_UNSUPPORTED, "has too large a pickle; save the model as safetensors");
    return condition;
}

static int take_byte(unpickler *self) {
    int byte = within_limit(self, ++self->store->read_bytes <= PICKLE_LIMIT_BYTES)
                   ? getc(self->file->stream)
                   : 0;
    if (byte == EOF)
        fail(self, OSP_ERROR_INPUT, "is truncated; download or copy it again");
    return byte == EOF ? 0 : byte;
}

static int64_t take_unsigned(unpickler *self, int bytes) {
    uint64_t value = 0;
    for (int i = 0; i < bytes; i++)
        value |= (uint64_t)take_byte(self) << (8 * (i & 7));
    return (int64_t)value;
}

static size_t held_bytes(const pickle *self) {
    return self->values.size + self->links.size + self->text.size + self->tensors.size +
           self->stack.size + self->marks.size + self->memo.size;
}

// Returns the new item's index, or 0.
static int add(unpickler *self, buffer *array, const void *item, size_t bytes) {
    if (self->failed || !within_limit(self, held_bytes(self->store) < HELD_LIMIT_BYTES))
        return 0;
    buffer_append(array, item, bytes);
    self->failed = !buffer_check(array, self->error);
    return self->failed ? 0 : (int)(array->size / bytes) - 1;
}

static int make(unpickler *self, pickle_kind kind, int64_t number) {
    pickle_value value = {.kind = kind, .number = number};
    return add(self, &self->store->values, &value, sizeof value);
}

static void push(unpickler *self, int value) {
    add(self, &self->store->stack, &value, sizeof value);
}

static int depth(const unpickler *self) {
    return (int)BUFFER_COUNT(&self->store->stack, int);
}

static int pop_from(unpickler *self, buffer *array) {
    if (!expect(self, array->size > 0))
        return 0;
    int value = BUFFER_ITEMS(array, int)[BUFFER_COUNT(array, int) - 1];
    buffer_truncate(array, array->size - sizeof value);
    return value;
}

static int pop(unpickler *self) {
    return pop_from(self, &self->store->stack);
}

static void append(unpickler *self, int container, int item) {
    pickle *store = self->store;
    int link = add(self, &store->links, &(pickle_link){item, 0}, sizeof(pickle_link));
    if (!link)
        return;
    pickle_value *owner = pickle_at(store, container);
    *(owner->count++ ? &BUFFER_ITEMS(&store->links, pickle_link)[owner->last].next
                     : &owner->first) = link;
    owner->last = link;
}

// Moves what the stack holds from `start` on into a container.
static void collect(unpickler *self, int container, int start) {
    pickle_kind kind = pickle_at(self->store, container)->kind;
    if (!expect(self, start >= 0 && start <= depth(self) &&
                          (kind == PICKLE_SEQUENCE || kind == PICKLE_DICT)))
        return;
    for (int i = start; i < depth(self); i++)
        append(self, container, BUFFER_ITEMS(&self->store->stack, int)[i]);
    buffer_truncate(&self->store->stack, (size_t)start * sizeof(int));
}

static void make_tuple(unpickler *self, int start) {
    int tuple = make(self, PICKLE_SEQUENCE, 0);
    collect(self, tuple, start);
    push(self, tuple);
}

static void extend(unpickler *self, int start) {
    if (expect(self, start > 0 && start <= depth(self)))
        collect(self, BUFFER_ITEMS(&self->store->stack, int)[start - 1], start);
}

// A negative length reads up to a line break.
static int take_string(unpickler *self, int64_t bytes) {
    buffer *text = &self->store->text;
    size_t start = text->size;
    for (int64_t i = 0; i != bytes && !self->failed; i++) {
        char byte = (char)take_byte(self);
        if (bytes < 0 && byte == '\n')
            break;
        buffer_append(text, &byte, 1);
    }
    buffer_append(text, "", 1);
    self->failed = self->failed || !buffer_check(text, self->error);
    int string = make(self, PICKLE_STRING, (int64_t)start);
    if (string)
        pickle_at(self->store, string)->count = (int)(text->size - start - 1);
    return string;
}

static int take_long(unpickler *self) {
    int bytes = take_byte(self);
    int64_t number = take_unsigned(self, bytes);
    bool fits = bytes < 8 && (!bytes || !(number >> (8 * bytes - 1))); // and is not negative
    return make(self, fits ? PICKLE_INTEGER : PICKLE_OTHER, number);
}

static void remember(unpickler *self, int64_t slot) {
    buffer *memo = &self->store->memo;
    int value = pop(self);
    push(self, value);
    expect(self, slot <= self->store->read_bytes); // memo slots are numbered in order
    while (!self->failed && BUFFER_COUNT(memo, int) <= slot)
        add(self, memo, &(int){0}, sizeof(int));
    if (!self->failed)
        BUFFER_ITEMS(memo, int)[slot] = value;
}

static int recall(unpickler *self, int64_t slot) {
    const buffer *memo = &self->store->memo;
    return expect(self, slot < BUFFER_COUNT(memo, int)) ? BUFFER_ITEMS(memo, int)[slot] : 0;
}

static int look_up(unpickler *self, int module, int attribute) {
    const char *owner = pickle_string(self->store, module),
               *part = pickle_string(self->store, attribute);
    if (!expect(self, owner && part))
        return 0;
    char name[128], cause[256];
    snprintf(name, sizeof name, "%s.%s", owner, part);
    for (int i = 0; i < COUNT_OF(allowed); i++)
        if (!strcmp(name, allowed[i].name))
            return make(self, allowed[i].kind, allowed[i].number);
    dtype type = dtype_named(NAMED_IN_PICKLE, name);
    if (type != DTYPE_UNKNOWN)
        return make(self, PICKLE_TYPE, type);
    snprintf(cause, sizeof cause,
             "asks to run %s; Overspill reads plain state dicts, and never runs pickled code",
             name);
    fail(self, OSP_ERROR_UNSUPPORTED, cause);
    return 0;
}

// The next item of a container, which must be of this kind.
static pickle_value next_of_kind(unpickler *self, int *link, pickle_kind kind) {
    const pickle_value *value = pickle_at(self->store, pickle_next(self->store, link));
    return expect(self, value->kind == kind) ? *value : (pickle_value){0};
}

static int64_t next_size(unpickler *self, int *link) {
    int64_t size = next_of_kind(self, link, PICKLE_INTEGER).number;
    return expect(self, size >= 0 && size < INT64_C(1) << 48) ? size : 0;
}

// ("storage", type, key, device, elements), and in the legacy format a view that is always None.
static void read_storage(unpickler *self, int link, pickle_tensor *result) {
    next_of_kind(self, &link, PICKLE_STRING);
    result->storage_type = (dtype)next_of_kind(self, &link, PICKLE_TYPE).number;
    pickle_value key = next_of_kind(self, &link, PICKLE_STRING);
    expect(self, key.count <= KEY_LIMIT_BYTES);
    result->storage_key = key.number;
    pickle_next(self->store, &link);
    result->storage_bytes = dtype_row_bytes(result->storage_type, next_size(self, &link));
    expect(self, pickle_at(self->store, pickle_next(self->store, &link))->kind == PICKLE_OTHER);
}

static void read_layout(unpickler *self, int sizes, int strides, stored_tensor *tensor) {
    enum { MOST_DIMENSIONS = 16 };
    int64_t size[MOST_DIMENSIONS], stride[MOST_DIMENSIONS];
    int count = 0;
    for (; sizes && expect(self, count < MOST_DIMENSIONS); count++) {
        size[count] = next_size(self, &sizes);
        stride[count] = next_size(self, &strides);
        expect(self, tensor_add_dimension(&tensor->form, size[count]));
    }
    if (self->failed || !tensor_bytes(&tensor->form))
        return;
    for (int64_t dense = 1; count--; dense *= size[count])
        tensor->strided |= size[count] > 1 && stride[count] != dense;
}

// (storage, offset, sizes, strides, requires_grad, hooks), then a dtype in the third version.
static int make_tensor(unpickler *self, int link, bool with_dtype) {
    pickle_tensor result = {0};
    read_storage(self, next_of_kind(self, &link, PICKLE_SEQUENCE).first, &result);
    int64_t offset = next_size(self, &link);
    int sizes = next_of_kind(self, &link, PICKLE_SEQUENCE).first;
    int strides = next_of_kind(self, &link, PICKLE_SEQUENCE).first;
    pickle_next(self->store, &link);
    pickle_next(self->store, &link);
    dtype type =
        with_dtype ? (dtype)next_of_kind(self, &link, PICKLE_TYPE).number : result.storage_type;
    // What may follow are flags such as "negated", which change the values.
    expect(self, !pickle_at(self->store, pickle_next(self->store, &link))->count);
    stored_tensor *tensor = &result.tensor;
    *tensor = (stored_tensor){.form = SCALAR_FORM(type), .offset = dtype_row_bytes(type, offset)};
    result.sizes = sizes;
    read_layout(self, sizes, strides, tensor);
    int64_t bytes = tensor_bytes(&tensor->form);
    expect(self, tensor->strided || !bytes || tensor->offset + bytes <= result.storage_bytes);
    return make(self, PICKLE_TENSOR, add(self, &self->store->tensors, &result, sizeof result));
}

// Python 2 passed an OrderedDict its items, as a list of pairs.
static int make_dict(unpickler *self, int link) {
    int dict = make(self, PICKLE_DICT, 0);
    int pairs = link ? next_of_kind(self, &link, PICKLE_SEQUENCE).first : 0;
    while (pairs && !self->failed) {
        int pair = next_of_kind(self, &pairs, PICKLE_SEQUENCE).first;
        for (int i = 0; i < 2; i++)
            append(self, dict, pickle_next(self->store, &pair));
    }
    return dict;
}

static int construct(unpickler *self) {
    pickle_value arguments = *pickle_at(self->store, pop(self));
    pickle_value function = *pickle_at(self->store, pop(self));
    if (!expect(self, function.kind == PICKLE_FUNCTION && arguments.kind == PICKLE_SEQUENCE))
        return 0;
    if (function.number == ORDERED_DICT)
        return make_dict(self, arguments.first);
    if (function.number == PARAMETER)
        return pickle_next(self->store, &arguments.first);
    return make_tensor(self, arguments.first, function.number == TENSOR_WITH_DTYPE);
}

// Returns the value that the opcode pushes, or -1 for an opcode that pushes none of its own.
static int produce(unpickler *self, int opcode) {
    switch (opcode) {
    case BINFLOAT:
        return make(self, PICKLE_OTHER, take_unsigned(self, 8));
    case NONE:
        return 0;
    case NEWTRUE:
    case NEWFALSE:
        return make(self, PICKLE_INTEGER, opcode == NEWTRUE);
    case BININT:
        return make(self, PICKLE_INTEGER, (int32_t)take_unsigned(self, 4));
    case BININT1:
    case BININT2:
        return make(self, PICKLE_INTEGER, take_unsigned(self, opcode == BININT1 ? 1 : 2));
    case LONG1:
        return take_long(self);
    case BINUNICODE:
    case BINSTRING:
        return take_string(self, take_unsigned(self, 4));
    case SHORT_BINUNICODE:
    case SHORT_BINSTRING:
        return take_string(self, take_byte(self));
    case EMPTY_TUPLE:
    case EMPTY_LIST:
        return make(self, PICKLE_SEQUENCE, 0);
    case EMPTY_DICT:
        return make(self, PICKLE_DICT, 0);
    case BINGET:
    case LONG_BINGET:
        return recall(self, take_unsigned(self, opcode == BINGET ? 1 : 4));
    case GLOBAL: {
        int module = take_string(self, -1);
        return look_up(self, module, take_string(self, -1));
    }
    case STACK_GLOBAL: {
        int attribute = pop(self);
        return look_up(self, pop(self), attribute);
    }
    case REDUCE:
        return construct(self);
    case BINPERSID: // a storage stays the tuple that describes it
        return pop(self);
    default:
        return -1;
    }
}

static void step(unpickler *self, int opcode) {
    buffer *marks = &self->store->marks;
    switch (opcode) {
    case PROTO:
    case FRAME:
        take_unsigned(self, opcode == PROTO ? 1 : 8);
        break;
    case MARK:
        add(self, marks, &(int){depth(self)}, sizeof(int));
        break;
    case TUPLE:
        make_tuple(self, pop_from(self, marks));
        break;
    case TUPLE1:
    case TUPLE2:
    case TUPLE3:
        make_tuple(self, depth(self) - (opcode - TUPLE1 + 1));
        break;
    case APPEND:
    case SETITEM:
        extend(self, depth(self) - (opcode == APPEND ? 1 : 2));
        break;
    case APPENDS:
    case SETITEMS:
        extend(self, pop_from(self, marks));
        break;
    case BINPUT:
    case LONG_BINPUT:
        remember(self, take_unsigned(self, opcode == BINPUT ? 1 : 4));
        break;
    case MEMOIZE:
        remember(self, BUFFER_COUNT(&self->store->memo, int));
        break;
    case BUILD: // a state dict's _metadata
        pop(self);
        break;
    default: {
        int value = produce(self, opcode);
        if (expect(self, value >= 0))
            push(self, value);
    }
    }
}

bool pickle_read(pickle *self, const weight_file *file, int *root, osp_error *error) {
    unpickler run = {.store = self, .file = file, .error = error};
    if (!self->values.size) {
        make(&run, PICKLE_OTHER, 0);
        add(&run, &self->links, &(pickle_link){0}, sizeof(pickle_link));
    }
    buffer_truncate(&self->memo, 0);
    for (int opcode; !run.failed && (opcode = take_byte(&run)) != STOP;)
        step(&run, opcode);
    *root = pop(&run);
    return !run.failed;
}

void pickle_free(pickle *self) {
    buffer *all[] = {&self->values, &self->links, &self->text, &self->tensors,
                     &self->stack,  &self->marks, &self->memo};
    for (int i = 0; i < COUNT_OF(all); i++)
        buffer_free(all[i]);
}

int pickle_next(const pickle *self, int *link) {
    pickle_link item = BUFFER_ITEMS(&self->links, pickle_link)[*link];
    *link = item.next;
    return item.value;
}

const char *pickle_string(const pickle *self, int value) {
    const pickle_value *string = pickle_at(self, value);
    return string->kind == PICKLE_STRING ? self->text.data + string->number : NULL;
}
