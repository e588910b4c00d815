// A seccomp filter on the job's threads turns each file call into a SIGSYS, whose handler answers
// it. The allocators are simply defined here, ahead of the C library's.
#include "tap.h"

#include "base/sizes.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/magic.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

static const tap *current;
static _Thread_local bool tapped;
static _Atomic int64_t held_blocks, mapped_bytes, held_threads, held_descriptors;

// ---- File calls

#define CALL(name, kind)                                                                           \
    { #name, kind, SYS_##name }
static const struct {
    const char *name;
    call_kind kind;
    long number;
} trapped[] = {
    CALL(openat, CALL_OPEN),       CALL(close, CALL_CLOSE),
    CALL(read, CALL_READ),         CALL(pread64, CALL_READ),
    CALL(write, CALL_WRITE),       CALL(pwrite64, CALL_WRITE_AT),
    CALL(fallocate, CALL_RESERVE), CALL(ftruncate, CALL_TRUNCATE),
    CALL(fsync, CALL_SYNC),        CALL(fdatasync, CALL_SYNC),
    CALL(mkdirat, CALL_MAKE),      CALL(unlinkat, CALL_REMOVE),
    CALL(renameat, CALL_RENAME),   CALL(newfstatat, CALL_STATUS),
    CALL(fstat, CALL_STATUS),      CALL(statx, CALL_STATUS),
    CALL(statfs, CALL_OTHER),      CALL(getdents64, CALL_OTHER),
    CALL(lseek, CALL_OTHER),       CALL(flock, CALL_OTHER),
    CALL(readlinkat, CALL_OTHER),  CALL(sync_file_range, CALL_OTHER),
#ifdef __x86_64__
    CALL(mkdir, CALL_MAKE),        CALL(unlink, CALL_REMOVE),
    CALL(rmdir, CALL_REMOVE),      CALL(rename, CALL_RENAME),
    CALL(readlink, CALL_OTHER),
#endif
};

// As the sixth argument, which none of these calls has, it gets one past the filter.
enum { PASSWORD = 0x74617021 };

static long enter_kernel(file_call call) {
    long result = syscall(call.number, call.arguments[0].number, call.arguments[1].number,
                          call.arguments[2].number, call.arguments[3].number,
                          call.arguments[4].number, (long)PASSWORD);
    return result < 0 ? -errno : result;
}

long tap_perform(file_call call) {
    if (call.kind == CALL_OPEN)
        call.arguments[2].number &= ~O_DIRECT;
    long result = call.kind == CALL_SYNC ? 0 : enter_kernel(call);
    if (call.number == SYS_statfs && !result)
        ((struct statfs *)call.arguments[1].data)->f_type = EXT4_SUPER_MAGIC;
    held_descriptors += result < 0 ? 0 : (call.kind == CALL_OPEN) - (call.kind == CALL_CLOSE);
    return result;
}

#ifdef __x86_64__
static const int argument_registers[] = {REG_RDI, REG_RSI, REG_RDX, REG_R10, REG_R8};
#define ARGUMENT(machine, index) (machine)->gregs[argument_registers[index]]
#define RESULT(machine) (machine)->gregs[REG_RAX]

// Gives the calls that aarch64 lacks the form of those that it has.
static file_call modernize(file_call old) {
    file_call call = old;
    if (old.number == SYS_mkdir)
        call.number = SYS_mkdirat, call.arguments[2] = old.arguments[1];
    else if (old.number == SYS_unlink || old.number == SYS_rmdir)
        call.number = SYS_unlinkat,
        call.arguments[2].number = old.number == SYS_rmdir ? AT_REMOVEDIR : 0;
    else if (old.number == SYS_rename)
        call.number = SYS_renameat, call.arguments[2].number = AT_FDCWD,
        call.arguments[3] = old.arguments[1];
    else
        return old;
    call.arguments[0].number = AT_FDCWD;
    call.arguments[1] = old.arguments[0];
    return call;
}
#else
#define ARGUMENT(machine, index) (machine)->regs[index]
#define RESULT(machine) (machine)->regs[0]
#define modernize(call) (call)
#endif

// Measuring the machine would be a third of a job's calls, and has tests of its own.
static bool is_the_kernels(const char *path) {
    return !strncmp(path, "/proc/", 6) || !strncmp(path, "/sys/", 5);
}

static void answer(int signal, siginfo_t *about, void *context) {
    (void)signal;
    mcontext_t *machine = &((ucontext_t *)context)->uc_mcontext;
    int row = 0, saved_errno = errno;
    while (trapped[row].number != about->si_syscall)
        row++;
    file_call call = {trapped[row].name, trapped[row].kind, trapped[row].number, {{0}}};
    for (int i = 0; i < COUNT_OF(call.arguments); i++)
        call.arguments[i].number = (long)ARGUMENT(machine, i);
    if (call.kind == CALL_OPEN && tapped && is_the_kernels(call.arguments[1].data)) {
        RESULT(machine) = -ENOENT;
    } else if (tapped && !(call.kind == CALL_WRITE && call.arguments[0].number == STDERR_FILENO)) {
        tapped = false;
        RESULT(machine) = current->file(current->context, modernize(call));
        tapped = true;
    } else {
        RESULT(machine) = enter_kernel(call);
    }
    errno = saved_errno;
}

static void trap_file_calls(void) {
    enum { COUNT = COUNT_OF(trapped), LOAD = BPF_LD | BPF_W | BPF_ABS, IF = BPF_JMP | BPF_JEQ };
    struct sock_filter program[COUNT + 5] = {
        BPF_STMT(LOAD, offsetof(struct seccomp_data, args[5])),
        BPF_JUMP(IF, PASSWORD, COUNT + 1, 0),
        BPF_STMT(LOAD, offsetof(struct seccomp_data, nr)),
        [COUNT + 3] = BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET, SECCOMP_RET_TRAP),
    };
    for (int i = 0; i < COUNT; i++)
        program[3 + i] = (struct sock_filter)BPF_JUMP(IF, trapped[i].number, COUNT - i, 0);
    struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO | SA_NODEFER};
    if (sigaction(SIGSYS, &action, NULL) || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT + 5, program})) {
        perror("the fault tests need seccomp filters");
        _exit(77);
    }
}

