#include "formats/checksum.h"

#include "io/reader.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

XXH3_state_t *checksum_begin(osp_error *error) {
    XXH3_state_t *hash = XXH3_createState();
    if (hash)
        XXH3_128bits_reset(hash);
    else
        (void)FAIL_MEMORY(error);
    return hash;
}

static checksum spell(XXH128_hash_t value) {
    checksum sum;
    snprintf(sum.text, sizeof sum.text, "%016" PRIx64 "%016" PRIx64, value.high64, value.low64);
    return sum;
}

checksum checksum_result(const XXH3_state_t *hash) {
    return spell(XXH3_128bits_digest(hash));
}

bool checksum_verify(io_queue *queue, const char *path, const char *expected, int64_t memory_bytes,
                     osp_error *error) {
    struct stat status;
    if (stat(path, &status))
        return errno == ENOENT ? FAIL(error, OSP_ERROR_INPUT, "%s is missing", path)
                               : FAIL_SYSTEM(error, "cannot open %s", path);
    XXH3_state_t *hash = checksum_begin(error);
    io_reader *reader =
        hash ? io_reader_open(queue, path, 0, status.st_size, memory_bytes, error) : NULL;
    const void *data;
    int64_t bytes;
    bool ok = reader;
    while (ok && (ok = io_reader_borrow(reader, INT64_MAX, &data, &bytes, error)) && bytes)
        XXH3_128bits_update(hash, data, (size_t)bytes);
    if (ok && strcmp(checksum_result(hash).text, expected) != 0)
        ok = FAIL(error, OSP_ERROR_INPUT, "%s is damaged: its checksum is %s, not %s", path,
                  checksum_result(hash).text, expected);
    io_reader_close(reader);
    XXH3_freeState(hash);
    return ok;
}

checksum checksum_of_text(const buffer *text) {
    return spell(XXH3_128bits(text->data, text->size));
}

bool checksum_of_file(int descriptor, const char *name, checksum *sum, osp_error *error) {
    XXH3_state_t *hash = checksum_begin(error);
    if (!hash)
        return false;
    char piece[32 << 10];
    ssize_t bytes;
    off_t done = 0;
    while ((bytes = pread(descriptor, piece, sizeof piece, done)) > 0 ||
           (bytes && errno == EINTR)) {
        size_t count = bytes > 0 ? (size_t)bytes : 0;
        XXH3_128bits_update(hash, piece, count);
        done += (off_t)count;
    }
    bool ok = !bytes || FAIL_SYSTEM(error, "cannot read %s", name);
    (void)posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
    *sum = checksum_result(hash);
    XXH3_freeState(hash);
    return ok;
}
