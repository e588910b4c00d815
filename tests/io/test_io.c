#include "unit.h"

#include "base/sizes.h"
#include "faults.h"
#include "io/disk.h"
#include "io/files.h"
#include "io/reader.h"
#include "io/writer.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { FILE_BYTES = 200003, MEMORY_BYTES = 48 << 10, PIECE_BYTES = 7001 };

static const char *pattern(void) {
    static char bytes[FILE_BYTES];
    for (uint32_t i = 0; i < FILE_BYTES; i++)
        bytes[i] = (char)(i * 2654435761U >> 24);
    return bytes;
}

static bool write_pattern(io_queue *queue, const char *path, int64_t bytes, osp_error *error) {
    const char *data = pattern();
    io_writer *writer = io_writer_open(queue, path, bytes, MEMORY_BYTES, error);
    bool ok = writer;
    for (int64_t done = 0; ok && done < bytes; done += PIECE_BYTES)
        ok = io_writer_append(writer, data + done, min64(PIECE_BYTES, bytes - done), error);
    ok = ok && io_writer_finish(writer, error);
    io_writer_close(writer);
    return ok;
}

static bool read_pattern(io_queue *queue, const char *path, int64_t offset, int64_t bytes,
                         osp_error *error) {
    static char data[FILE_BYTES];
    memset(data, 0, sizeof data);
    io_reader *reader = io_reader_open(queue, path, offset, bytes, MEMORY_BYTES, error);
    bool ok = reader;
    for (int64_t done = 0; ok && done < bytes; done += PIECE_BYTES)
        ok = io_reader_read(reader, data + done, min64(PIECE_BYTES, bytes - done), error);
    io_reader_close(reader);
    if (ok)
        assert_memory_equal(data, pattern() + offset, (size_t)bytes);
    return ok;
}

static int cached_pages(const char *path) {
    unsigned char pages[FILE_BYTES / 4096 + 1] = {0};
    int descriptor = open(path, O_RDONLY), count = 0;
    void *map = mmap(NULL, FILE_BYTES, PROT_READ, MAP_SHARED, descriptor, 0);
    assert_int_equal(mincore(map, FILE_BYTES, pages), 0);
    for (int i = 0; i < COUNT_OF(pages); i++)
        count += pages[i] & 1;
    munmap(map, FILE_BYTES);
    close(descriptor);
    return count;
}

static void count_notice(void *context, const char *text) {
    assert_contains(text, "no direct I/O");
    ++*(int *)context;
}

// Returns how many notices came.
static int round_trips(const char *folder, faults *plan) {
    int notices = 0;
    osp_error error;
    io_calls calls = faulty_calls(plan);
    io_queue *queue = io_open(&calls, &(osp_observer){&notices, .notice = count_notice}, &error);
    path_text path = path_join(folder, "file");
    const int64_t lengths[] = {0, 1, 4096, MEMORY_BYTES, MEMORY_BYTES + 1, FILE_BYTES};
    for (int i = 0; i < COUNT_OF(lengths); i++) {
        struct stat status;
        assert_true(write_pattern(queue, path.text, lengths[i], &error));
        assert_int_equal(stat(path.text, &status), 0);
        assert_int_equal(status.st_size, lengths[i]);
        assert_true(read_pattern(queue, path.text, 0, lengths[i], &error));
        assert_true(read_pattern(queue, path.text, lengths[i] / 3, lengths[i] / 2, &error));
    }
    assert_in_range(cached_pages(path.text), 0, 1);
    assert_true(io_bytes_written(queue) > FILE_BYTES && io_bytes_read(queue) > FILE_BYTES);
    io_close(queue);
    return notices;
}

static void moves_any_length_past_the_page_cache(void **state) {
    assert_int_equal(round_trips(*state, &(faults){0}), 0);
    assert_int_equal(round_trips(*state, &(faults){.stutter = true, .refuse_fallocate = true}), 0);
}

static void falls_back_and_says_so_once(void **state) {
    assert_int_equal(round_trips(*state, &(faults){.refuse_direct_open = true}), 1);
    assert_int_equal(round_trips(*state, &(faults){.refuse_direct_transfer = true}), 1);
}

static void reports_every_failed_call(void **state) {
    path_text path = path_join(*state, "file");
    for (int64_t call = 1;; call++) {
        faults plan = {.failing_call = call};
        io_calls calls = faulty_calls(&plan);
        osp_error error;
        io_queue *queue = io_open(&calls, NULL, &error);
        bool written = write_pattern(queue, path.text, FILE_BYTES, &error);
        bool ok = written && read_pattern(queue, path.text, 0, FILE_BYTES, &error);
        io_close(queue);
        assert_int_equal(ok, plan.count < call);
        assert_int_equal(path_exists(path.text), written);
        if (ok)
            break;
        assert_contains(error.message, path.text);
        assert_contains(error.message, "No space left");
    }
}