// ---- Memory and threads

// The allocators run before AddressSanitizer is ready.
#define EARLY __attribute__((no_sanitize("address", "undefined")))
#define PUBLIC __attribute__((visibility("default"))) EARLY
#define DENIED() denied(__func__, __builtin_return_address(0))
#ifdef __SANITIZE_ADDRESS__
#define NEXT(name) __interceptor_##name
#else
#define NEXT(name) __libc_##name
#endif
void *NEXT(malloc)(size_t), *NEXT(calloc)(size_t, size_t), *NEXT(realloc)(void *, size_t);
void *NEXT(memalign)(size_t, size_t), NEXT(free)(void *);

EARLY static bool denied(const char *name, const void *caller) {
    if (!tapped || !current->denies)
        return false;
    tapped = false;
    bool denies = current->denies(current->context, name, caller);
    tapped = true;
    if (denies)
        errno = ENOMEM;
    return denies;
}

EARLY static void *counted(void *block) {
    if (tapped && block)
        held_blocks++;
    return block;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
PUBLIC void *malloc(size_t bytes) {
    return DENIED() ? NULL : counted(NEXT(malloc)(bytes));
}

PUBLIC void *calloc(size_t count, size_t bytes) {
    return DENIED() ? NULL : counted(NEXT(calloc)(count, bytes));
}

PUBLIC void *realloc(void *block, size_t bytes) {
    void *moved = DENIED() ? NULL : NEXT(realloc)(block, bytes);
    return block ? moved : counted(moved);
}

PUBLIC void *aligned_alloc(size_t alignment, size_t bytes) {
    return DENIED() ? NULL : counted(NEXT(memalign)(alignment, bytes));
}

PUBLIC int posix_memalign(void **block, size_t alignment, size_t bytes) {
    return (*block = aligned_alloc(alignment, bytes)) ? 0 : ENOMEM;
}

PUBLIC char *strndup(const char *text, size_t most_bytes) {
    size_t bytes = strnlen(text, most_bytes);
    char *copy = DENIED() ? NULL : counted(NEXT(calloc)(bytes + 1, 1));
    return copy ? memcpy(copy, text, bytes) : NULL;
}

PUBLIC char *strdup(const char *text) {
    size_t bytes = strlen(text) + 1;
    char *copy = DENIED() ? NULL : counted(NEXT(malloc)(bytes));
    return copy ? memcpy(copy, text, bytes) : NULL;
}

PUBLIC void free(void *block) {
    if (tapped && block)
        held_blocks--;
    NEXT(free)(block);
}

PUBLIC void *mmap(void *at, size_t bytes, int protection, int flags, int file, off_t offset) {
    if (DENIED())
        return MAP_FAILED;
    // PCRE2 keeps one mapping of code for the whole process. A fixed one replaces another.
    if (tapped && !(protection & PROT_EXEC) && !(flags & MAP_FIXED))
        mapped_bytes += (int64_t)bytes;
    return mmap64(at, bytes, protection, flags, file, offset);
}

PUBLIC int munmap(void *at, size_t bytes) {
    if (tapped)
        mapped_bytes -= (int64_t)bytes;
    return (int)syscall(SYS_munmap, at, bytes);
}

typedef struct {
    void *(*routine)(void *), *argument;
} thread_start;

static void *begin_thread(void *argument) {
    thread_start start = *(thread_start *)argument;
    free(argument);
    tapped = true;
    void *result = start.routine(start.argument);
    tapped = false;
    held_threads--;
    return result;
}

PUBLIC int pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                          void *(*routine)(void *), void *argument) {
    sigset_t needed; // the library starts its threads with every signal blocked
    sigemptyset(&needed);
    sigaddset(&needed, SIGSYS);
    pthread_sigmask(SIG_UNBLOCK, &needed, NULL);
    if (DENIED())
        return EAGAIN;
    bool ours = tapped;
    tapped = false;
    __typeof__(pthread_create) *create = dlsym(RTLD_NEXT, "pthread_create");
    thread_start *start = ours ? malloc(sizeof *start) : NULL;
    if (start)
        *start = (thread_start){routine, argument};
    held_threads += ours;
    int failure =
        create(thread, attributes, ours ? begin_thread : routine, ours ? start : argument);
    tapped = ours;
    return failure;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

// ---- Running

const char leaked_block[] = "a block of the heap is left";

typedef struct {
    void (*job)(void *), *argument;
} job_start;

// A filter cannot be taken off, so it goes on a thread that ends with the job.
static void *run_job(void *argument) {
    const job_start *start = argument;
    trap_file_calls();
    tapped = true;
    start->job(start->argument);
    tapped = false;
    return NULL;
}

const char *tap_run(const tap *hand, void (*job)(void *), void *argument) {
    current = hand;
    held_blocks = mapped_bytes = held_threads = held_descriptors = 0;
    pthread_t thread;
    if (pthread_create(&thread, NULL, run_job, &(job_start){job, argument}) ||
        pthread_join(thread, NULL))
        abort();
    return held_threads > 0       ? "a thread is left"
           : held_descriptors > 0 ? "a descriptor is left"
           : mapped_bytes > 0     ? "a mapping is left"
           : held_blocks > 0      ? leaked_block
                                  : NULL;
}
