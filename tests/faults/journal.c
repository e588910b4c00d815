#include "journal.h"

#include "base/path.h"

#include <assert.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

// ---- Recording

static int node_at(const journal *self, int folder, const char *path) {
    struct stat status;
    if (fstatat(folder, path, &status, AT_EMPTY_PATH))
        return NOWHERE;
    for (int node = 0; node < self->node_count; node++)
        if (self->nodes[node].inode == status.st_ino)
            return node;
    return NOWHERE;
}

static change *note(journal *self, change what) {
    assert(self->count < MOST_CHANGES);
    if (what.node == NOWHERE)
        return NULL;
    memcpy(what.name, self->nodes[what.node].name, sizeof what.name);
    if (what.kind == CHANGE_BYTES) {
        assert(self->used_bytes + (size_t)what.bytes <= sizeof self->bytes);
        what.data = memcpy(self->bytes + self->used_bytes, what.data, (size_t)what.bytes);
        self->used_bytes += (size_t)what.bytes;
    }
    self->changes[self->count] = what;
    return &self->changes[self->count++];
}

// No path takes its name away.
static void note_name(journal *self, int node, int folder, const char *path) {
    if (node == NOWHERE)
        return;
    struct node *moved = &self->nodes[node];
    int from = moved->folder;
    moved->folder = path ? node_at(self, folder, path_parent(path).text) : NOWHERE;
    if (path)
        snprintf(moved->name, sizeof moved->name, "%s", basename(path));
    note(self, (change){CHANGE_NAME, node, .from = from, .to = moved->folder});
}

static void forget_inode(journal *self, int folder, const char *path) {
    int earlier = node_at(self, folder, path);
    if (earlier != NOWHERE)
        self->nodes[earlier].inode = 0;
}

static int note_new(journal *self, int folder, const char *path) {
    struct stat status;
    forget_inode(self, folder, path);
    int failed = fstatat(folder, path, &status, 0);
    assert(!failed && self->node_count < MOST_NODES);
    int node = self->node_count++;
    self->nodes[node] = (struct node){status.st_ino, S_ISDIR(status.st_mode), NOWHERE, ""};
    note_name(self, node, folder, path);
    return node;
}

void journal_begin(journal *self, const snapshot *start) {
    self->count = self->node_count = 0;
    self->used_bytes = 0;
    snapshot_restore(start);
    FOR_EACH_ENTRY(entry, start) {
        int node = note_new(self, AT_FDCWD, entry->path);
        if (entry->content.size)
            note(self, (change){CHANGE_BYTES, node, .bytes = (int64_t)entry->content.size,
                                .data = entry->content.data});
    }
    self->first = self->count;
}

long journal_perform(journal *self, file_call call) {
    bool named = call.kind == CALL_OPEN || call.kind == CALL_REMOVE || call.kind == CALL_RENAME;
    int descriptor = (int)call.arguments[0].number;
    const char *data = call.arguments[1].data;
    int node = node_at(self, descriptor, named ? data : "");
    long result = tap_perform(call), flags = call.arguments[2].number;
    if (result < 0)
        return result;
    if (call.kind == CALL_OPEN && (flags & O_TMPFILE) == O_TMPFILE)
        forget_inode(self, (int)result, "");
    else if (call.kind == CALL_MAKE ||
             (call.kind == CALL_OPEN && flags & O_CREAT && node == NOWHERE))
        note_new(self, descriptor, data);
    else if (call.kind == CALL_OPEN && flags & O_TRUNC)
        note(self, (change){CHANGE_SIZE, node, .bytes = 0});
    else if (call.kind == CALL_REMOVE)
        note_name(self, node, 0, NULL);
    else if (call.kind == CALL_RENAME)
        note_name(self, node, (int)call.arguments[2].number, call.arguments[3].data);
    else if (call.kind == CALL_WRITE || call.kind == CALL_WRITE_AT)
        note(self,
             (change){CHANGE_BYTES, node, .bytes = result, .data = data,
                      .offset = call.kind == CALL_WRITE ? lseek(descriptor, 0, SEEK_CUR) - result
                                                        : call.arguments[3].number});
    else if (call.kind == CALL_TRUNCATE)
        note(self, (change){CHANGE_SIZE, node, .bytes = call.arguments[1].number});
    else if (call.kind == CALL_RESERVE)
        note(self, (change){CHANGE_GROW, node, .offset = call.arguments[2].number,
                            .bytes = call.arguments[3].number});
    else if (call.kind == CALL_SYNC)
        note(self, (change){CHANGE_SYNC, node, .bytes = 0});
    return result;
}

// ---- Replaying

void journal_find_safe(const journal *self, int cut, bool *safe) {
    bool table[1 + MOST_NODES] = {0}, *synced = table - NOWHERE;
    for (int i = cut - 1; i >= 0; i--) {
        const change *each = &self->changes[i];
        synced[each->node] |= each->kind == CHANGE_SYNC;
        safe[i] =
            i < self->first || (each->kind == CHANGE_NAME ? synced[each->from] || synced[each->to]
                                                          : synced[each->node]);
    }
}

static void apply(const change *self, buffer *content) {
    size_t end = (size_t)(self->offset + self->bytes), size = content->size;
    if (end > size)
        memset(buffer_extend(content, end - size), 0, end - size);
    else if (self->kind == CHANGE_SIZE)
        buffer_truncate(content, end);
    if (self->kind == CHANGE_BYTES)
        memcpy(content->data + self->offset, self->data, (size_t)self->bytes);
}

typedef struct {
    const journal *of;
    int cut;
    const bool *kept;
    const change *names[MOST_NODES]; // the last that each node was given, if it still has it
} replay;

static void gather(const replay *self, int node, const char *path, snapshot *left) {
    snapshot_entry *entry = snapshot_add(left, path, self->of->nodes[node].is_folder);
    for (int i = 0; i < self->cut; i++) {
        const change *each = &self->of->changes[i];
        if (!self->kept[i] || each->kind == CHANGE_SYNC)
            continue;
        if (each->kind != CHANGE_NAME && each->node == node)
            apply(each, &entry->content);
        else if (self->names[each->node] == each && each->to == node)
            gather(self, each->node, path_join(path, each->name).text, left);
    }
}

void journal_replay(const journal *self, int cut, const bool *kept, snapshot *left) {
    replay state = {self, cut, kept, {0}};
    for (int i = 0; i < cut; i++) {
        const change *each = &self->changes[i];
        if (!kept[i] || each->kind != CHANGE_NAME)
            continue;
        for (int node = 0; node < self->node_count; node++) {
            const change *other = state.names[node];
            if (other && other->to == each->to && !strcmp(other->name, each->name))
                state.names[node] = NULL;
        }
        state.names[each->node] = each;
    }
    snapshot_clear(left);
    gather(&state, 0, self->nodes[0].name, left);
}