static void names_a_truncated_file(void **state) {
    osp_error error;
    path_text path = path_join(*state, "file");
    io_queue *queue = io_open(&io_system_calls, NULL, &error);
    assert_true(write_pattern(queue, path.text, 5000, &error));
    assert_false(read_pattern(queue, path.text, 10, 4991, &error));
    assert_contains(error.message, "file is truncated: it ends before byte 5001");
    io_close(queue);
}

static bool read_through(io_queue *queue, io_file *file, osp_error *error) {
    static char data[FILE_BYTES];
    io_reader *reader = io_reader_over(queue, file, 0, FILE_BYTES, MEMORY_BYTES, error);
    bool ok = io_reader_read(reader, data, FILE_BYTES, error);
    io_reader_close(reader);
    if (ok)
        assert_memory_equal(data, pattern(), FILE_BYTES);
    return ok;
}

// The clock of file times is coarse, so this goes on until the change time has moved.
static void set_write_time(const char *path, time_t seconds) {
    struct stat before, after;
    assert_int_equal(stat(path, &before), 0);
    do {
        struct timespec times[] = {{.tv_sec = seconds}, {.tv_sec = seconds}};
        assert_int_equal(utimensat(AT_FDCWD, path, times, 0), 0);
        assert_int_equal(stat(path, &after), 0);
    } while (!memcmp(&before.st_ctim, &after.st_ctim, sizeof before.st_ctim));
}

static void notices_a_write_to_an_open_file(void **state) {
    osp_error error;
    path_text path = path_join(*state, "file");
    io_queue *queue = io_open(&io_system_calls, NULL, &error);
    for (int restores_time = 0; restores_time < 2; restores_time++) {
        assert_true(write_pattern(queue, path.text, FILE_BYTES, &error));
        set_write_time(path.text, 1000);
        io_file *file = io_file_open(queue, path.text, &error);
        assert_true(read_through(queue, file, &error));
        int descriptor = open(path.text, O_WRONLY);
        size_t bytes = restores_time ? FILE_BYTES - 1 : 1;
        assert_int_equal(pwrite(descriptor, pattern(), bytes, FILE_BYTES - (off_t)bytes), bytes);
        close(descriptor);
        if (restores_time)
            set_write_time(path.text, 1000);
        assert_false(read_through(queue, file, &error));
        assert_contains(error.message, "file changed while it was in use");
        io_file_close(file);
    }
    io_close(queue);
}

static void reads_on_when_only_a_name_changes(void **state) {
    osp_error error;
    path_text path = path_join(*state, "file"), moved = path_join(*state, "moved");
    io_queue *queue = io_open(&io_system_calls, NULL, &error);
    assert_true(write_pattern(queue, path.text, FILE_BYTES, &error));
    set_write_time(path.text, 1000);
    io_file *file = io_file_open(queue, path.text, &error);
    assert_true(read_through(queue, file, &error));
    assert_int_equal(rename(path.text, moved.text), 0);
    assert_int_equal(chmod(moved.text, 0400), 0);
    set_write_time(moved.text, 1000);
    assert_true(read_through(queue, file, &error));
    assert_true(write_pattern(queue, path.text, 5000, &error));
    assert_int_equal(rename(path.text, moved.text), 0);
    assert_true(read_through(queue, file, &error));
    io_file_close(file);
    io_close(queue);
}

static void spill_through(const char *folder, faults *plan) {
    static _Alignas(IO_ALIGNMENT) char out[IO_ALIGNMENT], in[IO_ALIGNMENT];
    memcpy(out, pattern(), sizeof out);
    memset(in, 0, sizeof in);
    osp_error error;
    io_calls calls = faulty_calls(plan);
    io_queue *queue = io_open(&calls, NULL, &error);
    io_file *file = io_file_open_spill(queue, folder, &error);
    assert_true(io_file_reserve(file, MIB, &error));
    assert_false(io_file_reserve(file, INT64_C(1) << 58, &error));
    assert_int_equal(error.status, OSP_ERROR_BUDGET);
    for (int write = 1; write >= 0; write--) {
        io_request request = {.file = file,
                              .data = write ? out : in,
                              .offset = 8192,
                              .bytes = sizeof in,
                              .write = write};
        io_submit(queue, &request);
        assert_true(io_wait(queue, &request, &error));
        assert_true(io_is_done(&request));
    }
    assert_memory_equal(in, out, sizeof in);
    assert_int_equal(rmdir(folder), 0); // so it is empty while the file is in use
    io_file_close(file);
    io_close(queue);
}

