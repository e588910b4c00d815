// Each query's best groups of keys. Until its last group has come, they are a heap whose root is
// the worst of them.
#pragma once

#include "backend/cpu/ops/vector.h"

#include <stdlib.h>

typedef struct {
    key_choice choice;
    matrix scores, dots;
    int64_t first_group, position;
} selection_job;

typedef struct {
    float group, score;
} ranked_group;

typedef struct {
    float *groups, *scores;
    int64_t size;
} group_heap;

static ranked_group heap_at(group_heap heap, int64_t index) {
    return (ranked_group){heap.groups[index], heap.scores[index]};
}

static void heap_put(group_heap heap, int64_t index, ranked_group item) {
    heap.groups[index] = item.group;
    heap.scores[index] = item.score;
}

static bool is_worse(ranked_group one, ranked_group other) {
    return one.score != other.score ? one.score < other.score : one.group > other.group;
}

// Groups come in rising order, so an item's number is that of those before it.
static void heap_offer(group_heap heap, ranked_group item) {
    int64_t at = (int64_t)item.group;
    if (at < heap.size) {
        for (; at && is_worse(item, heap_at(heap, (at - 1) / 2)); at = (at - 1) / 2)
            heap_put(heap, at, heap_at(heap, (at - 1) / 2));
    } else if (is_worse(heap_at(heap, 0), item)) {
        at = 0;
        for (int64_t child = 1; child < heap.size; at = child, child = 2 * at + 1) {
            child +=
                child + 1 < heap.size && is_worse(heap_at(heap, child + 1), heap_at(heap, child));
            if (!is_worse(heap_at(heap, child), item))
                break;
            heap_put(heap, at, heap_at(heap, child));
        }
    } else {
        return;
    }
    heap_put(heap, at, item);
}

static int compare_groups(const void *one, const void *other) {
    return (int)(*(const float *)one - *(const float *)other);
}

static void choose_task(const void *context, int64_t first, int64_t end) {
    const selection_job job = *(const selection_job *)context;
    const int64_t heads = job.dots.rows / job.scores.rows;
    for (int64_t row = first; row < end; row++) {
        const group_heap heap = {matrix_row(job.choice.groups, row), matrix_row(job.scores, row),
                                 job.scores.columns};
        const int64_t left = (job.position + row + 1) / job.choice.group_size - job.first_group;
        const int64_t count = min64(left, job.dots.columns);
        for (int64_t i = 0; i < count; i += LANES) {
            vec sums = {0};
            for (int64_t head = 0; head < heads; head++) {
                const vec dots = load(row_of(job.dots, row * heads + head), i);
                sums += vec_keep((vec_bits)(dots > 0.0f), dots);
            }
            for (int64_t lane = 0; lane < min64(LANES, count - i); lane++)
                heap_offer(heap, (ranked_group){(float)(job.first_group + i + lane), sums[lane]});
        }
        if (count > 0 && count == left)
            qsort(heap.groups, (size_t)min64(heap.size, job.first_group + count), sizeof(float),
                  compare_groups);
    }
}

static void op_choose_groups(backend *self, key_choice choice, matrix scores, matrix dots,
                             int64_t first_group, int64_t position) {
    assert(choice.groups.type == DTYPE_F32 && scores.type == DTYPE_F32);
    cpu_split(self, scores.rows, 1, dots.columns * (dots.rows / scores.rows + 16), choose_task,
              &(selection_job){choice, scores, dots, first_group, position});
}
