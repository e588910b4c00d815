// Every change that a job makes to a folder, and what a power cut could leave of them.
//
// A change to a file's bytes is safe once that file is synced. A change to a name is safe once its
// folder is, or either folder of a rename. Any other change may be lost, whatever came after it.
#pragma once

#include "snapshot.h"
#include "tap.h"

typedef enum { CHANGE_NAME, CHANGE_BYTES, CHANGE_SIZE, CHANGE_GROW, CHANGE_SYNC } change_kind;
enum { NOWHERE = -1, MOST_CHANGES = 1024, MOST_NODES = 256 };

typedef struct {
    change_kind kind;
    int node;
    int from, to;  // of a name: folders, or NOWHERE
    char name[64]; // that the node has from here on
    int64_t offset, bytes;
    const char *data;
} change;

typedef struct {
    change changes[MOST_CHANGES];
    int count;
    int first; // the earlier ones made the folder as the job found it, and are safe
    struct node {
        uint64_t inode; // 0 once another has taken it over
        bool is_folder;
        int folder;
        char name[64];
    } nodes[MOST_NODES];
    int node_count;
    char bytes[4 << 20];
    size_t used_bytes;
} journal;

// Puts `start` on the disk, and begins there.
void journal_begin(journal *self, const snapshot *start);
// Performs a call, and notes what it changed. One thread at a time.
long journal_perform(journal *self, file_call call);
// Which of the first `cut` changes are safe.
void journal_find_safe(const journal *self, int cut, bool *safe);
// The folder with only the `kept` of the first `cut` changes.
void journal_replay(const journal *self, int cut, const bool *kept, snapshot *left);
