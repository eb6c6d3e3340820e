/* Preloaded into one PostgreSQL server, so that a test can fill its disk or set its clock with no privileges
   and no effect on any other process. machine.py writes the two settings, in a file that both map. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

static volatile struct {
    int64_t clock_offset; /* In seconds. */
    int64_t disk_error;   /* The errno of each write that would make a table or an index larger, or 0. */
} *settings;

__attribute__((constructor)) static void map_settings(void) {
    int file = open(getenv("MACHINE_SETTINGS"), O_RDONLY);
    settings = mmap(NULL, sizeof *settings, PROT_READ, MAP_SHARED, file, 0);
    if (settings == MAP_FAILED) abort();
    close(file);
}

#define REAL(name) ({ static __typeof__(name) *real; real ? real : (real = dlsym(RTLD_NEXT, #name)); })

int gettimeofday(struct timeval *restrict now, void *restrict zone) {
    int result = REAL(gettimeofday)(now, zone);
    if (settings) now->tv_sec += settings->clock_offset;
    return result;
}

time_t time(time_t *copy) {
    time_t now = REAL(time)(NULL) + (settings ? settings->clock_offset : 0);
    return copy ? *copy = now : now;
}

/* The write-ahead log is spared, as on a disk of its own. Without room for that, the server would stop. */
static int has_no_room(int file, off_t offset) {
    char link[32], path[4096] = "";
    struct stat status;
    if (!settings || !settings->disk_error || fstat(file, &status) || offset < status.st_size) return 0;
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (readlink(link, path, sizeof path - 1) < 0 || !strstr(path, "/data/base/")) return 0;
    return errno = settings->disk_error;
}

ssize_t pwrite(int file, const void *bytes, size_t size, off_t offset) {
    return has_no_room(file, offset) ? -1 : REAL(pwrite)(file, bytes, size, offset);
}

ssize_t pwritev(int file, const struct iovec *parts, int count, off_t offset) {
    return has_no_room(file, offset) ? -1 : REAL(pwritev)(file, parts, count, offset);
}

int posix_fallocate(int file, off_t offset, off_t size) {
    return has_no_room(file, offset) ? errno : REAL(posix_fallocate)(file, offset, size);
}
