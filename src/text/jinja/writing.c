// Writing to the top of the run's text, and remembering which string of the input each stretch of
// it was copied from.
#include "text/jinja/value.h"

// Where the parts of a string that was built while rendering came from. Its substrings share it.
typedef struct trail {
    const char *text; // where the copies' offsets count from
    size_t count;
    jinja_copy copies[]; // in the order of the text
} trail;

void write_bytes(run *self, const char *text, size_t bytes) {
    if (!bytes)
        return;
    if (self->text.size + bytes > INT32_MAX)
        REJECT(self, "the template writes too much");
    memcpy(run_extend(self, &self->text, bytes), text, bytes);
}

void write_literal(run *self, const char *text) {
    write_bytes(self, text, strlen(text));
}

// The part within [begin, end), with offsets that count from `begin`.
static jinja_copy clip(jinja_copy copy, size_t begin, size_t end) {
    uint32_t head = begin > copy.begin ? (uint32_t)begin - copy.begin : 0;
    uint32_t tail = end < copy.end ? copy.end - (uint32_t)end : 0;
    if (!copy.respelled) {
        copy.source += head;
        copy.source_bytes -= head + tail;
    }
    copy.begin += head - (uint32_t)begin;
    copy.end -= tail + (uint32_t)begin;
    return copy;
}

static size_t first_ending_after(const jinja_copy *copies, size_t count, size_t at) {
    size_t low = 0;
    while (low < count) {
        size_t middle = (low + count) / 2;
        if (copies[middle].end > at)
            count = middle;
        else
            low = middle + 1;
    }
    return low;
}

// The first copy in a string that is not empty. False if the template wrote all of it.
static bool first_copy(value string, jinja_copy *copy) {
    const trail *path = string.trail;
    if (!path) {
        *copy = (jinja_copy){string.text, string.count, 0, string.count, string.origin, false};
        return string.origin != ORIGIN_TEMPLATE;
    }
    size_t begin = (size_t)(string.text - path->text), end = begin + string.count;
    size_t index = first_ending_after(path->copies, path->count, begin);
    if (index == path->count || path->copies[index].begin >= end)
        return false;
    *copy = clip(path->copies[index], begin, end);
    return true;
}

static void add_copy(run *self, jinja_copy copy, size_t at) {
    copy.begin += (uint32_t)at;
    copy.end += (uint32_t)at;
    int64_t count = BUFFER_COUNT(&self->copies, jinja_copy);
    jinja_copy *last = count ? BUFFER_ITEMS(&self->copies, jinja_copy) + count - 1 : NULL;
    if (last && last->end == copy.begin && last->source + last->source_bytes == copy.source &&
        last->respelled == copy.respelled) {
        last->end = copy.end;
        last->source_bytes += copy.source_bytes;
    } else {
        *(jinja_copy *)run_extend(self, &self->copies, sizeof copy) = copy;
    }
}

void write_string(run *self, value string) {
    write_bytes(self, string.text, string.count);
    for (jinja_copy copy; string.count && first_copy(string, &copy);
         string = substring(string, copy.end, string.count))
        add_copy(self, copy, self->text.size - string.count);
}

void write_instead(run *self, const char *text, size_t bytes, value original) {
    jinja_copy copy;
    write_bytes(self, text, bytes);
    if (!bytes || !original.count || !first_copy(original, &copy) || copy.begin)
        return;
    copy.end = (uint32_t)bytes;
    copy.respelled = true;
    add_copy(self, copy, self->text.size - bytes);
}

void note_source(run *self, value v, size_t start) {
    uint32_t bytes = (uint32_t)(self->text.size - start);
    if (v.source)
        add_copy(self, (jinja_copy){(const char *)v.source, 1, 0, bytes, ORIGIN_TEMPLATE, true},
                 start);
}

// Takes the copies past `start` off the run.
static const trail *pop_trail(run *self, size_t start, const char *text) {
    jinja_copy *copies = BUFFER_ITEMS(&self->copies, jinja_copy);
    size_t count = self->copies.size / sizeof *copies;
    size_t kept = first_ending_after(copies, count, start);
    if (kept == count)
        return NULL;
    trail *path = run_take(self, 1, sizeof *path + (count - kept) * sizeof *copies);
    path->text = text;
    for (size_t i = kept; i < count; i++)
        path->copies[path->count++] = clip(copies[i], start, self->text.size);
    if (copies[kept].begin < start) {
        copies[kept] = clip(copies[kept], 0, start);
        kept++;
    }
    buffer_truncate(&self->copies, kept * sizeof *copies);
    return path;
}

value pop_string(run *self, size_t start) {
    size_t bytes = self->text.size - start;
    if (!bytes)
        return literal("");
    char *text = memcpy(run_take(self, bytes, 1), self->text.data + start, bytes);
    value string = string_value(text, bytes);
    string.trail = pop_trail(self, start, text);
    buffer_truncate(&self->text, start);
    return string;
}

void write_origins(run *self) {
    if (!self->text.size)
        return;
    char *origins = run_extend(self, &self->origins, self->text.size);
    memset(origins, ORIGIN_TEMPLATE, self->text.size);
    for (int64_t i = 0; i < BUFFER_COUNT(&self->copies, jinja_copy); i++) {
        jinja_copy copy = BUFFER_ITEMS(&self->copies, jinja_copy)[i];
        memset(origins + copy.begin, copy.origin, copy.end - copy.begin);
    }
}
