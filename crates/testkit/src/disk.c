// Loaded into a process with LD_PRELOAD, this makes its FAIL_AT-th change to the disk fail. See disk.rs.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(name)*)dlsym(RTLD_NEXT, #name))

static long changes;

// Counts a change, and says whether it fails. A link at FAIL_MARK tells the test which call that was.
static int fails(const char* call, int needs_room) {
  long late = __atomic_add_fetch(&changes, 1, __ATOMIC_SEQ_CST) - atol(getenv("FAIL_AT"));
  const char* kind = getenv("FAIL_AS");
  int is_full = !strcmp(kind, "a full disk");
  if (late == 0 && symlink(call, getenv("FAIL_MARK"))) abort();
  if (late == 0 && !strcmp(kind, "a kill")) raise(SIGKILL);
  if (late != 0 && !(late > 0 && is_full && needs_room)) return 0;
  errno = is_full ? ENOSPC : EIO;
  return 1;
}

static int is_file(int fd) {
  struct stat status;
  return fd > STDERR_FILENO && !fstat(fd, &status) && S_ISREG(status.st_mode);
}

#define CHANGE(result, name, parameters, arguments, is_counted, needs_room) \
  result name parameters { return (is_counted) && fails(#name, needs_room) ? -1 : REAL(name) arguments; }

CHANGE(ssize_t, write, (int fd, const void* bytes, size_t len), (fd, bytes, len), is_file(fd), 1)
CHANGE(ssize_t, writev, (int fd, const struct iovec* parts, int count), (fd, parts, count), is_file(fd), 1)
CHANGE(int, ftruncate64, (int fd, off64_t len), (fd, len), 1, 1)
CHANGE(int, mkdir, (const char* path, mode_t mode), (path, mode), 1, 1)
CHANGE(int, linkat, (int a, const char* from, int b, const char* to, int flags), (a, from, b, to, flags), 1, 1)
CHANGE(int, rename, (const char* from, const char* to), (from, to), 1, 0)
CHANGE(int, renameat, (int a, const char* from, int b, const char* to), (a, from, b, to), 1, 0)
CHANGE(int, unlink, (const char* path), (path), 1, 0)
CHANGE(int, unlinkat, (int folder, const char* path, int flags), (folder, path, flags), 1, 0)
CHANGE(int, rmdir, (const char* path), (path), 1, 0)

// Only a power cut would show a real sync, which takes most of a trial's time.
int fsync(int fd) { return -fails("fsync", 1); }
int fdatasync(int fd) { return -fails("fdatasync", 1); }

int open64(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  return flags & (O_CREAT | O_TRUNC) && fails("open", 1) ? -1 : REAL(open64)(path, flags, mode);
}