static void spill_files_have_no_name(void **state) {
    path_text folder = path_join(*state, "made/on/demand");
    spill_through(folder.text, &(faults){0});
    spill_through(folder.text, &(faults){.refuse_tmpfile = true});
    spill_through(folder.text, &(faults){.refuse_tmpfile = true, .refuse_direct_open = true});
}

static void takes_paths_apart(void **state) {
    (void)state;
    const char *parents[][2] = {{"a/b/", "a"}, {"a//b", "a"}, {"a", "."}, {"/a", "/"}, {"/", "/"}};
    for (int i = 0; i < COUNT_OF(parents); i++) {
        path_text parent = path_parent(parents[i][0]);
        assert_string_equal(parent.text, parents[i][1]);
    }
    const char *outside[] = {"", ".", "..", "/a", "a/../..", "a/", "a//b"};
    for (int i = 0; i < COUNT_OF(outside); i++)
        assert_false(path_stays_inside(outside[i]));
    assert_true(path_stays_inside("..a/.b/c"));
}

static void removes_a_tree_but_not_what_it_links_to(void **state) {
    osp_error error;
    path_text tree = path_join(*state, "tree"), kept = path_join(*state, "kept/inner");
    assert_true(folder_make(tree.text, &error) && folder_make(kept.text, &error));
    assert_int_equal(symlink("../kept", path_join(tree.text, "link").text), 0);
    assert_true(path_remove(tree.text, &error) && path_remove(tree.text, &error));
    assert_true(!path_exists(tree.text) && path_is_folder(kept.text));
}

static void publishing_keeps_one_whole_folder(void **state) {
    path_text staged = path_join(*state, "staged"), final = path_join(*state, "final");
    osp_error error;
    bool ok = false;
    for (int64_t call = 1; !ok; call++) {
        assert_true(path_remove(final.text, &error));
        assert_true(folder_make(path_join(final.text, "old").text, &error));
        assert_true(folder_make(path_join(staged.text, "new").text, &error));
        faults plan = {.failing_call = call};
        io_calls calls = faulty_calls(&plan);
        ok = folder_publish(&calls, staged.text, final.text, &error);
        assert_int_equal(ok, plan.count < call);
        assert_int_not_equal(path_exists(path_join(final.text, "old").text),
                             path_exists(path_join(final.text, "new").text));
    }
    assert_true(path_exists(path_join(final.text, "new").text));
    assert_false(path_exists(path_join(*state, "final.replaced").text));
}

static void copies_small_files_through_short_transfers(void **state) {
    path_text one = path_join(*state, "one"), two = path_join(*state, "two");
    io_calls calls = faulty_calls(&(faults){.stutter = true});
    osp_error error;
    assert_true(file_write(&calls, one.text, pattern(), FILE_BYTES, &error));
    assert_true(file_copy(&calls, one.text, two.text, &error));
    io_queue *queue = io_open(&io_system_calls, NULL, &error);
    assert_true(read_pattern(queue, two.text, 0, FILE_BYTES, &error));
    io_close(queue);
}

static void knows_file_systems(void **state) {
    disk_facts facts;
    osp_error error;
    assert_true(disk_inspect(path_join(*state, "not/yet").text, &facts, &error));
    assert_true(facts.free_bytes > 0 && !facts.in_memory);
    assert_true(disk_inspect("/dev/shm", &facts, &error));
    assert_true(facts.in_memory && !facts.on_network);

    path_text folder;
    setenv("HOME", "/home/me/", 1);
    setenv("XDG_CACHE_HOME", "", 1);
    assert_true(default_offload_folder(&folder, &error));
    assert_string_equal(folder.text, "/home/me/.cache/overspill");
    setenv("XDG_CACHE_HOME", "/fast", 1);
    assert_true(default_offload_folder(&folder, &error));
    assert_string_equal(folder.text, "/fast/overspill");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(moves_any_length_past_the_page_cache),
        scratch_test(falls_back_and_says_so_once),
        scratch_test(reports_every_failed_call),
        scratch_test(names_a_truncated_file),
        scratch_test(notices_a_write_to_an_open_file),
        scratch_test(reads_on_when_only_a_name_changes),
        scratch_test(spill_files_have_no_name),
        cmocka_unit_test(takes_paths_apart),
        scratch_test(removes_a_tree_but_not_what_it_links_to),
        scratch_test(publishing_keeps_one_whole_folder),
        scratch_test(copies_small_files_through_short_transfers),
        scratch_test(knows_file_systems),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
