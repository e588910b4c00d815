// A kernel's threads, as fibers. A switch by swapcontext would cost a system call.
#include "double.h"

#include <ucontext.h>
#include <vector>

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace cuda_double {
namespace {

enum { WARP = 32, MOST_THREADS = 1024, STACK_BYTES = 64 * 1024 + 192 };
enum stop { NOT_BEGUN, AT_WARP_WORK, AT_BARRIER, ENDED };

struct fiber {
    void *place[5];
    alignas(16) char stack[STACK_BYTES];
};

struct thread {
    uint3 index;
    stop state;
    fiber *runner;
    void (*warp_work)(void *const *lanes);
    void *brought;
};

fiber fibers[MOST_THREADS];
int fibers_made;
std::vector<fiber *> idle_fibers;
thread threads[MOST_THREADS], *current;
void *scheduler[5];
const std::function<void()> *kernel;

// GCC wants the two builtins in different functions, and callers that assume nothing of them.
[[noreturn]] __attribute__((noipa)) void jump(void **to) {
    __builtin_longjmp(to, 1);
}

__attribute__((noipa)) void pause_at(stop state) {
    current->state = state;
    if (!__builtin_setjmp(current->runner->place))
        jump(scheduler);
}

void serve() {
    for (;;) {
        (*kernel)();
        idle_fibers.push_back(current->runner);
        pause_at(ENDED);
    }
}

__attribute__((noipa)) void start_fiber() {
    static ucontext_t context;
    current->runner = &fibers[fibers_made++];
    getcontext(&context);
    context.uc_stack.ss_sp = current->runner->stack;
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, serve, 0);
    setcontext(&context);
}

__attribute__((noipa)) void resume(thread *next) {
    current = next;
    threadIdx = next->index;
    if (__builtin_setjmp(scheduler))
        return;
    if (current->state == NOT_BEGUN) {
        if (idle_fibers.empty())
            start_fiber();
        current->runner = idle_fibers.back();
        idle_fibers.pop_back();
    }
    jump(current->runner->place);
}

// Through all its shuffles and other joint work, to the next barrier or the end.
stop run_warp(thread *lanes, bool backwards) {
    for (;;) {
        for (int i = 0; i < WARP; i++)
            resume(&lanes[backwards ? WARP - 1 - i : i]);
        void *brought[WARP];
        for (int i = 0; i < WARP; i++) {
            if (lanes[i].state != lanes[0].state ||
                (lanes[i].state == AT_WARP_WORK && lanes[i].warp_work != lanes[0].warp_work))
                misuse("only some lanes of a warp reached a shuffle or a barrier");
            brought[i] = lanes[i].brought;
        }
        if (lanes[0].state != AT_WARP_WORK)
            return lanes[0].state;
        lanes[0].warp_work(brought);
    }
}

void run_block(int warps, bool backwards) {
    for (int i = 0; i < warps * WARP; i++)
        threads[i].state = NOT_BEGUN;
    for (int waiting = warps; waiting;) {
        waiting = 0;
        for (int i = 0; i < warps; i++)
            waiting +=
                run_warp(&threads[(backwards ? warps - 1 - i : i) * WARP], backwards) != ENDED;
        if (waiting && waiting != warps)
            misuse("only some warps of a block reached a barrier");
    }
}

uint3 place_in(dim3 shape, uint64_t index) {
    return {unsigned(index % shape.x), unsigned(index / shape.x % shape.y),
            unsigned(index / shape.x / shape.y)};
}

} // namespace

void run_grid(dim3 grid, dim3 block, bool backwards, const std::function<void()> &thread) {
    const int count = int(block.x * block.y * block.z);
    if (count % WARP)
        misuse("only blocks of whole warps are modelled");
    gridDim = grid;
    blockDim = block;
    kernel = &thread;
    for (int i = 0; i < count; i++)
        threads[i].index = place_in(block, i);
    for (uint64_t i = 0, blocks = uint64_t(grid.x) * grid.y * grid.z; i < blocks; i++) {
        blockIdx = place_in(grid, backwards ? blocks - 1 - i : i);
        run_block(count / WARP, backwards);
    }
}

void block_barrier() {
    pause_at(AT_BARRIER);
}

void with_warp(void (*work)(void *const *lanes), void *own) {
    current->warp_work = work;
    current->brought = own;
    pause_at(AT_WARP_WORK);
}

uint64_t exchange(uint64_t offer, int mask) {
    struct swap {
        uint64_t offer, received;
        int mask;
    } own = {offer, 0, mask};
    with_warp(
        [](void *const *lanes) {
            for (int i = 0; i < WARP; i++)
                ((swap *)lanes[i])->received = ((swap *)lanes[i ^ ((swap *)lanes[i])->mask])->offer;
        },
        &own);
    return own.received;
}

int own_thread() {
    return int(current - threads);
}

} // namespace cuda_double
